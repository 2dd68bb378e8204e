#pragma once

#include <map>
#include <set>
#include <string>
#include <utility>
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
    for (std::size_t port = 0; port < inputs_.ports.size(); ++port) {
      const bool is_keyed = inputs_.ports[port].kind == ValueKind::keyed_jagged_tensor;
      const auto& leaves = inputs_.leaves[port].of_slot;
      if (is_keyed) first_key_entry_.emplace(input(leaves[JaggedSlot::offsets]), ties_.first_entry.back() + 1);
      if (inputs_.ports[port].kind == ValueKind::tensor) join_by_size(input(leaves[JaggedSlot::values]));
      ties_.first_entry.push_back(ties_.first_entry.back() + 1 + (is_keyed ? inputs_.ports[port].keys.size() : 0));
    }
    ties_.is_read_as_rows.resize(ties_.first_entry.back());
    for (const Node& node : graph_.nodes) {
      visit(node, ops_of(model.ops()).instantiate(node));
      for (const ValueId output : node.outputs) {
        if (graph_.types[output].dtype == DType::float32) join_by_size(output);
      }
    }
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
  [[gnu::cold]] InputTies of_inputs() && {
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
    std::vector<RowTie>& ties = ties_.of_port;
    ties.assign(rows.size(), RowTie::none);
    ties_.values_entry.assign(rows.size(), InputTies::no_entry);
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
      for (const auto& [values, entry] : entry_of_values_) {
        if (is_batch || strict_.find(values) != strict_.find(rows[i])) continue;
        ties_.values_entry[i] = entry;
        ties_.is_read_as_rows[entry] = ties_.is_any_read_as_rows = true;
      }
    }
    return std::move(ties_);
  }

 private:
  ValueId input(Index leaf) const { return std::ssize(graph_.parameter_paths) + leaf; }

  void join(ValueId a, ValueId b) {
    strict_.join(a, b);
    loose_.join(a, b);
  }

  /// With the first value whose rows are the same symbol, whatever ops lie between them.
  void join_by_size(ValueId value) {
    constexpr std::size_t most_sizes = 64;
    const Dims sizes = graph_.sizes_of(value);
    if (sizes.rank() == 0 || sizes[0].known()) return;
    for (const auto& [size, first] : sizes_) {
      if (is_same_size(size, sizes[0])) return join(value, first);
    }
    if (sizes_.size() < most_sizes) sizes_.emplace_back(sizes[0], value);
  }

  /// Says that `values` are those of a key, if the fixed batch with these offsets is an input.
  void note_values(ValueId values, ValueId offsets, Index key) {
    if (!first_key_entry_.contains(offsets)) return;
    entry_of_values_.emplace(values, first_key_entry_.at(offsets) + key);
    join_by_size(values);
  }

  void note_read_as_rows(ValueId value) {
    if (entry_of_values_.contains(value))
      ties_.is_read_as_rows[entry_of_values_.at(value)] = ties_.is_any_read_as_rows = true;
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
        if (!plan.is_pooled() && is_fixed(first)) {
          note_values(node.outputs[feature.output], node.operands[first + JaggedSlot::offsets], feature.key);
        }
      }
      note_read_as_rows(node.operands[JaggedSlot::values]);
    } else if ((permutation != nullptr && !permutation->adds_strides) || as<CrossFeaturesOp>(op)) {
      join(samples_of(node.outputs), samples_of(node.operands));
      if (permutation != nullptr && permutation->indices.size() == 1) {
        offsets_of_one_key_.insert(node.outputs[JaggedSlot::offsets]);
        if (is_fixed(0) && permutation->key_counts.size() == 1) {
          note_values(node.outputs[JaggedSlot::values], node.operands[JaggedSlot::offsets], permutation->indices[0]);
        }
      }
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
        if ((*uses)[i] != RowUse::other_sizes) note_read_as_rows(node.operands[i]);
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
  InputTies ties_{.first_entry = {0}};
  std::map<ValueId, Index> first_key_entry_;  // Under an input's offsets.
  std::map<ValueId, Index> entry_of_values_;
  std::vector<std::pair<Dim, ValueId>> sizes_;
  DisjointSets strict_;
  DisjointSets loose_;
};

}  // namespace jagrec::detail
