#pragma once

#include <cstring>

#include "jagrec/ops/jagged.hpp"
#include "jagrec/ops/padding.hpp"
#include "jagrec/pt2/layout.hpp"

// Jagged values as PyTorch has them: plain tensors of values, and of lengths or offsets in either width.
namespace jagrec::detail::pt2 {

/// In int64. If it is a narrow copy of a batch's own tensor, that tensor, so that passes still see the batch.
inline Value wide(Value sizes) {
  const auto& known = sizes.draft().wide_by_narrow;
  return known.contains(sizes.id) ? known.at(sizes.id) : cast(sizes, DType::int64);
}

/// The inverse of `wide`.
inline Value narrow(Value sizes, DType dtype) {
  const Value copy = cast(sizes, dtype);
  sizes.draft().wide_by_narrow[copy.id] = sizes;
  return copy;
}

inline Value offsets_of(Value lengths) {
  Value& offsets = lengths.draft().offsets_by_lengths[lengths.id];
  if (!offsets.present()) offsets = lengths.draft().apply(LengthsToOffsets{}, {flatten(wide(lengths))});
  return offsets;
}

inline Value lengths_of(Value offsets, DType dtype = DType::int64) {
  const Value lengths = cast(offsets.draft().apply(OffsetsToLengths{}, {wide(offsets)}), dtype);
  offsets.draft().offsets_by_lengths[lengths.id] = wide(offsets);
  return lengths;
}

/// For each of `count` values, the bag that it is in.
inline Value bag_numbers(Value offsets, const Dim& count) {
  return searchsorted(offsets, arange(offsets.draft(), count), /*right=*/true) - 1;
}

/// For each of `count` values, its place in its bag.
inline Value places_in_bags(Value offsets, const Dim& count) {
  return arange(offsets.draft(), count) - index_select(offsets, 0, bag_numbers(offsets, count));
}

/// [N, ...] becomes [bags, length, ...].
inline Value pad_bags(Value values, Value offsets, const Dim& length, const Operand& padding = 0) {
  Draft& draft = values.draft();
  const Value like = length.known() ? Value() : full(draft, {0, length}, 0, DType::int64);
  PadBags op{length.known()};
  const bool is_plain = !padding.tensor.present() && values.dtype() == DType::float32;
  if (const auto number = static_cast<float>(is_plain ? padding.number : 0); number != 0) {
    std::memcpy(&op.padding, &number, sizeof number);
  }
  Value padded = draft.apply(op, {values, wide(offsets), like});
  if (!is_plain && !padding.is(0)) {
    const Value is_value = arange(draft, length) < unsqueeze(lengths_of(offsets), 1);
    padded = where(aligned_to(is_value, 0, padded.rank()), padded, padding.as(values.dtype(), draft));
  }
  return padded;
}

/// The inverse of `pad_bags`. A bag that is longer than the rows ends in zeros.
inline Value unpad_bags(Value padded, Value offsets) {
  return padded.draft().apply(UnpadBags{.extends = true}, {padded, wide(offsets)});
}

/// [N, ...] becomes [bags, ...]. An empty bag gives `start`.
inline Value reduce_bags(Value values, Value offsets, const Operand& start, ScatterReduce reduce) {
  values = widened(values);
  const Value empty =
      full(values.draft(), spliced(values.sizes(), 0, 1, Dims{offsets.size(0) - 1}), start, values.dtype());
  return scatter_slices(empty, 0, bag_numbers(offsets, values.size(0)), values, reduce);
}

/// The positions of the values of the bags that `chosen` names, one bag after another.
inline Value values_of_bags(Value offsets, Value chosen) {
  const Value lengths = index_select(lengths_of(offsets), 0, chosen);
  const Value owners = repeat_positions(lengths);
  const Value shifts = index_select(wide(offsets), 0, chosen) - (cumsum(lengths, 0) - lengths);
  return arange(offsets.draft(), owners.size(0)) + index_select(shifts, 0, owners);
}

}  // namespace jagrec::detail::pt2
