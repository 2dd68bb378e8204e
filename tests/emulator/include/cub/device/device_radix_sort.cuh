#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "../../cuda_runtime.h"

namespace emulator::detail {

struct SortColumn {
  void* current;
  void* alternate;
  size_t element_bytes;
};

struct Sort {
  SortColumn keys, values;
  bool signed_keys;
  int64_t count;
  int begin_bit, end_bit;
};

/// Sets `swapped` if the result will be in the alternate buffers.
cudaError_t queue_sort(void* scratch, size_t& scratch_bytes, const Sort& sort, cudaStream_t stream, bool& swapped);

}  // namespace emulator::detail

namespace cub {

template <class T>
struct DoubleBuffer {
  T* d_buffers[2] = {};
  int selector = 0;

  DoubleBuffer() = default;
  DoubleBuffer(T* current, T* alternate) : d_buffers{current, alternate} {}

  T* Current() { return d_buffers[selector]; }
  T* Alternate() { return d_buffers[selector ^ 1]; }
};

struct DeviceRadixSort {
  /// With a null `scratch`, only sets `scratch_bytes`. Otherwise queues a stable sort on bits [begin_bit, end_bit).
  /// The result is in Current(), which may be either buffer; Alternate() is overwritten.
  template <class Key, class Value, class Count>
  static cudaError_t SortPairs(void* scratch, size_t& scratch_bytes, DoubleBuffer<Key>& keys,
                               DoubleBuffer<Value>& values, Count count, int begin_bit = 0,
                               int end_bit = sizeof(Key) * 8, cudaStream_t stream = nullptr) {
    static_assert(std::is_integral_v<Key>, "The emulator sorts only integer keys.");
    const emulator::detail::Sort sort{.keys = {keys.Current(), keys.Alternate(), sizeof(Key)},
                                      .values = {values.Current(), values.Alternate(), sizeof(Value)},
                                      .signed_keys = std::is_signed_v<Key>,
                                      .count = static_cast<int64_t>(count),
                                      .begin_bit = begin_bit,
                                      .end_bit = end_bit};
    bool swapped = false;
    const cudaError_t status = emulator::detail::queue_sort(scratch, scratch_bytes, sort, stream, swapped);
    if (swapped) {
      keys.selector ^= 1;
      values.selector ^= 1;
    }
    return status;
  }
};

}  // namespace cub
