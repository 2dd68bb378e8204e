#pragma once

#include <algorithm>
#include <string_view>

#include "jagrec/ops/rearrange.hpp"

// Ops along the samples of a jagged batch.
namespace jagrec::detail {

/// Samples [first, first + count). Of stored bags, it keeps those that they use, in their order and their ranks.
struct SliceSamples {
  static constexpr std::string_view name = "slice";
  static constexpr std::string_view summary = "`count` samples of a keyed batch, from `first` on.";
  static constexpr std::string_view gradient_name = "slice_gradient";
  Index key_count = 0;
  Index first = 0;
  Index count = 0;
  JAGREC_FIELDS(key_count, first, count)

  void expect_within(Index samples) const {
    if (first < 0 || count < 0) fail(name, "cannot take ", count, " samples from position ", first);
    if (samples != dynamic && count > samples - first) {
      fail(name, "cannot take ", count, " from position ", first, " of ", samples, " samples");
    }
  }

  void infer(const Signature& types) const {
    types.expect_operands(JaggedSlot::count);
    const Index samples = expect_jagged(types, key_count).samples;
    // Without inverse indices, only the kernel can tell.
    expect_within(types[JaggedSlot::inverse].present() ? samples : dynamic);
    add_bag_outputs(types);
    add_variable_outputs(types, key_count, rank_count(types), count);
  }

  template <class B>
  void gradient(Backward<B>& step) const {
    rearrange_gradient(*this, step);
  }
};

/// The samples of batches with the same keys, one batch after another. A variable result has one rank.
struct JoinSamples {
  static constexpr std::string_view name = "join";
  static constexpr std::string_view summary = "The samples of its keyed batches, one batch after another.";
  static constexpr std::string_view gradient_name = "join_gradient";
  Index key_count = 0;
  JAGREC_FIELDS(key_count)

  void infer(const Signature& types) const {
    const Index inputs = std::max<Index>(types.operand_count() / JaggedSlot::count, 1);
    types.expect_operands(inputs * JaggedSlot::count);
    Index samples = 0;
    for (Index input = 0; input < inputs; ++input) {
      const Index own = expect_jagged(types, key_count, input * JaggedSlot::count).samples;
      expect_like_first(types, input);
      samples = own == dynamic || samples == dynamic ? dynamic : checked_add(samples, own);
    }
    add_bag_outputs(types);
    add_variable_outputs(types, key_count, 1, samples);
  }

  template <class B>
  void gradient(Backward<B>& step) const {
    rearrange_gradient(*this, step);
  }
};

/// A fixed batch, in which each sample has its own copy of its bags.
struct ExpandSamples {
  static constexpr std::string_view name = "expand";
  static constexpr std::string_view summary = "A keyed batch as a fixed one.";
  static constexpr std::string_view gradient_name = "expand_gradient";
  Index key_count = 0;
  JAGREC_FIELDS(key_count)

  void infer(const Signature& types) const {
    types.expect_operands(JaggedSlot::count);
    expect_jagged(types, key_count);
    add_bag_outputs(types);
    types.add_output({});
    types.add_output({});
  }

  template <class B>
  void gradient(Backward<B>& step) const {
    rearrange_gradient(*this, step);
  }
};

/// A variable batch that stores each key's distinct bags once, in the order of their first samples. It has no gradient:
/// that of a shared bag does not say how much each of its samples gave.
struct DeduplicateSamples {
  static constexpr std::string_view name = "deduplicate";
  static constexpr std::string_view summary = "A keyed batch as a variable one that stores each distinct bag once.";
  Index key_count = 0;
  JAGREC_FIELDS(key_count)

  void infer(const Signature& types) const {
    types.expect_operands(JaggedSlot::count);
    const Index samples = expect_jagged(types, key_count).samples;
    add_bag_outputs(types);
    types.add_output({DType::int64, {key_count, 1}});
    types.add_output({DType::int64, {key_count, samples}});
  }

  template <class B>
  static void gradient(Backward<B>& /*step*/) {
    fail(name, "no gradient passes through it: apply trainable values and weights after it");
  }
};

JAGREC_INLINE void kernel(const SliceSamples& op, const Cpu& cpu, const KernelCall& call);
JAGREC_INLINE void kernel(const JoinSamples& op, const Cpu& cpu, const KernelCall& call);
JAGREC_INLINE void kernel(const ExpandSamples& op, const Cpu& cpu, const KernelCall& call);
JAGREC_INLINE void kernel(const DeduplicateSamples& op, const Cpu& cpu, const KernelCall& call);
JAGREC_INLINE void kernel(const RearrangeGradient<SliceSamples>& op, const Cpu& cpu, const KernelCall& call);
JAGREC_INLINE void kernel(const RearrangeGradient<JoinSamples>& op, const Cpu& cpu, const KernelCall& call);
JAGREC_INLINE void kernel(const RearrangeGradient<ExpandSamples>& op, const Cpu& cpu, const KernelCall& call);

}  // namespace jagrec::detail
