#pragma once

#include "tests/emulator/include/cuda_runtime.h"

namespace emulator::detail {

inline constexpr int max_block_threads = 1024;

/// Runs every thread of a launch to its end, one block at a time.
void run_grid(dim3 grid, dim3 block, const KernelCall& call, int device);

}  // namespace emulator::detail
