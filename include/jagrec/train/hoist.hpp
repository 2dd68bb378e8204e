#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <ostream>
#include <set>
#include <string>
#include <string_view>
#include <tuple>
#include <utility>
#include <vector>

#include "jagrec/deploy/graph_tables.hpp"
#include "jagrec/dist/distribute_ids.hpp"
#include "jagrec/ops/dropout.hpp"
#include "jagrec/passes/input_needs.hpp"
#include "jagrec/passes/lookup_node.hpp"

namespace jagrec {

/// What a pipeline did with each node between the batch and a lookup, in the order that they run.
struct Explanation {
  struct Step {
    std::string op{};
    /// Of the module that it belongs to, if any.
    std::string path{};
    /// Whether it runs a batch ahead, in the input stage.
    bool moved = false;
    std::string reason{};
  };

  std::vector<Step> steps{};

  /// Prints a row for each step. The last has no line break.
  friend std::ostream& operator<<(std::ostream& out, const Explanation& explanation) {
    std::vector<std::string> cells{"op", "module", "stage", "why"};
    const std::size_t columns = cells.size();
    for (const auto& [op, path, moved, reason] : explanation.steps) {
      cells.insert(cells.end(), {op, path, moved ? "input" : "compute", reason});
    }
    detail::print_table(out, cells, columns);
    return out;
  }
};

namespace detail {

/// Whether `path` is `name`, or lies under it.
inline bool is_within(std::string_view path, std::string_view name) {
  return path.starts_with(name) && (path.size() == name.size() || path[name.size()] == '.');
}

/// Throws unless each name is that of an op of the graph, or the path of something in it.
inline void check_names_in(const Graph& graph, const std::vector<std::string>& names) {
  std::vector<std::string> paths = graph.parameter_paths();
  for (const LeafCall& leaf : graph.leaves()) paths.push_back(leaf.path);
  for (const std::string& name : names) {
    if (std::ranges::count(graph.nodes(), name, &Node::op) > 0) continue;
    if (std::ranges::any_of(paths, [&](const std::string& path) { return is_within(path, name); })) continue;
    fail("leave_alone", "expected the name of an op, or the path of a module or a tensor, got \"", name, "\"; have ",
         Keys(paths));
  }
}

/// Decides by dataflow which nodes run a batch ahead: those that lead to a lookup's batch, unless a parameter that is
/// trained reaches them, or a node that the user named.
template <Eager B>
class Hoisting {
 public:
  Hoisting(const Exported<B>& model, const std::vector<std::string>& leave_alone)
      : model_(model), graph_(model.graph()), leave_alone_(leave_alone), held_by_(graph_.types().size()) {
    for (Index i = 0; i < model.parameters().size(); ++i) held_by_[i] = reason_to_hold(i);
    const std::vector<bool> candidates = find_candidates();
    const std::vector<const LeafCall*> leaves = leaf_of_each_node(graph_);
    for (std::size_t i = 0; i < leaves.size(); ++i) {
      const Node& node = graph_.nodes()[i];
      const std::string path = node.op == DistributeIds::name ? node.attributes["path"].string()
                               : leaves[i] != nullptr         ? leaves[i]->path
                                                              : "";
      const std::string reason = decide(node, path);
      moved_.push_back(candidates[i] && reason.empty());
      if (!candidates[i]) continue;
      explanation_.steps.push_back(
          {node.op, path, moved_.back(), moved_.back() ? "nothing trained reaches it" : reason});
    }
  }

  /// For each node.
  const std::vector<bool>& moved() const { return moved_; }
  const Explanation& explanation() const { return explanation_; }

 private:
  bool is_named(std::string_view path) const {
    return std::ranges::any_of(leave_alone_, [&](const std::string& name) { return is_within(path, name); });
  }

  /// A frozen handle on elements that are trained through another changes too.
  std::string reason_to_hold(Index parameter) const {
    const auto& [paths, tensors] = std::tie(model_.parameters().keys(), model_.parameters().values());
    const auto begin_of = [](const AnyTensor<B>& tensor) {
      return std::bit_cast<std::uintptr_t>(ref_of(tensor).address);
    };
    const auto overlap = [&](const AnyTensor<B>& a, const AnyTensor<B>& b) {
      return begin_of(a) < begin_of(b) + b.type().bytes() && begin_of(b) < begin_of(a) + a.type().bytes();
    };
    const bool admits_ids = id_tables_.contains(parameter) && !tensors[parameter].is_frozen();
    if (is_trainable(tensors[parameter]) || admits_ids) return text(paths[parameter], ", which is trained");
    for (Index i = 0; i < paths.size(); ++i) {
      if (is_trainable(tensors[i]) && overlap(tensors[i], tensors[parameter]))
        return text(paths[i], ", which is trained");
    }
    return is_named(paths[parameter]) ? text(paths[parameter], ", which is to be left alone") : "";
  }

