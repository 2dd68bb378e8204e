#pragma once

#include <optional>
#include <vector>

#include "jagrec/graph/graph.hpp"
#include "jagrec/graph/op_table.hpp"
#include "jagrec/ops/position_weights.hpp"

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
[[gnu::cold]] inline std::optional<LookupNode> as_lookup(const Node& node) {
  if (node.op == EmbeddingBagLookup::name)
    return LookupNode{from_attribute<EmbeddingBagLookup>(node.attributes), node.operands};
  if (node.op == GroupedLookup::name) return LookupNode{from_attribute<GroupedLookup>(node.attributes), node.operands};
  if (node.op == UnpooledLookup::name)
    return LookupNode{from_attribute<UnpooledLookup>(node.attributes), node.operands};
  if (node.op != PositionWeightedLookup::name) return std::nullopt;
  const auto op = from_attribute<PositionWeightedLookup>(node.attributes);
  return LookupNode{op.lookup(), node.operands, op.positions().features};
}

/// Null unless it is a pooled lookup on the CPU whose batches come as they are.
inline const PooledLookup* as_pooled_lookup(const AnyOp& op) {
  if (op.definition == &definition_of<EmbeddingBagLookup, Cpu>)
    return static_cast<const EmbeddingBagLookup*>(op.op.get());
  return op.definition == &definition_of<GroupedLookup, Cpu> ? static_cast<const GroupedLookup*>(op.op.get()) : nullptr;
}

}  // namespace jagrec::detail
