#pragma once

#include <numeric>
#include <span>
#include <utility>
#include <vector>

#include "jagrec/graph/graph.hpp"

namespace jagrec::detail {

/// Copies a graph's nodes depth first from its outputs. A leaf's nodes move as one, and keep all of its operands alive,
/// since a module that takes its place may read those that it ignores.
class Canonicalizer {
 public:
  explicit Canonicalizer(GraphData& graph)
      : graph_(graph),
        nodes_(std::exchange(graph.nodes, {})),
        leaves_(std::exchange(graph.leaves, {})),
        types_(std::exchange(graph.types, {})),
        sizes_(std::exchange(graph.sizes.of_value, {})),
        renumbered_(types_.size(), no_value),
        producer_(types_.size(), no_step) {
    auto leaf = leaves_.begin();
    for (Index node = 0; node < std::ssize(nodes_); node += std::ssize(steps_.back().nodes)) {
      if (leaf != leaves_.end() && leaf->first_node == node) {
        add_step(std::span(nodes_).subspan(node, leaf->node_count), &*leaf);
        ++leaf;
      } else {
        add_step(std::span(nodes_).subspan(node, 1), nullptr);
      }
    }
  }

  void run(std::span<const ValueId> sources) {
    for (const ValueId source : sources) keep(source);
    for (const ValueId output : graph_.outputs) {
      for (visit(output); !stack_.empty();) {
        Step& step = steps_[stack_.back()];
        if (step.visited < std::ssize(step.needs)) {
          visit(step.needs[step.visited++]);
        } else {
          emit(step);
          stack_.pop_back();
        }
      }
    }
    renumber(graph_.outputs);
  }

 private:
  struct Step {
    std::span<Node> nodes;
    LeafCall* leaf;
    std::vector<ValueId> needs{};
    Index visited = 0;
  };

  static constexpr Index no_step = -1;

  void add_step(std::span<Node> nodes, LeafCall* leaf) {
    const Index number = std::ssize(steps_);
    Step& step = steps_.emplace_back(Step{nodes, leaf});
    for (const Node& node : nodes) {
      for (const ValueId operand : node.operands) {
        if (operand != no_value && producer_[operand] != number) step.needs.push_back(operand);
      }
      for (const ValueId output : node.outputs) producer_[output] = number;
    }
    if (leaf != nullptr) step.needs.insert(step.needs.end(), leaf->operands.begin(), leaf->operands.end());
  }

  void visit(ValueId value) {
    if (value != no_value && renumbered_[value] == no_value) stack_.push_back(producer_[value]);
  }

  void emit(const Step& step) {
    const Index first_node = std::ssize(graph_.nodes);
    for (Node& node : step.nodes) {
      renumber(node.operands);
      for (ValueId& output : node.outputs) output = keep(output);
      graph_.nodes.push_back(std::move(node));
    }
    if (step.leaf == nullptr) return;
    renumber(step.leaf->operands);
    renumber(step.leaf->outputs);
    graph_.leaves.emplace_back(std::move(*step.leaf)).first_node = first_node;
  }

  ValueId keep(ValueId value) {
    graph_.types.push_back(types_[value]);
    graph_.sizes.of_value.push_back(sizes_[value]);
    return renumbered_[value] = std::ssize(graph_.types) - 1;
  }

  void renumber(std::vector<ValueId>& values) const {
    for (ValueId& value : values) value = value == no_value ? no_value : renumbered_[value];
  }

  GraphData& graph_;
  std::vector<Node> nodes_;
  std::vector<LeafCall> leaves_;
  std::vector<TensorType> types_;
  std::vector<std::vector<Dim>> sizes_;
  std::vector<ValueId> renumbered_;
  std::vector<Index> producer_;
  std::vector<Step> steps_;
  std::vector<Index> stack_;  // Explicit, since a long chain of ops would overflow the call stack.
};

/// Orders the nodes depth first from the outputs, renumbers their values, and drops those that no output needs.
/// Compilers evaluate a call's arguments in different orders, and would otherwise trace one model to different graphs.
inline void canonicalize(GraphData& graph) {
  std::vector<ValueId> sources(graph.parameter_paths.size() + graph.input_spec.leaf_count());
  std::iota(sources.begin(), sources.end(), ValueId{0});
  Canonicalizer(graph).run(sources);
}

}  // namespace jagrec::detail
