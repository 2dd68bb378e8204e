#pragma once

#include "tests/emulator/src/checker.hpp"

namespace emulator::detail::checker {

/// The calling thread's copy of the program's thread-local variables, which is where __shared__ ones are.
Range shared_memory();

/// Whether `address` is among the program's constants.
bool is_read_only(const void* address);

}  // namespace emulator::detail::checker
