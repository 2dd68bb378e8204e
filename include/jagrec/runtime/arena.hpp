#pragma once

#include <algorithm>
#include <memory>
#include <vector>

#include "jagrec/core/function_ref.hpp"
#include "jagrec/core/shape.hpp"

namespace jagrec::detail {

using Allocate = FunctionRef<std::shared_ptr<void>(Index bytes)>;

/// One block of a backend's memory, which holds a run's intermediate values. Sizes are known only as the run goes, so
/// each value takes the first gap that fits it. A value that would lie beyond the block gets memory of its own, and
/// `grow` then makes room, so the next such run allocates nothing.
class Arena {
 public:
  /// Memory for a value and its views. It is free again when the last has let go.
  struct Buffer {
    Index offset = 0;
    Index bytes = 0;
    Index users = 1;
    std::shared_ptr<void> own_memory{};
  };

  /// Frees every buffer.
  void reset() {
    buffers_.clear();
    gaps_.clear();
    end_ = needed_ = 0;
  }

  /// Returns the number of a new buffer, with one user.
  Index take(Index bytes, Allocate allocate) {
    Buffer buffer{.offset = end_, .bytes = (std::max<Index>(bytes, 1) + alignment - 1) / alignment * alignment};
    auto gap = gaps_.begin();
    while (gap != gaps_.end() && gap->end - gap->begin < buffer.bytes) ++gap;
    if (gap != gaps_.end()) buffer.offset = gap->begin;
    if (buffer.offset + buffer.bytes > capacity_) buffer.own_memory = allocate(bytes);
    if (gap == gaps_.end()) {
      end_ += buffer.bytes;
    } else {
      gap->begin += buffer.bytes;
      if (gap->begin == gap->end) gaps_.erase(gap);
    }
    needed_ = std::max(needed_, end_);
    buffers_.push_back(std::move(buffer));
    return std::ssize(buffers_) - 1;
  }

  void* address_of(Index number) const {
    const Buffer& buffer = buffers_[number];
    return buffer.own_memory ? buffer.own_memory.get() : static_cast<std::byte*>(block_.get()) + buffer.offset;
  }

  void add_user(Index number) { ++buffers_[number].users; }

  void remove_user(Index number) {
    Buffer& buffer = buffers_[number];
    if (--buffer.users > 0) return;
    buffer.own_memory.reset();
    add_gap({buffer.offset, buffer.offset + buffer.bytes});
  }

  /// Between runs: makes the block fit the last one. If it must grow again it grows by half more, so that batches of
  /// varying size soon stop allocating.
  void grow(Allocate allocate) {
    if (needed_ <= capacity_) return;
    const Index capacity = block_ ? needed_ + needed_ / 2 : needed_;
    block_.reset();
    capacity_ = 0;
    block_ = allocate(capacity);
    capacity_ = capacity;
  }

  Index bytes() const { return capacity_; }
  const std::shared_ptr<void>& block() const { return block_; }

 private:
  /// That of a GPU's allocations, since cuBLAS picks its kernels by alignment.
  static constexpr Index alignment = 256;

  struct Gap {
    Index begin;
    Index end;
  };

  void add_gap(Gap gap) {
    auto next =
        std::partition_point(gaps_.begin(), gaps_.end(), [&](const Gap& other) { return other.begin < gap.begin; });
    if (next != gaps_.begin() && next[-1].end == gap.begin) {
      gap.begin = next[-1].begin;
      next = gaps_.erase(next - 1);
    }
    if (gap.end == end_) {
      end_ = gap.begin;
    } else if (next != gaps_.end() && next->begin == gap.end) {
      next->begin = gap.begin;
    } else {
      gaps_.insert(next, gap);
    }
  }

  std::shared_ptr<void> block_;
  Index capacity_ = 0;
  std::vector<Buffer> buffers_;
  std::vector<Gap> gaps_;  // In order, and all below `end_`.
  Index end_ = 0;
  Index needed_ = 0;
};

}  // namespace jagrec::detail
