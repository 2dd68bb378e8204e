#pragma once

#include <any>
#include <memory>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "jagrec/core/table_format.hpp"

namespace jagrec::detail {

/// A block of a weight, or all of a deferred one, that a Sharding holds in memory of its own.
struct HeldBlock {
  /// The `identity_of` the weight.
  std::string weight;
  Index first_row = 0;
  Index first_column = 0;
  /// An AnyTensor on the Sharding's backend.
  std::any tensor{};
};

/// What the handles on a table's weight, or on any deferred one, share beside the elements. A state dict is only
/// tensors, so this is how saving one knows its tables, and how loading one reaches a Sharding.
class WeightInfo {
 public:
  /// For bytes that jagrec wrote to a file which does not say what table they are of.
  static constexpr Index unknown_width = dynamic;

  /// Of a weight that is not a table's.
  WeightInfo() = default;
  WeightInfo(DataType format, Index width) : format_(format), width_(width) {}

  /// Of a copy of the weight, which no Sharding holds.
  std::shared_ptr<WeightInfo> of_copy() const { return std::make_shared<WeightInfo>(format_, width_); }

  DataType format() const { return format_; }
  /// The numbers in a row of the table, or 0.
  Index width() const { return width_; }

  /// Remembers the block for as long as its Sharding lives.
  void add_block(const std::shared_ptr<const HeldBlock>& block) {
    const std::scoped_lock lock(mutex_);
    std::erase_if(blocks_, [](const auto& old) { return old.expired(); });
    blocks_.push_back(block);
  }

  /// Views share this object, so the blocks are told apart by their weight's identity.
  std::vector<std::shared_ptr<const HeldBlock>> blocks_of(const std::string& weight) {
    const std::scoped_lock lock(mutex_);
    std::vector<std::shared_ptr<const HeldBlock>> found;
    for (const auto& held : blocks_) {
      if (auto block = held.lock(); block && block->weight == weight) found.push_back(std::move(block));
    }
    return found;
  }

 private:
  DataType format_ = DataType::fp32;
  Index width_ = 0;
  std::mutex mutex_;
  std::vector<std::weak_ptr<const HeldBlock>> blocks_;
};

}  // namespace jagrec::detail