  std::vector<bool> find_candidates() const {
    std::vector<bool> candidates(graph_.nodes().size());
    std::set<ValueId> wanted;
    for (Index i = std::ssize(candidates) - 1; i >= 0; --i) {
      const Node& node = graph_.nodes()[i];
      candidates[i] = node.op == DistributeIds::name ||
                      std::ranges::any_of(node.outputs, [&](ValueId output) { return wanted.contains(output); });
      const std::optional<LookupNode> lookup = candidates[i] ? std::nullopt : as_lookup(node);
      const Index count = candidates[i] ? std::ssize(node.operands) : lookup ? lookup->plan.table_operand(0) : 0;
      wanted.insert(node.operands.begin(), node.operands.begin() + count);
    }
    return candidates;
  }

  /// Why the node must stay, or nothing if it may move. What holds it holds its outputs too.
  std::string decide(const Node& node, const std::string& path) {
    const bool names_op = std::ranges::count(leave_alone_, node.op) > 0;
    std::string holder =
        names_op || is_named(path) ? text(names_op ? node.op : path, ", which is to be left alone") : "";
    std::string reason = holder.empty() ? "" : "it is to be left alone";
    if (holder.empty() && node.op == DropoutOp::name) {
      holder = "dropout";
      reason = "it depends on the step";
    }
    for (const ValueId operand : node.operands) {
      if (!holder.empty() || operand == no_value || held_by_[operand].empty()) continue;
      holder = held_by_[operand];
      reason = text("it depends on ", holder);
    }
    for (const ValueId output : node.outputs) held_by_[output] = holder;
    return reason;
  }

  const Exported<B>& model_;
  const Graph& graph_;
  const std::vector<std::string>& leave_alone_;
  std::set<ValueId> id_tables_ = id_tables_of(graph_);
  std::vector<std::string> held_by_;  // For each value, what keeps it from being computed early.
  std::vector<bool> moved_;
  Explanation explanation_;
};

/// A model in two parts. `input` takes the model's arguments and gives a list of tensors, from which `compute` gives
/// the model's result.
template <Eager B>
struct SplitModel {
  Exported<B> input;
  Exported<B> compute;
};

/// Puts the nodes that are `moved`, which need no others, in the first part.
template <Eager B>
SplitModel<B> split_model(const Exported<B>& model, const std::vector<bool>& moved) {
  const Graph& graph = model.graph();
  std::set<ValueId> early_reads;
  std::set<ValueId> late_reads(graph.outputs().begin(), graph.outputs().end());
  for (std::size_t i = 0; i < moved.size(); ++i) {
    (moved[i] ? early_reads : late_reads).insert(graph.nodes()[i].operands.begin(), graph.nodes()[i].operands.end());
  }
  Rewrite<B> input(model);
  Rewrite<B> compute(model);
  std::vector<ValueId> carried = compute.inputs();
  for (std::size_t i = 0; i < moved.size(); ++i) {
    for (const ValueId output : graph.nodes()[i].outputs) {
      if (!moved[i] || !late_reads.contains(output)) continue;
      if (graph.types()[output].present()) {
        carried.push_back(output);
      } else {
        compute.substitute(output, no_value);
      }
    }
  }
  const pytree::Spec list{.type = "list", .children{carried.size(), {.type = std::string(tensor_type)}}};

  input.graph().leaves.clear();
  input.graph().input_needs = input_needs(graph);
  input.graph().output_spec = list;
  input.graph().outputs = carried;
  std::erase_if(input.parameters(), [&](const auto& parameter) { return !early_reads.contains(parameter.value); });

  compute.graph().leaves.clear();
  compute.graph().hints.clear();
  compute.graph().input_spec = pytree::Spec{.type = "tuple", .children = {list}};
  compute.graph().input_needs = input.graph().input_needs;
  compute.graph().input_needs.resize(carried.size());
  compute.inputs() = carried;
  return {std::move(input).finish(), std::move(compute).finish()};
}

/// The compute part, taking the model's own arguments and then the rest of the list. A program of it knows its batches.
template <Eager B>
Exported<B> with_ports_of(const Graph& input, const Exported<B>& compute) {
  Recording recording{data_of(compute.graph()), ops_of(compute.ops())};
  pytree::Spec rest = recording.graph.input_spec.children.front();
  rest.children.resize(rest.children.size() - input.input_spec().leaf_count());
  recording.graph.input_spec.children = input.input_spec().children;
  recording.graph.input_spec.children.push_back(std::move(rest));
  return {std::move(recording), compute.parameters().values()};
}

}  // namespace detail
}  // namespace jagrec
