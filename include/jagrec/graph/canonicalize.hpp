#pragma once

#include <cstddef>
#include <utility>
#include <vector>

#include "jagrec/graph/graph.hpp"

namespace jagrec::detail {

/// Orders the nodes depth first from the outputs, renumbers their values, and drops those that no output needs.
/// Compilers evaluate a call's arguments in different orders, and would otherwise trace one model to different graphs.
inline GraphData canonicalize(GraphData graph) {
  std::vector<Node> recorded = std::exchange(graph.nodes, {});
  const std::vector<TensorType> recorded_types = graph.types;
  const std::size_t sources = graph.parameter_paths.size() + graph.input_spec.leaf_count();
  graph.types.resize(sources);

  std::vector<std::size_t> producer(recorded_types.size());
  for (std::size_t node = 0; node < recorded.size(); ++node) {
    for (const ValueId output : recorded[node].outputs) producer[output] = node;
  }
  std::vector<ValueId> renumbered(recorded_types.size(), no_value);
  for (std::size_t source = 0; source < sources; ++source) renumbered[source] = static_cast<ValueId>(source);

  // An explicit stack, since a long chain of ops would overflow the call stack.
  struct Visit {
    std::size_t node;
    std::size_t next_operand;
  };
  std::vector<Visit> stack;
  for (ValueId& output : graph.outputs) {
    if (renumbered[output] == no_value) stack.push_back({producer[output], 0});
    while (!stack.empty()) {
      Node& node = recorded[stack.back().node];
      if (stack.back().next_operand < node.operands.size()) {
        const ValueId operand = node.operands[stack.back().next_operand++];
        if (operand != no_value && renumbered[operand] == no_value) stack.push_back({producer[operand], 0});
        continue;
      }
      for (ValueId& operand : node.operands) operand = operand == no_value ? no_value : renumbered[operand];
      for (ValueId& value : node.outputs) {
        graph.types.push_back(recorded_types[value]);
        renumbered[value] = static_cast<ValueId>(graph.types.size() - 1);
        value = renumbered[value];
      }
      graph.nodes.push_back(std::move(node));
      stack.pop_back();
    }
    output = renumbered[output];
  }
  return graph;
}

}  // namespace jagrec::detail
