#pragma once

#include <bit>
#include <climits>
#include <cstddef>
#include <cstdint>
#include <cub/device/device_radix_sort.cuh>

#include "jagrec/cuda/scan.cuh"
#include "jagrec/cuda/threads.cuh"

// Gradients are summed by sorting their terms, and not with atomics, so that the order of the sum is fixed.
namespace jagrec::detail::device {

/// A key that sorts last, for a term that goes nowhere.
inline constexpr Word no_key = ~Word{0};

struct Sorted {
  const Word* keys;
  const std::uint32_t* origins;  // Where each key was before.
  Index count;
};

/// A stable sort of keys that are below `bound` or `no_key`, on only the bits that those have. It spoils `keys`.
inline Sorted sort_keys(const Cuda& cuda, Scratch& scratch, Word* keys, Index count, Index bound) {
  if (count > INT_MAX) fail("Cuda", "expected a gradient of at most 2^31 - 1 terms, got ", count);
  if (count == 0) return {};
  auto* const origins = scratch.take<std::uint32_t>(count, cuda);
  for_each(cuda, count, [=] __device__(Index i) { origins[i] = static_cast<std::uint32_t>(i); });
  cub::DoubleBuffer<Word> key_buffers(keys, scratch.take<Word>(count, cuda));
  cub::DoubleBuffer<std::uint32_t> origin_buffers(origins, scratch.take<std::uint32_t>(count, cuda));
  const int bits = static_cast<int>(std::bit_width(static_cast<Word>(bound) | 1U));
  run_cub(cuda, scratch, "sort", [&](void* memory, std::size_t& bytes, cudaStream_t stream) {
    return cub::DeviceRadixSort::SortPairs(memory, bytes, key_buffers, origin_buffers, static_cast<int>(count), 0, bits,
                                           stream);
  });
  return {key_buffers.Current(), origin_buffers.Current(), count};
}

/// The terms that have key k are `members[starts[k]]` up to `members[starts[k + 1]]`, in their own order.
struct Groups {
  const Index* starts;
  const std::uint32_t* members;
};

/// The arguments are those of `sort_keys`.
inline Groups group_by_key(const Cuda& cuda, Scratch& scratch, Word* keys, Index count, Index bound) {
  const Sorted sorted = sort_keys(cuda, scratch, keys, count, bound);
  Index* const starts = scratch.take<Index>(bound + 1, cuda);
  for_each(cuda, bound + 1, [=] __device__(Index key) {
    starts[key] = last_starting_by(0, count + 1, [&](Index i) { return sorted.keys[i - 1] >= static_cast<Word>(key); });
  });
  return {starts, sorted.origins};
}

/// For each of `count` keys from `first` on, writes the sum of its members' rows of `terms`.
inline void sum_groups(const Cuda& cuda, Groups groups, Index first, Index count, const float* terms, Index width,
                       float* sums) {
  for_each(cuda, count * width, [=] __device__(Index i) {
    const Index key = first + i / width;
    float sum = 0;
    for (Index member = groups.starts[key]; member < groups.starts[key + 1]; ++member) {
      sum += terms[groups.members[member] * width + i % width];
    }
    sums[i] = sum;
  });
}

}  // namespace jagrec::detail::device
