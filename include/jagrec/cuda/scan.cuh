#pragma once

#include <cstddef>
#include <cub/device/device_scan.cuh>
#include <string_view>

#include "jagrec/cuda/launch.cuh"

namespace jagrec::detail::device {

/// Calls one of CUB's algorithms, `call(memory, bytes, stream)`, first for its size and then to run it.
template <class Call>
void run_cub(const Cuda& cuda, Scratch& scratch, std::string_view action, const Call& call) {
  static_cast<void>(cudaGetLastError());  // CUB would take an error that the program has dealt with for its own.
  std::size_t bytes = 0;
  on_stream(cuda, action, [&](cudaStream_t stream) { return call(nullptr, bytes, stream); });
  // Never null, which would ask for the size again.
  void* const memory = scratch.take<std::byte>(static_cast<Index>(bytes) + 1, cuda);
  on_stream(cuda, action, [&](cudaStream_t stream) { return call(memory, bytes, stream); });
}

/// Turns `count` lengths into their `count + 1` offsets, in place. The sums wrap, so bad lengths do no harm.
inline void lengths_to_offsets(const Cuda& cuda, Scratch& scratch, Index* items, Index count) {
  cuda.fill_zero(items + count, sizeof(Index));
  auto* const words = reinterpret_cast<std::uint64_t*>(items);
  run_cub(cuda, scratch, "scan", [&](void* memory, std::size_t& bytes, cudaStream_t stream) {
    return cub::DeviceScan::ExclusiveSum(memory, bytes, words, words, count + 1, stream);
  });
}

}  // namespace jagrec::detail::device
