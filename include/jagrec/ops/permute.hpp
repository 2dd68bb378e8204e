#pragma once

#include <string_view>
#include <utility>
#include <vector>

#include "jagrec/ops/rearrange.hpp"

namespace jagrec::detail {

/// A jagged batch made of keys of others. Permuting, splitting, selecting and concatenating are all this.
struct PermuteKeys {
  static constexpr std::string_view name = "permute";
  static constexpr std::string_view summary =
      "A keyed batch of the keys at `indices` among those of its keyed batches.";
  static constexpr std::string_view gradient_name = "permute_gradient";

  /// One for each input.
  std::vector<Index> key_counts{};
  /// Places among all the inputs' keys, which may repeat some and leave others out.
  std::vector<Index> indices{};
  /// Whether to make a variable batch out of fixed ones, whose sizes may then differ.
  bool adds_strides = false;
  JAGREC_FIELDS(key_counts, indices, adds_strides)

  void infer(const Signature& types) const {
    types.expect_operands(std::ssize(key_counts) * JaggedSlot::count);
    const bool variable = types[JaggedSlot::strides].present();
    if (variable && adds_strides) types.fail("expected fixed batches, got a variable one");
    const bool one_size = variable ? types[JaggedSlot::inverse].present() : !adds_strides;
    Index keys = 0;
    Index samples = dynamic;
    Index ranks = dynamic;
    DType offsets = DType::int32;
    for (Index input = 0; input < std::ssize(key_counts); ++input) {
      const Index first = input * JaggedSlot::count;
      const JaggedSizes sizes = expect_jagged(types, key_counts[input], first, OffsetWidth::either);
      if (types[first + JaggedSlot::offsets].dtype != DType::int32) offsets = DType::int64;
      expect_like_first(types, input);
      if (one_size) samples = common_size(types, "samples", samples, sizes.samples);
      ranks = common_size(types, "ranks", ranks, rank_count(types, first));
      keys = checked_add(keys, key_counts[input]);
    }
    for (const Index index : indices) {
      if (index < 0 || index >= keys) types.fail("expected positions among ", keys, " keys, got ", index);
    }
    add_bag_outputs(types, offsets);
    if (!adds_strides) return add_variable_outputs(types, std::ssize(indices), ranks, samples);
    types.add_output({DType::int64, {std::ssize(indices), 1}});
    types.add_output({});
  }

  template <class B>
  void gradient(Backward<B>& step) const {
    rearrange_gradient(*this, step);
  }
};

JAGREC_INLINE void kernel(const PermuteKeys& op, const Cpu& cpu, const KernelCall& call);
JAGREC_INLINE void kernel(const RearrangeGradient<PermuteKeys>& op, const Cpu& cpu, const KernelCall& call);

}  // namespace jagrec::detail
