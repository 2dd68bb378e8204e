#pragma once

#include <optional>
#include <utility>
#include <vector>

#include "jagrec/ops/position_weights.hpp"
#include "jagrec/passes/rewrite.hpp"

namespace jagrec::detail {

/// Any of the four lookups, as a pass sees it.
struct LookupNode {
  LookupPlan plan;
  /// The lookup's own, and then any position weights.
  std::vector<ValueId> operands;
  /// The features that those are for.
  std::optional<Keys> weighted_features{};
};

/// Nothing for a node of any other op.
inline std::optional<LookupNode> as_lookup(const Node& node) {
  if (node.op == EmbeddingBagLookup::name)
    return LookupNode{from_attribute<EmbeddingBagLookup>(node.attributes), node.operands};
  if (node.op == GroupedLookup::name) return LookupNode{from_attribute<GroupedLookup>(node.attributes), node.operands};
  if (node.op == UnpooledLookup::name)
    return LookupNode{from_attribute<UnpooledLookup>(node.attributes), node.operands};
  if (node.op != PositionWeightedLookup::name) return std::nullopt;
  const auto op = from_attribute<PositionWeightedLookup>(node.attributes);
  return LookupNode{op.lookup(), node.operands, op.positions().features};
}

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
