#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

#include "jagrec/cpu/jagged_view.hpp"
#include "jagrec/ops/jagged.hpp"

namespace jagrec::detail {

/// Checks the contents of a batch where it enters the library.
inline void check_jagged(const Cpu& /*cpu*/, std::string_view operation, std::span<const TensorRef> slots,
                         Index key_count) {
  Scratch scratch;
  JaggedView(operation, slots, key_count, scratch).check_offsets();
}

inline void kernel(const LengthsToOffsets& op, const Cpu& /*cpu*/, const KernelCall& call) {
  const auto* lengths = call.operands[0].data<const Index>();
  auto* offsets = call.outputs[0].data<Index>();
  Index total = offsets[0] = 0;
  for (Index bag = 0, bags = call.operands[0].shape[0]; bag < bags; ++bag) {
    if (lengths[bag] < 0 || __builtin_add_overflow(total, lengths[bag], &total)) {
      fail(op.name, "expected lengths of 0 or more with a total below 2^63, got ", lengths[bag], " for bag ", bag);
    }
    offsets[bag + 1] = total;
  }
}

inline void kernel(const OffsetsToLengths& /*op*/, const Cpu& /*cpu*/, const KernelCall& call) {
  // Unsigned, so that offsets from a corrupt graph wrap instead of overflowing.
  const auto* offsets = call.operands[0].data<const std::uint64_t>();
  auto* lengths = call.outputs[0].data<std::uint64_t>();
  for (Index bag = 0, bags = call.outputs[0].shape[0]; bag < bags; ++bag)
    lengths[bag] = offsets[bag + 1] - offsets[bag];
}

/// Copies `count` rows between two tensors of one dtype and row size. Does nothing if they are absent.
inline void copy_row_range(const Cpu& cpu, const TensorRef& from, Index from_row, const TensorRef& to, Index to_row,
                           Index count) {
  const Index row_bytes = from.shape.numel(1) * size_of(from.dtype);
  cpu.copy_rows(to.data<std::byte>() + to_row * row_bytes, from.data<const std::byte>() + from_row * row_bytes, 1,
                count * row_bytes, 0);
}

/// Sets the first size of a bounded output, unless it is absent.
inline void shrink(TensorRef& output, Index rows) {
  if (output.present()) output.shape = output.shape.with_size(0, rows);
}

inline void kernel(const PermuteKeys& op, const Cpu& cpu, const KernelCall& call) {
  const JaggedView batch(op.name, call.operands, op.attributes().key_count, call.scratch);
  batch.check_offsets();
  auto* const offsets = call.outputs[JaggedSlot::offsets].data<Index>();
  offsets[0] = 0;
  Index keys = 0;
  Index bags = 0;
  for (const Index key : op.attributes().indices) {
    const Index* const from = batch.offsets(key);
    const Index count = batch.bag_count(key);
    const Index values = offsets[bags];
    for (const Index slot : {JaggedSlot::values, JaggedSlot::weights}) {
      copy_row_range(cpu, call.operands[slot], from[0], call.outputs[slot], values, from[count] - from[0]);
    }
    for (const Index slot : {JaggedSlot::strides, JaggedSlot::inverse}) {
      copy_row_range(cpu, call.operands[slot], key, call.outputs[slot], keys, 1);
    }
    const Index shift = values - from[0];
    for (Index bag = 1; bag <= count; ++bag) offsets[bags + bag] = from[bag] + shift;
    bags += count;
    ++keys;
  }
  shrink(call.outputs[JaggedSlot::values], offsets[bags]);
  shrink(call.outputs[JaggedSlot::weights], offsets[bags]);
  shrink(call.outputs[JaggedSlot::offsets], bags + 1);
}

}  // namespace jagrec::detail
