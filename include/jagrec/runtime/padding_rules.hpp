#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <set>
#include <span>
#include <string_view>
#include <vector>

#include "jagrec/ops/any_lookup.hpp"
#include "jagrec/ops/input_rules.hpp"
#include "jagrec/ops/map_ids.hpp"
#include "jagrec/passes/serving/row_uses.hpp"
#include "jagrec/runtime/ports.hpp"

// A captured graph has fixed sizes. So a request gets more samples, which are dropped from its results, and room for
// more ids, which kernels do not read.
namespace jagrec::detail {

inline bool is_jagged(const Port& port) {
  return port.kind == ValueKind::jagged_tensor || port.kind == ValueKind::keyed_jagged_tensor;
}

/// Finds whether either would change what a model gives.
class PaddingRules {
 public:
  /// Throws if an op that is not known to leave spare ids alone reads them, or a result is jagged. `ops` are the Cpu's.
  [[gnu::cold]] PaddingRules(std::string_view operation, const Graph& graph, const OpSet& ops)
      : operation_(operation), graph_(data_of(graph)), ops_(ops), roles_(graph_.types.size(), Role::unpadded) {
    for (const OpSchema& schema : ops.schemas()) known_ops_.insert(schema.name);
    const Ports inputs = input_ports(graph);
    for (Index leaf = 0; const auto& [port, slot] : inputs.place_of_leaf) {
      const ValueId value = std::ssize(graph_.parameter_paths) + leaf++;
      if (is_jagged(inputs.ports[port])) {
        roles_[value] = slot < JaggedSlot::offsets ? Role::values : Role::bags;
        if (slot == JaggedSlot::offsets && !has_rows(value)) may_add_samples_ = false;
      } else if (has_rows(value)) {
        roles_[value] = Role::rows;
      }
    }
    for (const Node& node : graph_.nodes) visit(node);
    const Ports outputs = output_ports(graph);
    for (Index leaf = 0; const auto& [port, slot] : outputs.place_of_leaf) {
      const Role role = roles_[graph_.outputs[leaf++]];
      if (is_jagged(outputs.ports[port]) || role == Role::values)
        fail(operation, "expected dense results, got a jagged one at ", outputs.ports[port].name);
      if (role == Role::bags) may_add_samples_ = false;
      result_has_rows_.push_back(role == Role::rows);
    }
  }

  /// Whether the model treats each sample by itself, along the first axis of every tensor.
  bool may_add_samples() const { return may_add_samples_; }

  /// For each result, whether it then has a row for each sample, unless it has one for all.
  const std::vector<bool>& result_has_rows() const { return result_has_rows_; }

 private:
  enum class Role : std::uint8_t { unpadded, rows, values, bags };

  bool has_rows(ValueId value) const {
    const Shape& shape = graph_.types[value].shape;
    return shape.rank() > 0 && shape[0] == dynamic;
  }

  Role role_of(ValueId value) const { return value == no_value ? Role::unpadded : roles_[value]; }

  void visit(const Node& node) {
    const auto reads = [&](Role role) {
      return std::ranges::any_of(node.operands, [&](ValueId operand) { return role_of(operand) == role; });
    };
    const std::optional<LookupNode> lookup = as_lookup(node);
    Role role = Role::rows;
    if (lookup && lookup->plan.is_pooled()) {
      for (Index first = 0; first < lookup->plan.table_operand(0); first += JaggedSlot::count) {
        const bool is_input = role_of(node.operands[first + JaggedSlot::offsets]) == Role::bags;
        if (!is_input) may_add_samples_ = false;
        for (const ValueId operand : std::span(node.operands).subspan(first, JaggedSlot::offsets)) {
          if (operand == no_value || is_input == (role_of(operand) == Role::values)) continue;
          fail(operation_,
               "expected a lookup's ids, weights and offsets all to follow from a jagged input, or none; run this "
               "model as a Program");
        }
      }
    } else if (reads(Role::values)) {
      if (!passes_on_values(node)) {
        fail(operation_,
             "expected only pooled lookups, HashIds, MapIds and position weights to read a jagged input, got ", node.op,
             "; run this model as a Program");
      }
      role = Role::values;
    } else if (!reads(Role::rows) && !reads(Role::bags)) {
      role = Role::unpadded;
    } else if (reads(Role::bags) || !keeps_rows_apart(node)) {
      may_add_samples_ = false;
    }
    const bool follows_bags =
        lookup || std::ranges::any_of(node.operands, [&](ValueId operand) { return from_bags_.contains(operand); });
    for (const ValueId output : node.outputs) {
      roles_[output] = role;
      if (!follows_bags) continue;
      from_bags_.insert(output);
      // An added sample's empty bags could give what overflows another type, or is no index.
      const DType dtype = graph_.types[output].dtype;
      if (dtype != DType::float32 && dtype != DType::boolean) may_add_samples_ = false;
    }
  }

  /// Whether its output has one number for each value, and no error or count follows from a spare one.
  bool passes_on_values(const Node& node) const {
    if (node.op == ModuloIdsOp::name || node.op == MapIdsOp::name || node.op == PositionWeights::name) return true;
    const auto is_weights_or_scalar = [&](ValueId operand) {
      const TensorType& type = graph_.types[operand];
      return type.dtype == DType::float32 && (role_of(operand) == Role::values || type.shape.rank() == 0);
    };
    return known_ops_.contains(node.op) && as_elementwise(ops_.instantiate(node)) != nullptr &&
           std::ranges::all_of(node.operands, is_weights_or_scalar);
  }

  bool keeps_rows_apart(const Node& node) const {
    if (!known_ops_.contains(node.op)) return false;
    const auto uses = row_uses(graph_, ops_.instantiate(node), node.operands, node.outputs);
    for (std::size_t i = 0; uses && i < uses->size(); ++i) {
      const bool takes_rows = (*uses)[i] == RowUse::same_rows || (*uses)[i] == RowUse::may_repeat;
      if ((*uses)[i] != RowUse::other_sizes && takes_rows != (role_of(node.operands[i]) == Role::rows)) return false;
    }
    return uses.has_value();
  }

  std::string_view operation_;
  const GraphData& graph_;
  const OpSet& ops_;
  std::set<std::string_view> known_ops_;
  std::vector<Role> roles_;  // For each value.
  std::set<ValueId> from_bags_;
  bool may_add_samples_ = true;
  std::vector<bool> result_has_rows_;
};

}  // namespace jagrec::detail
