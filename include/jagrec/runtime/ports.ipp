#pragma once

#include <numeric>
#include <utility>

#include "jagrec/passes/input_needs.hpp"
#include "jagrec/runtime/ports.hpp"

namespace jagrec {

JAGREC_INLINE std::ostream& operator<<(std::ostream& out, const Port& port) {
  out << port.name << ": ";
  if (port.kind != ValueKind::tensor) out << (port.is_weighted ? "weighted " : "") << port.kind << " of ";
  out << port.dtype << port.sizes;
  if (!port.keys.empty()) out << " with keys " << port.keys;
  return out << (port.is_optional ? ", optional" : "");
}

namespace detail {

/// A jagged type's children are TorchRec's slots, of which the third, the lengths, is not among JaggedSlot's.
inline constexpr Index lengths_child = 2;

JAGREC_INLINE std::optional<ValueKind> port_kind(const pytree::Spec& spec) {
  if (spec.type == tensor_type) return ValueKind::tensor;
  const auto holds = [&](Index child) { return spec.children[child].type == tensor_type; };
  for (const pytree::Spec& child : spec.children) {
    if (child.type != tensor_type && child.type != none_type) return std::nullopt;
  }
  const Index count = std::ssize(spec.children);
  if (spec.type == "KeyedTensor" && count == 1 && holds(0)) return ValueKind::keyed_tensor;
  const bool is_keyed = spec.type == keyed_jagged_type && count == keyed_jagged_slot_names().size();
  if (!is_keyed && (spec.type != jagged_type || count != jagged_slot_names().size())) return std::nullopt;
  if (!holds(0) || holds(lengths_child) || !holds(lengths_child + 1)) return std::nullopt;
  return is_keyed ? ValueKind::keyed_jagged_tensor : ValueKind::jagged_tensor;
}

JAGREC_INLINE Index count_ports(const pytree::Spec& spec) {
  if (port_kind(spec)) return 1;
  Index count = 0;
  for (const pytree::Spec& child : spec.children) count += count_ports(child);
  return count;
}

class PortLister {
 public:
  /// `values` has the value of each of the spec's leaves.
  PortLister(const Graph& graph, const std::vector<ValueId>& values) : graph_(graph), values_(values) {}

  Ports list(const pytree::Spec& spec, std::string_view root) && {
    visit(spec, {.root = root});
    ports_.names = std::move(names_);
    return std::move(ports_);
  }

 private:
  void visit(const pytree::Spec& spec, const Path& path) {
    if (const std::optional<ValueKind> kind = port_kind(spec)) return add(spec, *kind, path);
    for (Index i = 0; i < std::ssize(spec.children); ++i) visit(spec.children[i], path.child(spec.names, i));
  }

  void add(const pytree::Spec& spec, ValueKind kind, const Path& path) {
    const ValueId values = values_[ports_.place_of_leaf.size()];
    Port& port = ports_.ports.emplace_back(
        Port{names_.emplace_back(path.str()), kind, graph_.types()[values].dtype, graph_.sizes(values)});
    PortLeaves& leaves = ports_.leaves.emplace_back();
    add_leaf(JaggedSlot::values);
    for (Index child = 1; kind != ValueKind::tensor && child < std::ssize(spec.children); ++child) {
      if (spec.children[child].type == tensor_type) add_leaf(child < lengths_child ? child : child - 1);
    }
    port.is_weighted = leaves.of_slot[JaggedSlot::weights] != PortLeaves::absent;
    if (kind == ValueKind::keyed_jagged_tensor) port.keys = spec.context.keys();
    if (kind != ValueKind::keyed_tensor) return;
    leaves.layout = from_attribute<ColumnLayout>(spec.context);
    port.keys = leaves.layout->keys();
    port.widths = leaves.layout->widths();
    port.key_dim = leaves.layout->key_dim();
  }

  void add_leaf(Index slot) {
    ports_.leaves.back().of_slot[slot] = std::ssize(ports_.place_of_leaf);
    ports_.place_of_leaf.emplace_back(std::ssize(ports_.ports) - 1, slot);
  }

  const Graph& graph_;
  const std::vector<ValueId>& values_;
  std::vector<std::string> names_;
  Ports ports_;
};

[[gnu::cold]] JAGREC_INLINE Ports input_ports(const Graph& graph) {
  std::vector<ValueId> values(graph.input_spec().leaf_count());
  std::iota(values.begin(), values.end(), std::ssize(graph.parameter_paths()));
  Ports inputs = PortLister(graph, values).list(graph.input_spec(), input_root);
  const std::vector<InputNeed> needs = input_needs(graph);
  for (std::size_t i = 0; i < inputs.ports.size(); ++i) {
    const InputNeed& need = needs[inputs.leaves[i].of_slot[JaggedSlot::values]];
    inputs.ports[i].required_keys = need.keys;
    inputs.ports[i].is_optional = need.is_optional;
  }
  return inputs;
}

JAGREC_INLINE Ports output_ports(const Graph& graph) {
  return PortLister(graph, graph.outputs()).list(graph.output_spec(), output_root);
}

}  // namespace detail
}  // namespace jagrec
