#pragma once

#include <algorithm>
#include <cstddef>
#include <map>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "jagrec/dist/reduce_over_ranks.hpp"
#include "jagrec/dist/shard_lookup.hpp"
#include "jagrec/ops/dropout.hpp"
#include "jagrec/ops/reduce.hpp"
#include "jagrec/passes/input_needs.hpp"

namespace jagrec::detail {

/// What one rank holds of a parameter.
template <Eager B>
struct LocalWeight {
  AnyTensor<B> tensor;
  /// Null unless it is a table that is spread over several ranks.
  const TablePlacement* placement = nullptr;
};

/// Makes one rank's part of a model: its lookups are distributed, and its reductions run over every rank's samples.
template <Eager B>
class ShardPass {
 public:
  /// `weights` has one for each parameter.
  ShardPass(const Exported<B>& model, const std::vector<LocalWeight<B>>& weights, const Communicator& communicator)
      : graph_(model.graph()), communicator_(communicator), rewrite_(model), varies_(graph_.types().size()) {
    for (ValueId value = 0; value < std::ssize(weights); ++value) {
      auto& parameter = rewrite_.parameters()[value];
      parameter.tensor = weights[value].tensor;
      if (weights[value].placement == nullptr) continue;
      parameter.value = rewrite_.backend().recording->add_value(parameter.tensor.type());
      sharded_[value] = {weights[value].placement, parameter.value};
    }
    for (Index i = 0, first = std::ssize(weights); i < graph_.input_spec().leaf_count(); ++i) {
      varies_[first + i] = graph_.types()[first + i].shape.rank() > 0;
    }
  }

  Exported<B> run() && {
    if (communicator_.size() == 1) return std::move(rewrite_).finish();
    rewrite_.graph().input_needs = input_needs(graph_);
    find_what_the_loss_reads();
    std::erase_if(rewrite_.graph().leaves, [&](const LeafCall& leaf) { return is_cut_through(leaf); });
    const std::vector<const LeafCall*> leaves = leaf_of_each_node(graph_);
    for (std::size_t i = 0; i < leaves.size(); ++i)
      visit(graph_.nodes()[i], leaves[i] != nullptr ? leaves[i]->path : "");
    expect_no_shards(graph_.outputs(), "the result");
    if (has_loss()) share_loss();
    return std::move(rewrite_).finish();
  }

 private:
  /// Whether it is a sum or a mean that leaves no dynamic size, and so takes in all of a rank's samples.
  bool is_reduction(const Node& node) const {
    if (node.op != Reduce<Reducer::sum>::name && node.op != Reduce<Reducer::mean>::name) return false;
    const Shape& result = graph_.types()[node.outputs.front()].shape;
    return result.rank() == 0 ||
           (result.numel() != dynamic && graph_.types()[node.operands.front()].shape.numel() == dynamic);
  }

  /// A leaf whose nodes are replaced is a leaf no more.
  bool is_cut_through(const LeafCall& leaf) const {
    return std::ranges::any_of(leaf.operands, [&](ValueId value) { return sharded_.contains(value); }) ||
           std::ranges::any_of(std::span(graph_.nodes()).subspan(leaf.first_node, leaf.node_count),
                               [&](const Node& node) { return is_reduction(node) || node.op == DropoutOp::name; });
  }

  bool has_loss() const {
    return !graph_.outputs().empty() && graph_.types()[graph_.outputs().front()] == TensorType{DType::float32, {}};
  }

  void find_what_the_loss_reads() {
    if (has_loss()) read_by_loss_.insert(graph_.outputs().front());
    for (auto node = graph_.nodes().rbegin(); node != graph_.nodes().rend(); ++node) {
      if (std::ranges::none_of(node->outputs, [&](ValueId output) { return read_by_loss_.contains(output); })) continue;
      read_by_loss_.insert(node->operands.begin(), node->operands.end());
    }
  }

  void visit(const Node& node, const std::string& path) {
    const auto any_operand = [&](const auto& holds) { return std::ranges::any_of(node.operands, holds); };
    const bool varies = any_operand([&](ValueId value) { return value != no_value && varies_[value]; });
    if (varies && is_reduction(node)) return reduce_over_ranks(node);
    for (const ValueId output : node.outputs) varies_[output] = varies;

    if (varies && node.op == DropoutOp::name && graph_.types()[node.operands[0]].shape.rank() > 0)
      key_dropout_by_row(node);
    if (!any_operand([&](ValueId value) { return sharded_.contains(value); })) return;
    const std::optional<LookupNode> lookup = as_lookup(node);
    if (!lookup) return expect_no_shards(node.operands, node.op);
    if (lookup->plan.features().empty())
      fail("Sharding", "expected ", node.op, " to look something up, got no features");
    std::vector<bool> reaches_loss;
    reaches_loss.reserve(node.outputs.size());
    for (const ValueId output : node.outputs) reaches_loss.push_back(read_by_loss_.contains(output));
    const auto outputs = LookupSharder<B>(rewrite_, sharded_, communicator_, *lookup, path).run(reaches_loss);
    for (std::size_t i = 0; i < outputs.size(); ++i)
      rewrite_.substitute(node.outputs[i], state_of(outputs[i]).trace.value);
  }

  void expect_no_shards(const std::vector<ValueId>& values, const std::string& reader) const {
    for (const ValueId value : values) {
      if (!sharded_.contains(value)) continue;
      fail("Sharding", "expected only lookups to read ", graph_.parameter_paths()[value], ", got ", reader,
           "; make that table replicated");
    }
  }

  void reduce_over_ranks(const Node& node) {
    const ValueId summed = node.operands.front();
    const ValueId sum =
        rewrite_.record(Reduce<Reducer::sum>(from_attribute<ReduceAxes>(node.attributes)), {summed}).front();
    const ReduceOverRanks op{communicator_.rank(), communicator_.size()};
    const ValueId counted = node.op == Reduce<Reducer::mean>::name ? summed : no_value;
    rewrite_.substitute(node.outputs.front(), rewrite_.record(op, {sum, counted}).front());
  }

  /// So that each rank drops what one process would drop of its rows.
  void key_dropout_by_row(const Node& node) {
    const ValueId x = node.operands.front();
    const ValueId first_row =
        rewrite_.record(RowsOfLowerRanks{communicator_.rank(), communicator_.size()}, {x}).front();
    rewrite_.substitute(node.outputs.front(),
                        rewrite_.record(from_attribute<DropoutOp>(node.attributes), {x, first_row}).front());
  }

  void share_loss() {
    std::vector<ValueId>& outputs = rewrite_.graph().outputs;
    const CommonLoss op{.is_common = !varies_[outputs.front()], .is_first_rank = communicator_.rank() == 0};
    outputs.front() = rewrite_.record(op, {outputs.front()}).front();
  }

  const Graph& graph_;
  const Communicator& communicator_;
  Rewrite<B> rewrite_;
  std::map<ValueId, ShardedWeight> sharded_;
  std::set<ValueId> read_by_loss_;
  std::vector<bool> varies_;  // Whether a value depends on this rank's own samples.
};

}  // namespace jagrec::detail
