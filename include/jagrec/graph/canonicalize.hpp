#pragma once

#include <utility>
#include <vector>

#include "jagrec/graph/graph.hpp"

namespace jagrec::detail {

/// Orders the nodes depth first from the outputs, renumbers their values, and drops those that no output needs.
/// Compilers evaluate a call's arguments in different orders, and would otherwise trace one model to different graphs.
inline void canonicalize(GraphData& graph) {
  std::vector<Node> recorded = std::exchange(graph.nodes, {});
  const std::vector<TensorType> recorded_types = std::exchange(graph.types, {});
  std::vector<ValueId> renumbered(recorded_types.size(), no_value);
  const auto keep = [&](ValueId value) {
    graph.types.push_back(recorded_types[value]);
    return renumbered[value] = std::ssize(graph.types) - 1;
  };
  const Index sources = std::ssize(graph.parameter_paths) + graph.input_spec.leaf_count();
  for (ValueId source = 0; source < sources; ++source) keep(source);

  std::vector<Index> producer(recorded_types.size());
  for (Index node = 0; node < std::ssize(recorded); ++node) {
    for (const ValueId output : recorded[node].outputs) producer[output] = node;
  }
  // An explicit stack, since a long chain of ops would overflow the call stack.
  std::vector<Index> stack;
  std::vector<Index> operands_visited(recorded.size());
  const auto visit = [&](ValueId value) {
    if (value != no_value && renumbered[value] == no_value) stack.push_back(producer[value]);
  };
  for (ValueId& output : graph.outputs) {
    for (visit(output); !stack.empty();) {
      Node& node = recorded[stack.back()];
      if (Index& visited = operands_visited[stack.back()]; visited < std::ssize(node.operands)) {
        visit(node.operands[visited++]);
        continue;
      }
      for (ValueId& operand : node.operands) operand = operand == no_value ? no_value : renumbered[operand];
      for (ValueId& value : node.outputs) value = keep(value);
      graph.nodes.push_back(std::move(node));
      stack.pop_back();
    }
    output = renumbered[output];
  }
}

}  // namespace jagrec::detail
