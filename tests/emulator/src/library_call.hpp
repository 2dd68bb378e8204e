#pragma once

#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

#include "tests/emulator/src/fault.hpp"
#include "tests/emulator/src/memory.hpp"
#include "tests/emulator/src/streams.hpp"

namespace emulator::detail {

/// Device memory that a library call uses. `name` is for messages.
struct Operand {
  const char* name;
  const void* begin;
  size_t bytes;

  bool overlaps(const Operand& other) const {
    const auto mine = reinterpret_cast<uintptr_t>(begin), theirs = reinterpret_cast<uintptr_t>(other.begin);
    return bytes != 0 && other.bytes != 0 && mine < theirs + other.bytes && theirs < mine + bytes;
  }
};

/// Queues `work` in place of a CUB or cuBLAS kernel. Its operands are checked now, and again when it runs.
inline cudaError_t queue_library_call(cudaStream_t handle, std::vector<Operand> operands, Work work) {
  Stream* const stream = find_stream(handle);
  if (stream == nullptr || stream->device != current_device()) return failed(cudaErrorInvalidResourceHandle);
  for (const Operand& operand : operands) {
    if (operand.bytes == 0) continue;
    require_allocated(operand.name, operand.begin, operand.bytes);
    if (find_allocation(operand.begin)->device != stream->device) {
      fault("%s is not on device %d", operand.name, stream->device);
    }
  }
  ++totals.library_calls;
  return stream->submit([operands = std::move(operands), work = std::move(work)] {
    for (const Operand& operand : operands) require_live(operand.name, operand.begin, operand.bytes);
    work();
  });
}

}  // namespace emulator::detail
