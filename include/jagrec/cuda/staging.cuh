#pragma once

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <mutex>
#include <vector>

#include "jagrec/core/dtype.hpp"
#include "jagrec/cuda/status.cuh"

namespace jagrec::detail::device {

/// Pinned memory through which copies reach a stream, so that they run beside the host and their source may change at
/// once. Any number of threads may use it at once.
class Staging {
 public:
  explicit Staging(cudaStream_t stream) : stream_(stream) {}
  Staging(const Staging&) = delete;
  Staging& operator=(const Staging&) = delete;

  ~Staging() {
    for (const Block& block : blocks_) static_cast<void>(cudaEventSynchronize(block.last_copy.get()));
  }

  /// It waits only if all of its memory holds copies that have not run. The stream's device must be current.
  void copy(std::byte* to, const std::byte* from, Index bytes) {
    const std::scoped_lock lock(mutex_);
    for (Index done = 0, count = 0; done < bytes; done += count) {
      if (used_ == block_bytes) start_block();
      const Block& block = blocks_.back();
      count = std::min(bytes - done, block_bytes - used_);
      std::byte* const staged = static_cast<std::byte*>(block.memory.get()) + used_;
      std::memcpy(staged, from + done, count);
      used_ += (count + alignment - 1) / alignment * alignment;
      check(cudaMemcpyAsync(to + done, staged, count, cudaMemcpyHostToDevice, stream_), "copy to the device");
      check(cudaEventRecord(block.last_copy.get(), stream_), "record an event");
    }
  }

 private:
  static constexpr Index block_bytes = Index{8} << 20;
  static constexpr Index most_blocks = 16;  // Enough for MLPerf's batch of 65,536.
  static constexpr Index alignment = 256;

  struct Block {
    Owned<void*, cudaFreeHost> memory;
    Event last_copy;
  };

  /// Puts an unused block last: the oldest, or a new one if that is still busy.
  void start_block() {
    const cudaError_t oldest = blocks_.empty() ? cudaErrorNotReady : cudaEventQuery(blocks_.front().last_copy.get());
    if (oldest == cudaErrorNotReady && std::ssize(blocks_) < most_blocks) {
      void* memory = nullptr;
      check(cudaMallocHost(&memory, block_bytes), "allocate pinned memory");
      blocks_.push_back({Owned<void*, cudaFreeHost>(memory), make_event()});
    } else {
      check(oldest == cudaErrorNotReady ? cudaEventSynchronize(blocks_.front().last_copy.get()) : oldest,
            "wait for a copy");
      std::rotate(blocks_.begin(), blocks_.begin() + 1, blocks_.end());
    }
    used_ = 0;
  }

  cudaStream_t stream_;
  std::mutex mutex_;
  std::vector<Block> blocks_;  // From the least to the most recently used.
  Index used_ = block_bytes;   // Of the last.
};

}  // namespace jagrec::detail::device
