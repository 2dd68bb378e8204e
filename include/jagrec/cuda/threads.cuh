#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <type_traits>

#include "jagrec/cuda/launch.cuh"

// What kernels' threads do together, and a search that they do alone.
namespace jagrec::detail::device {

/// The last i in [0, count) with `start_of(i) <= position`, or 0 if there is none. Starts must not fall; if they do,
/// the answer is still in range.
template <class StartOf>
  requires(!std::is_pointer_v<StartOf>)
__device__ Index last_starting_by(Index position, Index count, const StartOf& start_of) {
  Index low = 0;
  for (Index high = count; high - low > 1;) {
    const Index middle = low + (high - low) / 2;
    (start_of(middle) <= position ? low : high) = middle;
  }
  return low;
}

__device__ inline Index last_starting_by(Index position, Index count, const Index* starts) {
  return last_starting_by(position, count, [starts](Index i) { return starts[i]; });
}

/// The item, of a list that is not empty, in whose range from `start` on a position lies.
template <class T>
__device__ const T& item_at(Index position, const List<T>& list) {
  return list[last_starting_by(position, list.size, [&list](Index i) { return list[i].start; })];
}

/// How many neighbouring threads share a row of `pieces`: a power of two, so that narrow rows share a warp.
inline int lanes_for(Index pieces) {
  return static_cast<int>(std::bit_ceil(static_cast<std::uint64_t>(std::min<Index>(pieces, warp_threads))));
}

inline constexpr unsigned whole_warp = ~0U;

/// The warp's lanes that are in the calling thread's group of `lanes`.
__device__ inline unsigned group_mask(int lanes) {
  return whole_warp >> (warp_threads - lanes) << (threadIdx.x & (warp_threads - lanes));
}

/// The sum over a group of `lanes`, all of which must call it and all of which get the same bits.
template <class T>
__device__ T group_sum(T value, int lanes) {
  for (int distance = lanes / 2; distance > 0; distance /= 2)
    value += __shfl_xor_sync(group_mask(lanes), value, distance, lanes);
  return value;
}

/// The greatest among a warp's threads, all of which must call it.
__device__ inline int warp_max(int value) { return __reduce_max_sync(whole_warp, value); }

/// The sum over a block, in a fixed order, for its thread 0. All of its threads must call it, once.
template <class T>
__device__ T block_sum(T value) {
  constexpr int warps = block_threads / warp_threads;
  __shared__ T of_warp[warps];
  value = group_sum(value, warp_threads);
  if (threadIdx.x % warp_threads == 0) of_warp[threadIdx.x / warp_threads] = value;
  __syncthreads();
  for (int warp = 1; threadIdx.x == 0 && warp < warps; ++warp) value += of_warp[warp];
  return value;
}

}  // namespace jagrec::detail::device
