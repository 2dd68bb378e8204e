#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "../../cuda_runtime.h"

namespace emulator::detail {

struct Scan {
  const void* in;
  void* out;
  size_t in_element_bytes, out_element_bytes;
  int64_t count;
  void (*run)(const Scan&);
};

cudaError_t queue_scan(void* scratch, size_t& scratch_bytes, const Scan& scan, cudaStream_t stream);

/// As in CUB, the sum has the input's type, however wide the output is.
template <class In, class Out>
void exclusive_sum(const Scan& scan) {
  decltype(In{} + In{}) sum{};
  for (int64_t i = 0; i < scan.count; ++i) {
    const In value = static_cast<const In*>(scan.in)[i];
    static_cast<Out*>(scan.out)[i] = static_cast<Out>(sum);
    // The last element is in no sum, and may be uninitialised.
    if (i + 1 < scan.count) sum += value;
  }
}

}  // namespace emulator::detail

namespace cub {

struct DeviceScan {
  /// With a null `scratch`, only sets `scratch_bytes`. `in` may equal `out`, but may not otherwise overlap it.
  template <class In, class Out, class Count>
  static cudaError_t ExclusiveSum(void* scratch, size_t& scratch_bytes, In* in, Out* out, Count count,
                                  cudaStream_t stream = nullptr) {
    const auto run = emulator::detail::exclusive_sum<std::remove_const_t<In>, Out>;
    return emulator::detail::queue_scan(scratch, scratch_bytes,
                                        {in, out, sizeof(In), sizeof(Out), static_cast<int64_t>(count), run}, stream);
  }
};

}  // namespace cub
