#pragma once

#include <map>
#include <string>
#include <vector>

#include "jagrec/ops/any_lookup.hpp"
#include "jagrec/ops/input_rules.hpp"
#include "jagrec/ops/padding.hpp"
#include "jagrec/runtime/tiling.hpp"
#include "jagrec/runtime/users.hpp"

namespace jagrec::detail {

/// Finds the inputs that must have as many rows as the model has samples. The offsets of a batch stand for its samples.
class RowTies {
 public:
  [[gnu::cold]] explicit RowTies(const Exported<Cpu>& model)
      : graph_(data_of(model.graph())), strict_(std::ssize(graph_.types)), loose_(strict_) {
    for (const Node& node : graph_.nodes) visit(node, ops_of(model.ops()).instantiate(node));
    std::map<std::string, ValueId> first_with_name;
    for (const SizeHint& hint : graph_.hints) {
      if (hint.axis != 0 || hint.size.name.empty()) continue;
      join(input(hint.input), first_with_name.emplace(hint.size.name, input(hint.input)).first->second);
    }
  }

  /// The samples are the first keyed batch's, or without one the rows of the first tensor that may have any number.
  [[gnu::cold]] std::vector<RowTie> of(const Ports& inputs) {
    std::vector<ValueId> rows(inputs.ports.size(), no_value);
    ValueId samples = no_value;
    for (const bool is_keyed : {true, false}) {
      for (std::size_t i = 0; i < rows.size(); ++i) {
        const Port& port = inputs.ports[i];
        const auto& leaves = inputs.leaves[i].of_slot;
        // A batch that was traced with strides alone cannot say what is shared.
        const bool is_batch = port.kind == ValueKind::keyed_jagged_tensor && !port.keys.empty() &&
                              (leaves[JaggedSlot::strides] < 0 || leaves[JaggedSlot::inverse] >= 0);
        const bool is_rows = port.kind == ValueKind::tensor && port.sizes.rank() > 0 && !port.sizes[0].known();
        if (is_keyed ? !is_batch : !is_rows) continue;
        rows[i] = input(leaves[is_keyed ? JaggedSlot::offsets : JaggedSlot::values]);
        if (samples == no_value) samples = rows[i];
      }
    }
    std::vector<RowTie> ties(rows.size(), RowTie::none);
    for (std::size_t i = 0; i < rows.size(); ++i) {
      if (rows[i] == no_value) continue;
      const bool is_batch = inputs.ports[i].kind == ValueKind::keyed_jagged_tensor;
      if (is_batch || loose_.find(rows[i]) == loose_.find(samples)) ties[i] = RowTie::broadcast;
      // One that is tied to no other input is free to have one row.
      const auto is_tied_to_it = [&](ValueId other) {
        return other != no_value && other != rows[i] && strict_.find(other) == strict_.find(rows[i]);
      };
      if (strict_.find(rows[i]) == strict_.find(samples) && std::ranges::any_of(rows, is_tied_to_it)) {
        ties[i] = RowTie::strict;
      }
    }
    return ties;
  }

 private:
  ValueId input(Index leaf) const { return std::ssize(graph_.parameter_paths) + leaf; }

  void join(ValueId a, ValueId b) {
    strict_.join(a, b);
    loose_.join(a, b);
  }

  [[gnu::cold]] void visit(const Node& node, const AnyOp& op) {
    if (const std::optional<LookupNode> lookup = as_lookup(node)) {
      const LookupPlan& plan = lookup->plan;
      for (Index i = 0; const LookupFeature& feature : plan.features()) {
        const Index output = plan.is_pooled() ? feature.output : std::ssize(plan.features()) + i++;
        join(node.outputs[output], node.operands[feature.input * JaggedSlot::count + JaggedSlot::offsets]);
      }
    } else if ((as<PermuteKeys>(op) && !as<PermuteKeys>(op)->adds_strides) || as<SelectKeysOp>(op) ||
               as<TruncateBagsOp>(op) || as<FilterIdsOp>(op) || as<CrossFeaturesOp>(op)) {
      join(node.outputs[JaggedSlot::offsets], node.operands[JaggedSlot::offsets]);
    } else if (as<PadBags>(op) || as<OffsetsToLengths>(op) || as<LengthsToOffsets>(op)) {
      join(node.outputs[0], node.operands[as<PadBags>(op) != nullptr ? 1 : 0]);
    } else if (const auto uses = row_uses(graph_, op, node.operands, node.outputs)) {
      for (std::size_t i = 0; i < uses->size(); ++i) {
        for (const ValueId output : node.outputs) {
          if ((*uses)[i] == RowUse::same_rows) join(output, node.operands[i]);
          if ((*uses)[i] == RowUse::may_repeat) loose_.join(output, node.operands[i]);
          // Sizes that are known to be equal.
          if ((*uses)[i] == RowUse::may_repeat &&
              is_same_size(graph_.sizes_of(output)[0], graph_.sizes_of(node.operands[i])[0])) {
            join(output, node.operands[i]);
          }
        }
      }
    }
  }

  const GraphData& graph_;
  DisjointSets strict_;
  DisjointSets loose_;
};

}  // namespace jagrec::detail
