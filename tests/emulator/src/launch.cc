#include <cstdint>
#include <cstring>
#include <utility>
#include <vector>

#include "tests/emulator/src/scheduler.hpp"
#include "tests/emulator/src/streams.hpp"

namespace emulator::detail {
namespace {

/// Storage aligned for any parameter.
struct alignas(64) CacheLine {
  char bytes[64];
};

bool within(dim3 size, dim3 limit) {
  return size.x >= 1 && size.y >= 1 && size.z >= 1 && size.x <= limit.x && size.y <= limit.y && size.z <= limit.z;
}

}  // namespace

cudaError_t launch(const cudaLaunchConfig_t& config, const KernelCall& call) {
  const ApiLock lock;
  const dim3 grid = config.gridDim, block = config.blockDim;
  if (!within(grid, {INT32_MAX, 65535, 65535}) || !within(block, {1024, 1024, 64}) ||
      block.x * block.y * block.z > max_block_threads) {
    return failed(cudaErrorInvalidConfiguration);
  }
  if (config.dynamicSmemBytes != 0 || config.numAttrs != 0) return failed(cudaErrorInvalidValue);
  Stream* const stream = find_stream(config.stream);
  if (stream == nullptr || stream->device != current_device()) return failed(cudaErrorInvalidResourceHandle);

  std::vector<CacheLine> closure(call.closure_bytes / sizeof(CacheLine) + 1);
  std::memcpy(closure.data(), call.closure, call.closure_bytes);
  ++totals.kernel_launches;
  return stream->submit([grid, block, call, closure = std::move(closure), device = stream->device] {
    run_grid(grid, block, {call.run, closure.data(), call.closure_bytes, call.mangled_type}, device);
  });
}

}  // namespace emulator::detail
