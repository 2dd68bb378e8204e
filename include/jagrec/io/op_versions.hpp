#pragma once

#include <algorithm>
#include <set>
#include <string>
#include <vector>

#include "jagrec/ops/linear.hpp"
#include "jagrec/ops/reduce.hpp"

// What tells the two formats of a model file apart. Format 2 says which version of each op it was written with. Format
// 1 has version 1 of every op, and no op, element type or rank that release 1 lacked.
namespace jagrec::detail {

/// A record with the version of each op among the nodes.
inline Attribute op_versions(const std::vector<Node>& nodes, const OpSet& ops) {
  std::set<std::string> names;
  for (const Node& node : nodes) names.insert(node.op);
  Attribute::List numbers;
  for (const std::string& name : names) numbers.emplace_back(Index{ops[name].traits.version});
  return Attribute(Attribute::Record(std::vector(names.begin(), names.end()), std::move(numbers)));
}

/// Brings stored nodes to the versions in `ops`. `versions` is null for format 1. An op without an `upgrade` has only
/// gained attributes, which take their defaults when the node is recorded.
inline void upgrade_nodes(std::vector<Node>& nodes, const Attribute& versions, const OpSet& ops) {
  for (Node& node : nodes) {
    const OpDefinition& op = ops[node.op];
    const int version = versions.is_null() ? 1 : from_attribute<int>(versions[node.op]);
    if (version < 1 || version > op.traits.version) {
      fail(node.op, "expected version 1", op.traits.version > 1 ? text(" to ", op.traits.version) : "",
           " of this op, got ", version, "; a newer program may read it");
    }
    if (version < op.traits.version && op.upgrade != nullptr) node.attributes = op.upgrade(version, node.attributes);
  }
}

inline bool is_sum_or_mean(const Node& node) {
  return node.op == Reduce<Reducer::sum>::name || node.op == Reduce<Reducer::mean>::name;
}

inline bool fits_format_1(const Node& node, const Graph& graph, const OpSet& ops) {
  if (node.op.starts_with("jagrec.")) return false;
  const OpDefinition& op = ops[node.op];
  const auto type = [&](const std::vector<ValueId>& values) { return graph.types()[values.front()]; };
  if (is_sum_or_mean(node)) return node.attributes == op.defaults() && type(node.operands).dtype == DType::float32;
  if (node.op == Reshape::name) {
    const Dims shape = from_attribute<Reshape>(node.attributes).shape;
    return node.operands.size() == 1 &&
           std::all_of(shape.begin(), shape.end(), [](const Dim& size) { return size.known(); });
  }
  if (node.op == Cast::name) return is_convertible(type(node.operands).dtype, type(node.outputs).dtype);
  if (node.op == LinearOp::name) return type(node.operands).shape.rank() == 2;
  if (op.create == &create_elementwise) return type(node.operands).dtype == DType::float32;
  return op.traits.version == 1;
}

/// Whether release 1 can load the graph. It is then written as format 1, so that a trainer may be upgraded before its
/// servers.
inline bool fits_format_1(const Graph& graph, const OpSet& ops) {
  const auto is_new = [](const TensorType& type) {
    return type.dtype > DType::uint8 || type.shape.rank() > Shape::max_rank;
  };
  return std::ranges::none_of(graph.types(), is_new) &&
         std::ranges::all_of(graph.nodes(), [&](const Node& node) { return fits_format_1(node, graph, ops); });
}

/// Spells the nodes of such a graph as version 1 of their ops did.
inline void downgrade_nodes(std::vector<Node>& nodes) {
  for (Node& node : nodes) {
    if (is_sum_or_mean(node)) node.attributes = {};
  }
}

}  // namespace jagrec::detail
