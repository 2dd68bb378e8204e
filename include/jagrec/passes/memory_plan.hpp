#pragma once

#include <map>
#include <vector>

#include "jagrec/graph/graph.hpp"

namespace jagrec::detail {

/// Where each node's outputs are stored. A slot grows to the largest value that it has held.
struct MemoryPlan {
  static constexpr Index no_slot = -1;

  std::vector<Index> slot_of{};  // For each value; parameters and inputs have none.
  Index slot_count = 0;
};

/// Hands a dead value's slot to a later value with as many bytes a row, so that slots keep their size from one use to
/// the next and the memory stays warm. The graph's outputs never die.
inline MemoryPlan plan_memory(const Graph& graph) {
  const std::vector<Node>& nodes = graph.nodes();
  std::vector<Index> last_use(graph.types().size());
  for (Index node = 0; node < std::ssize(nodes); ++node) {
    for (const ValueId output : nodes[node].outputs) last_use[output] = node;
    for (const ValueId operand : nodes[node].operands) {
      if (operand != no_value) last_use[operand] = node;
    }
  }
  for (const ValueId output : graph.outputs()) last_use[output] = std::ssize(nodes);
  std::vector<std::vector<ValueId>> dying_at(nodes.size() + 1);
  for (const Node& node : nodes) {
    for (const ValueId output : node.outputs) dying_at[last_use[output]].push_back(output);
  }

  std::map<Index, std::vector<Index>> free_slots;
  const auto free_slots_for = [&](ValueId value) -> std::vector<Index>& {
    const TensorType& type = graph.types()[value];
    // Bytes in all if that is known, and otherwise minus the bytes in a row.
    const Index elements = type.shape.numel() != dynamic ? type.shape.numel() : -type.shape.numel(1);
    return free_slots[elements * size_of(type.dtype)];
  };
  MemoryPlan plan{std::vector<Index>(graph.types().size(), MemoryPlan::no_slot)};
  for (Index node = 0; node < std::ssize(nodes); ++node) {
    for (const ValueId output : nodes[node].outputs) {
      std::vector<Index>& free = free_slots_for(output);
      if (free.empty()) free.push_back(plan.slot_count++);
      plan.slot_of[output] = free.back();
      free.pop_back();
    }
    for (const ValueId value : dying_at[node]) free_slots_for(value).push_back(plan.slot_of[value]);
  }
  return plan;
}

}  // namespace jagrec::detail
