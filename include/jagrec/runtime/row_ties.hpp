#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "jagrec/ops/any_lookup.hpp"
#include "jagrec/ops/input_rules.hpp"
#include "jagrec/ops/padding.hpp"
#include "jagrec/runtime/tiling.hpp"
#include "jagrec/runtime/users.hpp"

namespace jagrec::detail {

/// Finds the inputs that must have as many rows as the model has samples.
class RowTies {
 public:
  [[gnu::cold]] explicit RowTies(const Exported<Cpu>& model)
      : graph_(data_of(model.graph())),
        inputs_(input_ports(model.graph())),
        strict_(std::ssize(graph_.types)),
        loose_(strict_) {
    for (const Node& node : graph_.nodes) visit(node, ops_of(model.ops()).instantiate(node));
    std::map<std::string, ValueId> first_with_name;
    for (const SizeHint& hint : graph_.hints) {
      // A variable batch's samples are the columns of its inverse indices.
      const Index slot = inputs_.place_of_leaf[hint.input].second;
      if (hint.axis != (slot == JaggedSlot::inverse ? 1 : 0) || hint.size.name.empty()) continue;
      if (slot != JaggedSlot::offsets && (hint.scale != 1 || hint.offset != 0)) continue;
      join(input(hint.input), first_with_name.emplace(hint.size.name, input(hint.input)).first->second);
    }
  }

  /// The samples are the first keyed batch's, or without one the rows of the first tensor that may have any number.
  [[gnu::cold]] std::vector<RowTie> of_inputs() {
    std::vector<ValueId> rows(inputs_.ports.size(), no_value);
    ValueId samples = no_value;
    for (const bool is_keyed : {true, false}) {
      for (std::size_t i = 0; i < rows.size(); ++i) {
        const Port& port = inputs_.ports[i];
        const auto& leaves = inputs_.leaves[i].of_slot;
        // A batch that was traced with strides alone cannot say what is shared.
        const bool is_batch = port.kind == ValueKind::keyed_jagged_tensor && !port.keys.empty() &&
                              (leaves[JaggedSlot::strides] < 0 || leaves[JaggedSlot::inverse] >= 0);
        const bool is_rows = port.kind == ValueKind::tensor && port.sizes.rank() > 0 && !port.sizes[0].known();
        if (is_keyed ? !is_batch : !is_rows) continue;
        const Index slot = !is_keyed                          ? JaggedSlot::values
                           : leaves[JaggedSlot::inverse] >= 0 ? JaggedSlot::inverse
                                                              : JaggedSlot::offsets;
        rows[i] = input(leaves[slot]);
        if (samples == no_value) samples = rows[i];
      }
    }
    std::vector<RowTie> ties(rows.size(), RowTie::none);
    for (std::size_t i = 0; i < rows.size(); ++i) {
      if (rows[i] == no_value) continue;
      const bool is_batch = inputs_.ports[i].kind == ValueKind::keyed_jagged_tensor;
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

  /// What stands for the samples of the batch from `first` on. A variable batch's bags are not its samples.
  ValueId samples_of(const std::vector<ValueId>& slots, Index first = 0) const {
    const auto is_present = [&](Index slot) {
      return slots[first + slot] != no_value && graph_.types[slots[first + slot]].present();
    };
    if (!is_present(JaggedSlot::strides)) return slots[first + JaggedSlot::offsets];
    return slots[first + (is_present(JaggedSlot::inverse) ? JaggedSlot::inverse : JaggedSlot::strides)];
  }

  [[gnu::cold]] void visit(const Node& node, const AnyOp& op) {
    const PermuteKeys* const permutation =
        as<SelectKeysOp>(op) ? &as<SelectKeysOp>(op)->permutation() : as<PermuteKeys>(op);
    const auto is_fixed = [&](Index first) {
      return samples_of(node.operands, first) == node.operands[first + JaggedSlot::offsets];
    };
    if (const std::optional<LookupNode> lookup = as_lookup(node)) {
      const LookupPlan& plan = lookup->plan;
      for (Index i = 0; const LookupFeature& feature : plan.features()) {
        const ValueId output = node.outputs[plan.is_pooled() ? feature.output : std::ssize(plan.features()) + i++];
        const Index first = feature.input * JaggedSlot::count;
        if (plan.is_pooled() || is_fixed(first)) join(output, samples_of(node.operands, first));
        if (!plan.is_pooled()) offsets_of_one_key_.insert(output);
      }
    } else if ((permutation != nullptr && !permutation->adds_strides) || as<CrossFeaturesOp>(op)) {
      join(samples_of(node.outputs), samples_of(node.operands));
      if (permutation != nullptr && permutation->indices.size() == 1)
        offsets_of_one_key_.insert(node.outputs[JaggedSlot::offsets]);
    } else if (as<TruncateBagsOp>(op) || as<FilterIdsOp>(op)) {
      if (is_fixed(0)) join(node.outputs[JaggedSlot::offsets], node.operands[JaggedSlot::offsets]);
    } else if (as<LengthsToOffsets>(op)) {
      join(node.outputs[0], node.operands[0]);
      offsets_of_one_key_.insert(node.outputs[0]);
    } else if (as<PadBags>(op) || as<OffsetsToLengths>(op)) {
      const ValueId offsets = node.operands[as<PadBags>(op) != nullptr ? 1 : 0];
      if (offsets_of_one_key_.contains(offsets)) join(node.outputs[0], offsets);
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
  Ports inputs_;
  std::set<ValueId> offsets_of_one_key_;
  DisjointSets strict_;
  DisjointSets loose_;
};

}  // namespace jagrec::detail
