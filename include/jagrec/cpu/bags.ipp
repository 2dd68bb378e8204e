#pragma once

#include <algorithm>
#include <memory>
#include <span>
#include <string_view>

#include "jagrec/cpu/bag_writer.hpp"
#include "jagrec/ops/bags.hpp"

namespace jagrec::detail {

JAGREC_INLINE void check_counts(const Cpu& /*cpu*/, std::string_view operation, const Index* counts,
                                const BagRanges& bags) {
  for (Index bag = 0; bag < bags.count; ++bag) {
    if (!is_row(counts[bag], bags[bag].size() + 1)) reject_count(operation, counts[bag], bag, bags[bag].size());
  }
}

inline void rearrange(const SplitBags& op, BagWriter& out) {
  const BagSource source = out.input(0, 1);
  const BagRanges bags{out.operand(JaggedSlot::offsets).data<const Index>(), source.bag_count(), source.value_count()};
  const auto* const counts = out.operand(JaggedSlot::count).data<const Index>();
  check_counts(Cpu{}, op.name, counts, bags);
  out.write(bags.count, [&](BagWriter& own, Index bag) {
    const Index cut = bags[bag].begin + counts[bag];
    own.add_values(source, op.takes_rest ? cut : bags[bag].begin, op.takes_rest ? bags[bag].end - cut : counts[bag]);
    own.end_bag();
  });
}

inline void rearrange(const ConcatBags& /*op*/, BagWriter& out) {
  const std::span<BagSource> sources = out.scratch().take<BagSource>(out.input_count());
  for (Index i = 0; i < out.input_count(); ++i) std::construct_at(&sources[i], out.input(i, 1));
  out.write(sources.front().bag_count(), [&](BagWriter& own, Index bag) {
    for (const BagSource& source : sources) {
      own.add_values(source, source.offsets()[bag], source.offsets()[bag + 1] - source.offsets()[bag]);
    }
    own.end_bag();
  });
}

JAGREC_INLINE void kernel(const SplitBags& op, const Cpu& cpu, const KernelCall& call) {
  run_rearranging(op, cpu, call);
}

JAGREC_INLINE void kernel(const ConcatBags& op, const Cpu& cpu, const KernelCall& call) {
  run_rearranging(op, cpu, call);
}

JAGREC_INLINE void kernel(const RearrangeGradient<SplitBags>& op, const Cpu& cpu, const KernelCall& call) {
  run_rearranging(op, cpu, call);
}

JAGREC_INLINE void kernel(const RearrangeGradient<ConcatBags>& op, const Cpu& cpu, const KernelCall& call) {
  run_rearranging(op, cpu, call);
}

JAGREC_INLINE void kernel(const SameBags& op, const Cpu& /*cpu*/, const KernelCall& call) {
  const auto* const first = call.operands[0].data<const Index>();
  const auto* const second = call.operands[1].data<const Index>();
  for (Index i = 0; i < call.outputs[0].shape[0]; ++i) {
    if (first[i] != second[i]) reject_other_bags(op.name, first[i], second[i], i);
    call.outputs[0].data<Index>()[i] = first[i];
  }
}

}  // namespace jagrec::detail
