#pragma once

#include <utility>
#include <vector>

#include "jagrec/ops/any_lookup.hpp"
#include "jagrec/passes/rewrite.hpp"

namespace jagrec::detail {

/// The operands of the lookup's plan. Any position weighting is recorded as a node of its own, and gives the weights.
template <Eager B>
std::vector<ValueId> plain_operands(const Rewrite<B>& rewrite, const LookupNode& lookup) {
  const auto vectors = lookup.operands.begin() + lookup.plan.operand_count();
  std::vector<ValueId> operands(lookup.operands.begin(), vectors);
  if (!lookup.weighted_features) return operands;
  std::vector<ValueId> weighed(operands.begin(), operands.begin() + JaggedSlot::count);
  weighed.insert(weighed.end(), vectors, lookup.operands.end());
  const PositionWeights op{{lookup.plan.inputs().front().keys, *lookup.weighted_features}};
  operands[JaggedSlot::weights] = rewrite.record(op, std::move(weighed)).front();
  return operands;
}

}  // namespace jagrec::detail
