#pragma once

#include <algorithm>
#include <numeric>

#include "jagrec/cpu/permute.ipp"
#include "jagrec/ops/input_rules.hpp"

namespace jagrec::detail {

JAGREC_INLINE void kernel(const ModuloIdsOp& op, const Cpu& cpu, const KernelCall& call) {
  const JaggedView batch(op.name, call.operands, op.keys().size(), call.scratch);
  batch.check();
  const Index grain = grain_for(batch.value_count() / std::max<Index>(batch.key_count(), 1));
  with_id_type(batch.values().dtype, [&]<class Id>(Id /*tag*/) {
    const Id* const ids = batch.values().data<const Id>();
    Id* const hashed = call.outputs[0].data<Id>();
    cpu.parallel_for(batch.key_count(), grain, [&](Index begin, Index end, int /*worker*/) {
      for (Index key = begin; key < end; ++key) {
        const Index buckets = op.rule_of(key) != nullptr ? op.rule_of(key)->buckets : 0;
        for (Index i = batch.first_value(key), last = batch.first_value(key + 1); i < last; ++i) {
          hashed[i] = static_cast<Id>(hashed_id(ids[i], buckets));
        }
      }
    });
  });
}

/// Writes the batch with `add_kept(batch, rule, begin, end)` deciding what is left of each bag that has a rule.
template <class Rule, class AddKept>
void shorten_bags(const PerKeyRuleOp<Rule>& op, BagWriter& out, const AddKept& add_kept) {
  const BagSource batch = out.input(0, op.keys().size());
  out.write([&] {
    for (Index key = 0; key < batch.key_count(); ++key) {
      const Rule* const rule = op.rule_of(key);
      if (rule == nullptr) {
        out.add_key(batch, key);
        continue;
      }
      const Integers offsets = batch.offsets(key);
      for (Index bag = 0; bag < batch.bag_count(key); ++bag) {
        add_kept(batch, *rule, offsets[bag], offsets[bag + 1]);
        out.end_bag();
      }
    }
  });
}

inline void rearrange(const TruncateBagsOp& op, BagWriter& out) {
  shorten_bags(op, out, [&](const BagSource& batch, const TruncateRule& rule, Index begin, Index end) {
    const Index count = std::min(end - begin, rule.max_length);
    out.add_values(batch, rule.keep == Keep::first ? begin : end - count, count);
  });
}

inline void rearrange(const FilterIdsOp& op, BagWriter& out) {
  shorten_bags(op, out, [&](const BagSource& batch, const FilterRule& rule, Index begin, Index end) {
    for (Index i = begin; i < end; ++i) {
      const Index id = batch.ids()[i];
      if (id >= rule.min && id <= rule.max && !std::ranges::binary_search(rule.excluded, id)) continue;
      out.add_values(batch, begin, i - begin);
      begin = i + 1;
    }
    out.add_values(batch, begin, end - begin);
  });
}

inline void rearrange(const SelectKeysOp& op, BagWriter& out) { rearrange(op.permutation(), out); }

/// A new key stores a bag for each sample. With inverse indices they are all the first rank's.
inline void describe_crossed_key(const BagSource& batch, Index first, const BagWriter& out, Index key) {
  Index* const inverse = out.variable_row(JaggedSlot::inverse, key);
  if (inverse == nullptr) return copy_variable_rows(batch, first, out, key);
  std::iota(inverse, inverse + batch.stride(), Index{0});
  Index* const strides = out.variable_row(JaggedSlot::strides, key);
  for (Index rank = 0; rank < batch.rank_count(); ++rank) strides[rank] = rank == 0 ? batch.stride() : 0;
}

inline void rearrange(const CrossFeaturesOp& op, BagWriter& out) {
  const BagSource batch = out.input(0, op.keys().size());
  batch.expect_rectangular();
  for (Index key = 0; key < batch.key_count(); ++key) copy_variable_rows(batch, key, out, key);
  for (Index key = batch.key_count(); const auto& cross : op.crosses())
    describe_crossed_key(batch, cross.first, out, key++);
  out.write([&, samples = batch.stride()] {
    for (Index key = 0; key < batch.key_count(); ++key) out.add_key(batch, key);
    for (const CrossFeaturesOp::Cross& cross : op.crosses()) {
      for (Index sample = 0; sample < samples; ++sample) {
        out.add_pairs(batch, batch.offsets(cross.first) + batch.bag_of(cross.first, sample),
                      batch.offsets(cross.second) + batch.bag_of(cross.second, sample),
                      [&](Index first, Index second) { return crossed_id(first, second, cross.buckets); });
      }
    }
  });
}

JAGREC_INLINE void kernel(const TruncateBagsOp& op, const Cpu& cpu, const KernelCall& call) {
  run_rearranging(op, cpu, call);
}

JAGREC_INLINE void kernel(const FilterIdsOp& op, const Cpu& cpu, const KernelCall& call) {
  run_rearranging(op, cpu, call);
}

JAGREC_INLINE void kernel(const SelectKeysOp& op, const Cpu& cpu, const KernelCall& call) {
  run_rearranging(op, cpu, call);
}

JAGREC_INLINE void kernel(const CrossFeaturesOp& op, const Cpu& cpu, const KernelCall& call) {
  run_rearranging(op, cpu, call);
}

JAGREC_INLINE void kernel(const RearrangeGradient<TruncateBagsOp>& op, const Cpu& cpu, const KernelCall& call) {
  run_rearranging(op, cpu, call);
}

JAGREC_INLINE void kernel(const RearrangeGradient<FilterIdsOp>& op, const Cpu& cpu, const KernelCall& call) {
  run_rearranging(op, cpu, call);
}

JAGREC_INLINE void kernel(const RearrangeGradient<CrossFeaturesOp>& op, const Cpu& cpu, const KernelCall& call) {
  run_rearranging(op, cpu, call);
}

}  // namespace jagrec::detail
