#pragma once

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <mutex>
#include <optional>
#include <utility>
#include <vector>

#include "jagrec/core/dtype.hpp"
#include "jagrec/cuda/device_state.cuh"

namespace jagrec::detail::device {

/// Pinned memory through which copies reach a stream, so that they run beside the host and their source may change at
/// once. Any number of threads may use it at once.
class Staging {
 public:
  Staging(DeviceState& shared, cudaStream_t stream) : shared_(shared), stream_(stream) {}
  Staging(const Staging&) = delete;
  Staging& operator=(const Staging&) = delete;

  ~Staging() {
    for (StagingBlock& block : blocks_) shared_.staging_blocks.give_back(std::move(block));
  }

  /// It waits only if all of its memory holds copies that have not run. The stream's device must be current.
  void copy(std::byte* to, const std::byte* from, Index bytes) {
    const std::scoped_lock lock(mutex_);
    for (Index done = 0, count = 0; done < bytes; done += count) {
      if (used_ == block_bytes) start_block();
      const StagingBlock& block = blocks_.back();
      count = std::min(bytes - done, block_bytes - used_);
      std::byte* const staged = block.memory + used_;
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

  /// Puts an unused block last: the oldest, or another if that is still busy.
  void start_block() {
    const auto is_idle = [](const StagingBlock& block) {
      return has_happened(block.last_copy.get(), "wait for a copy");
    };
    if (blocks_.empty() || (std::ssize(blocks_) < most_blocks && !is_idle(blocks_.front()))) {
      std::optional<StagingBlock> spare = shared_.staging_blocks.take_if(is_idle);
      blocks_.push_back(spare ? std::move(*spare) : StagingBlock{allocate_pinned(block_bytes), make_event()});
    } else {
      if (!is_idle(blocks_.front())) shared_.wait(blocks_.front().last_copy.get(), "wait for a copy");
      std::rotate(blocks_.begin(), blocks_.begin() + 1, blocks_.end());
    }
    used_ = 0;
  }

  DeviceState& shared_;
  cudaStream_t stream_;
  std::mutex mutex_;
  std::vector<StagingBlock> blocks_;  // From the least to the most recently used.
  Index used_ = block_bytes;          // Of the last.
};

}  // namespace jagrec::detail::device
