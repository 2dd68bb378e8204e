#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

#include "jagrec/cpu/jagged_view.hpp"
#include "jagrec/ops/jagged.hpp"

namespace jagrec::detail {

JAGREC_INLINE void check_jagged(const Cpu& /*cpu*/, std::string_view operation, std::span<const TensorRef> slots,
                                Index key_count, bool offsets_checked) {
  if (slots[JaggedSlot::strides].present()) {
    for_each_bag_count(operation, slots, key_count, [&](Index key, Index bags) {
      check_inverse_row(operation, slots[JaggedSlot::inverse], key, bags);
    });
  }
  const TensorRef& offsets = slots[JaggedSlot::offsets];
  check_offsets(operation, {offsets.data<const Index>(), static_cast<std::size_t>(offsets.shape[0])},
                slots[JaggedSlot::values].shape[0], offsets_checked);
}

JAGREC_INLINE void write_offsets(const Index* lengths, Index bags, Index* offsets) {
  if (sum_lengths(lengths, bags, offsets)) return;
  Index bag = 0;
  while (lengths[bag] >= 0 && offsets[bag + 1] >= 0) ++bag;
  reject_length(LengthsToOffsets::name, lengths[bag], bag);
}

JAGREC_INLINE void kernel(const LengthsToOffsets& /*op*/, const Cpu& /*cpu*/, const KernelCall& call) {
  write_offsets(call.operands[0].data<const Index>(), call.operands[0].shape[0], call.outputs[0].data<Index>());
}

JAGREC_INLINE void kernel(const OffsetsToLengths& /*op*/, const Cpu& /*cpu*/, const KernelCall& call) {
  // Unsigned, so that offsets from a corrupt graph wrap instead of overflowing.
  const auto* offsets = call.operands[0].data<const std::uint64_t>();
  auto* lengths = call.outputs[0].data<std::uint64_t>();
  for (Index bag = 0, bags = call.outputs[0].shape[0]; bag < bags; ++bag)
    lengths[bag] = offsets[bag + 1] - offsets[bag];
}

JAGREC_INLINE void kernel(const OneBagOffsets& /*op*/, const Cpu& /*cpu*/, const KernelCall& call) {
  call.outputs[0].data<Index>()[0] = 0;
  call.outputs[0].data<Index>()[1] = call.operands[0].shape[0];
}

}  // namespace jagrec::detail
