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
  check_offsets(operation, slots[JaggedSlot::offsets], slots[JaggedSlot::values].shape[0], offsets_checked);
}

JAGREC_INLINE void write_offsets(const TensorRef& lengths, const TensorRef& offsets) {
  const bool are_good = with_id_type(lengths.dtype, [&]<class T>(T /*tag*/) {
    return sum_lengths(lengths.data<const T>(), lengths.shape[0], offsets.data<T>());
  });
  if (are_good) return;
  Index bag = 0;
  while (Integers(lengths)[bag] >= 0 && Integers(offsets)[bag + 1] >= 0) ++bag;
  reject_length(LengthsToOffsets::name, Integers(lengths)[bag], bag);
}

JAGREC_INLINE void kernel(const LengthsToOffsets& /*op*/, const Cpu& /*cpu*/, const KernelCall& call) {
  write_offsets(call.operands[0], call.outputs[0]);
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
