#pragma once

#include <array>
#include <memory>
#include <string>
#include <vector>

#include "jagrec/graph/step.hpp"
#include "jagrec/ops/permute.hpp"
#include "jagrec/runtime/ports.hpp"

namespace jagrec::detail {

/// Copies one input's batches into the traced key order and width of offsets, in memory that it keeps from one request
/// to the next.
class BatchCopies {
 public:
  /// Returns false, having changed nothing, unless the batch has each of the keys once.
  [[gnu::noinline]] bool reorder_keys(ValueParts<Cpu>& batch, const Keys& keys) {
    op_.key_counts.assign(1, batch.keys.size());
    op_.indices.clear();
    for (const std::string& key : keys) {
      if (batch.keys.count(key) != 1) return false;
      op_.indices.push_back(batch.keys.index_of(key));
    }
    std::array<TensorRef, JaggedSlot::count> operands;
    for (Index slot = 0; slot < JaggedSlot::count; ++slot) {
      if (batch.slots[slot].is_deferred() || !batch.slots[slot].is_contiguous()) return false;
      operands[slot] = ref_of(batch.slots[slot]);
    }
    const Cpu cpu = batch.slots[JaggedSlot::values].backend();
    const auto reserve = [&](Index slot, const TensorType& type) { return buffers_[slot].reserve(type.bytes()); };
    Step(interface_of<PermuteKeys, Cpu>, &op_, operands, outputs_).run(&cpu, scratch_, reserve);
    for (Index slot = 0; slot < JaggedSlot::count; ++slot) {
      const TensorRef& output = outputs_[slot];
      if (output.present()) batch.slots[slot] = {{output, output.address, buffers_[slot].memory}, cpu};
    }
    batch.keys = keys;
    return true;
  }

  /// The offsets must be int32.
  [[gnu::noinline]] void widen_offsets(ValueParts<Cpu>& batch) {
    AnyTensor<Cpu>& offsets = batch.slots[JaggedSlot::offsets];
    const TensorType type{DType::int64, offsets.shape()};
    auto* const wide = static_cast<Index*>(wide_offsets_.reserve(type.bytes()));
    copy_shifted(Integers(ref_of(offsets)), offsets.numel(), 0, wide);
    offsets = {{type, wide, wide_offsets_.memory}, offsets.backend()};
  }

  Index bytes() const {
    Index total = scratch_.bytes() + wide_offsets_.bytes;
    for (const Buffer& buffer : buffers_) total += buffer.bytes;
    return total;
  }

 private:
  struct Buffer {
    std::shared_ptr<void> memory;
    Index bytes = 0;

    void* reserve(Index wanted) {
      // A model may return its input, and the caller may still hold that.
      if (memory.use_count() != 1 || bytes < wanted) {
        const Index capacity = memory ? wanted + wanted / 2 : wanted;
        *this = {Cpu().allocate(capacity), capacity};
      }
      return memory.get();
    }
  };

  PermuteKeys op_;
  std::vector<TensorRef> outputs_;
  Scratch scratch_;
  std::array<Buffer, JaggedSlot::count> buffers_;
  Buffer wide_offsets_;
};

}  // namespace jagrec::detail
