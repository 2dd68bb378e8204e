#pragma once

#include <algorithm>
#include <climits>
#include <cstddef>
#include <cstring>
#include <span>
#include <utility>
#include <vector>

#include "jagrec/cuda/backend.cuh"
#include "jagrec/graph/kernel_call.hpp"

namespace jagrec::detail::device {

inline constexpr int block_threads = 256;
inline constexpr int warp_threads = 32;

constexpr Index divide_up(Index count, Index step) { return (count + step - 1) / step; }
constexpr Index blocks_for(Index threads) { return divide_up(threads, block_threads); }

/// The thread's number in its launch.
__device__ inline Index thread_number() { return Index{blockIdx.x} * block_threads + threadIdx.x; }

/// Every launch goes through here: one dimension, of blocks of `block_threads`.
template <class... Parameters, class... Arguments>
void launch(const Cuda& cuda, void (*kernel)(Parameters...), Index blocks, const Arguments&... arguments) {
  if (blocks == 0) return;
  if (blocks > INT_MAX) fail("Cuda", "cannot launch ", blocks, " blocks: the batch is too large");
  on_stream(cuda, "launch a kernel", [&](cudaStream_t stream) {
    cudaLaunchConfig_t config{};
    config.gridDim = dim3(static_cast<unsigned>(blocks));
    config.blockDim = dim3(block_threads);
    config.stream = stream;
    return cudaLaunchKernelEx(&config, kernel, arguments...);
  });
}

template <class Body>
__global__ void __launch_bounds__(block_threads, 2) for_each_kernel(Index count, const __grid_constant__ Body body) {
  if (const Index i = thread_number(); i < count) body(i);
}

/// Queues `body(i)` for each i in [0, count), a thread each. Consecutive numbers share a warp and a block.
template <class Body>
void for_each(const Cuda& cuda, Index count, const Body& body) {
  launch(cuda, &for_each_kernel<Body>, blocks_for(count), count, body);
}

/// Sets every bit.
template <class T>
void fill_ones(const Cuda& cuda, T* items, Index count) {
  if (count == 0) return;
  on_stream(cuda, "fill memory", [&](cudaStream_t on) { return cudaMemsetAsync(items, 0xFF, count * sizeof(T), on); });
}

template <int Words>
struct Parcel {
  Word words[Words];
};

template <int Words>
__global__ void unpack_kernel(Word* to, Index count, const __grid_constant__ Parcel<Words> parcel) {
  if (const Index i = thread_number(); i < count) to[i] = parcel.words[i];
}

/// Sends as many of the words as one launch can carry, and returns how many.
template <int Words>
Index send_parcel(const Cuda& cuda, Word* to, const std::byte* from, Index words) {
  const Index count = std::min<Index>(words, Words);
  Parcel<Words> parcel{};
  std::memcpy(parcel.words, from, count * sizeof(Word));
  launch(cuda, &unpack_kernel<Words>, blocks_for(count), to, count, parcel);
  return count;
}

/// A list on the device.
template <class T>
struct List {
  const T* items;
  Index size;

  __device__ const T& operator[](Index i) const { return items[i]; }
};

/// Puts a plan in scratch memory. It travels as a launch's parameters, so it needs no staging and no waiting, and a
/// captured graph keeps its own copy.
template <class T>
List<T> upload(const Cuda& cuda, Scratch& scratch, const std::vector<T>& items) {
  static_assert(sizeof(T) % sizeof(Word) == 0);
  constexpr int small_parcel = 500;
  constexpr int large_parcel = 4000;  // Parameters may fill 32 KB, but a launch copies all that it declares.
  const Index words = std::ssize(items) * Index{sizeof(T) / sizeof(Word)};
  Word* const to = scratch.take<Word>(words, cuda);
  for (Index sent = 0; sent < words;) {
    const auto send = words - sent <= small_parcel ? &send_parcel<small_parcel> : &send_parcel<large_parcel>;
    sent += send(cuda, to + sent, reinterpret_cast<const std::byte*>(items.data()) + sent * sizeof(Word), words - sent);
  }
  return {reinterpret_cast<const T*>(to), std::ssize(items)};
}

/// Waits for `count` items. It throws any fault first, so they come from checked data.
template <class T>
std::vector<T> download(const Cuda& cuda, const T* items, Index count) {
  std::vector<T> copy(count);
  cuda.copy_to_host(copy.data(), items, count * sizeof(T));
  return copy;
}

inline FaultReporter fault_reporter(const Cuda& cuda, std::string_view operation, Keys keys = {}, Keys tables = {}) {
  Queue& queue = *queue_of(cuda);
  return queue.fault_sites.reporter(queue.fault, {std::string(operation), std::move(keys), std::move(tables)});
}

}  // namespace jagrec::detail::device
