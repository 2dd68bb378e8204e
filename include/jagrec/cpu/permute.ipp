#pragma once

#include <algorithm>
#include <span>
#include <utility>

#include "jagrec/cpu/bag_writer.hpp"
#include "jagrec/ops/permute.hpp"

namespace jagrec::detail {

/// Gives the new batch's key `to` the strides and the inverse indices of `key`.
inline void copy_variable_rows(const BagSource& from, Index key, const BagWriter& out, Index to) {
  if (Index* const strides = out.variable_row(JaggedSlot::strides, to)) {
    for (Index rank = 0; rank < from.rank_count(); ++rank) strides[rank] = from.bags_of_rank(key, rank);
  }
  if (Index* const inverse = out.variable_row(JaggedSlot::inverse, to)) {
    for (Index sample = 0, samples = from.stride(); sample < samples; ++sample)
      inverse[sample] = from.bag_of(key, sample);
  }
}

inline void rearrange(const PermuteKeys& op, BagWriter& out) {
  const std::span<BagSource> inputs = out.scratch().take<BagSource>(out.input_count());
  const std::span<Index> first_keys = out.scratch().take<Index>(out.input_count());
  for (Index i = 0, keys = 0; i < out.input_count(); keys += op.key_counts[i++]) {
    inputs[i] = out.unchecked_input(i, op.key_counts[i]);
    first_keys[i] = keys;
  }
  const auto source_of = [&](Index to) {
    const Index input = std::ranges::upper_bound(first_keys, op.indices[to]) - first_keys.begin() - 1;
    return std::pair(&inputs[input], op.indices[to] - first_keys[input]);
  };
  // Only what is read is checked, so that taking one key of many costs as much as that key.
  for (Index to = 0; to < std::ssize(op.indices); ++to) {
    const auto [from, key] = source_of(to);
    from->check_key(key);
    copy_variable_rows(*from, key, out, to);
  }
  out.write(std::ssize(op.indices), [&](BagWriter& writer, Index to) {
    const auto [from, key] = source_of(to);
    writer.add_key(*from, key);
  });
}

JAGREC_INLINE void kernel(const PermuteKeys& op, const Cpu& cpu, const KernelCall& call) {
  run_rearranging(op, cpu, call);
}

JAGREC_INLINE void kernel(const RearrangeGradient<PermuteKeys>& op, const Cpu& cpu, const KernelCall& call) {
  run_rearranging(op, cpu, call);
}

}  // namespace jagrec::detail
