#pragma once

namespace emulator::detail {

/// Turns a segmentation fault on device memory into a message. It must be called again from time to time, because
/// doctest installs a handler of its own for each test case.
void catch_stray_accesses();

}  // namespace emulator::detail
