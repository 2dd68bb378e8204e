#pragma once

#include <cstddef>
#include <set>
#include <string>
#include <vector>

#include "jagrec/graph/exported.hpp"
#include "jagrec/graph/leaf_traits.hpp"
#include "jagrec/graph/traced.hpp"
#include "jagrec/io/treespec.hpp"

namespace jagrec::detail {

struct StoredSpec {
  pytree::Spec spec{};
};

template <>
struct Codec<StoredSpec> {
  static Attribute encode(const StoredSpec& stored) { return encode_spec(stored.spec); }
  static StoredSpec decode(const Attribute& attribute) { return {decode_spec(attribute)}; }
};

struct StoredParameter {
  std::string path{};
  bool frozen = false;
  JAGREC_FIELDS(path, frozen)
};

/// A file has a leaf call's specs in torch's format.
template <>
struct Codec<LeafCall> {
  static Attribute encode(const LeafCall& leaf) {
    return make_record(field_names(),
                       {Attribute(leaf.path), leaf.metadata, encode_spec(leaf.input_spec),
                        encode_spec(leaf.output_spec), Attribute(leaf.parameter_names), to_attribute(leaf.operands),
                        to_attribute(leaf.outputs), Attribute(leaf.first_node), Attribute(leaf.node_count)});
  }

  static LeafCall decode(const Attribute& attribute) {
    FieldReader fields(attribute, field_names());
    return {fields.next<std::string>(),          fields.next<Attribute>(), fields.next<StoredSpec>().spec,
            fields.next<StoredSpec>().spec,      fields.next<Keys>(),      fields.next<std::vector<ValueId>>(),
            fields.next<std::vector<ValueId>>(), fields.next<Index>(),     fields.next<Index>()};
  }

  static const Keys& field_names() {
    static const Keys names{"path",     "metadata", "input_spec", "output_spec", "parameter_names",
                            "operands", "outputs",  "first_node", "node_count"};
    return names;
  }
};

/// A graph as a file holds it. The types of the other values follow from those of the parameters and inputs.
struct StoredGraph {
  std::vector<StoredParameter> parameters{};
  StoredSpec input_spec{};
  std::vector<StoredType> inputs{};
  std::vector<SizeHint> hints{};
  std::vector<Node> nodes{};
  std::vector<LeafCall> leaves{};
  StoredSpec output_spec{};
  std::vector<ValueId> outputs{};
  JAGREC_FIELDS(parameters, input_spec, inputs, hints, nodes, leaves, output_spec, outputs)
};

template <Eager B>
StoredGraph store_graph(const Exported<B>& model) {
  const Graph& graph = model.graph();
  expect_at_most("graph", max_graph_nodes, "nodes", std::ssize(graph.nodes()));
  StoredGraph stored{.input_spec{graph.input_spec()},
                     .hints = graph.hints(),
                     .nodes = graph.nodes(),
                     .leaves = graph.leaves(),
                     .output_spec{graph.output_spec()},
                     .outputs = graph.outputs()};
  for (const auto& [path, tensor] : model.parameters()) stored.parameters.push_back({path, tensor.is_frozen()});
  for (Index i = 0, inputs = graph.input_spec().leaf_count(); i < inputs; ++i) {
    const TensorType& type = graph.types()[model.parameters().size() + i];
    stored.inputs.push_back({type.dtype, type.shape});
  }
  return stored;
}

inline StoredGraph decode_graph(const Attribute& fields) {
  expect_at_most("graph", max_graph_nodes, "nodes", std::ssize(fields["nodes"].list()));
  auto stored = from_attribute<StoredGraph>(fields);
  std::vector<std::string> paths;
  paths.reserve(stored.parameters.size());
  for (const StoredParameter& parameter : stored.parameters) paths.push_back(parameter.path);
  Keys(std::move(paths)).expect_unique("graph", "parameters");  // Before a tensor is copied once for each.
  return stored;
}

/// Checks that a graph's leaves are as a trace makes them: runs of nodes, in order, that the rest of the graph meets
/// only at their operands and outputs.
class LeafChecker {
 public:
  explicit LeafChecker(const GraphData& graph)
      : graph_(graph), is_visible_(graph.parameter_paths.size() + graph.input_spec.leaf_count(), true) {}

  void check() {
    for (const LeafCall& leaf : graph_.leaves) {
      const std::string place = text("leaf \"", leaf.path, '"');
      if (leaf.name().empty()) fail(place, "expected a typename, got none");
      if (leaf.first_node < next_node_ || leaf.node_count < 1 ||
          leaf.node_count > std::ssize(graph_.nodes) - leaf.first_node) {
        fail(place, "expected nodes of its own, got ", leaf.node_count, " from node ", leaf.first_node);
      }
      pass_nodes_before(leaf.first_node);
      check_operands(place, leaf);
      pass_leaf(place, leaf);
    }
    pass_nodes_before(std::ssize(graph_.nodes));
    for (const ValueId output : graph_.outputs) expect_visible("graph", output);
  }

 private:
  void expect_visible(const std::string& place, ValueId value) const {
    if (value >= 0 && value < std::ssize(is_visible_) && is_visible_[value]) return;
    fail(place, "expected an earlier value that is not inside a leaf, got %", value);
  }

  void pass_nodes_before(Index end) {
    for (; next_node_ < end; ++next_node_) {
      const Node& node = graph_.nodes[next_node_];
      for (const ValueId operand : node.operands) {
        if (operand != no_value) expect_visible(node.op, operand);
      }
      is_visible_.resize(is_visible_.size() + node.outputs.size(), true);
    }
  }

  void check_operands(const std::string& place, const LeafCall& leaf) const {
    const std::vector<bool> slots = slots_of(leaf.input_spec);
    if (leaf.operands.size() != slots.size() + leaf.parameter_names.size() ||
        std::ssize(leaf.outputs) != leaf.output_spec.leaf_count()) {
      fail(place, "expected the operands and outputs that its specs say, got ", leaf.operands.size(), " and ",
           leaf.outputs.size());
    }
    for (std::size_t i = 0; i < leaf.operands.size(); ++i) {
      const ValueId value = leaf.operands[i];
      if (i < slots.size() && !slots[i]) {
        if (value != no_value) fail(place, "expected no value for the empty slot ", i, ", got %", value);
        continue;
      }
      expect_visible(place, value);
      if (!graph_.types[value].present() || (i >= slots.size() && value >= std::ssize(graph_.parameter_paths))) {
        fail(place, "expected ", i < slots.size() ? "a tensor" : "a parameter", " as operand ", i, ", got %", value);
      }
    }
  }

  void pass_leaf(const std::string& place, const LeafCall& leaf) {
    std::set<ValueId> own(leaf.operands.begin(), leaf.operands.end());
    for (; next_node_ < leaf.first_node + leaf.node_count; ++next_node_) {
      const Node& node = graph_.nodes[next_node_];
      for (const ValueId operand : node.operands) {
        if (operand != no_value && !own.contains(operand)) fail(place, "expected its own values, got %", operand);
      }
      own.insert(node.outputs.begin(), node.outputs.end());
      is_visible_.resize(is_visible_.size() + node.outputs.size(), false);
    }
    for (const ValueId output : leaf.outputs) {
      if (output == no_value || !own.contains(output)) fail(place, "expected its own values, got %", output);
      is_visible_[output] = true;
    }
  }

  const GraphData& graph_;
  std::vector<bool> is_visible_;
  Index next_node_ = 0;
};

/// What a stored graph says beside its nodes, which have been recorded.
inline void restore_annotations(const StoredGraph& stored, GraphData& graph) {
  for (const ValueId output : stored.outputs) {
    if (output < 0 || output >= std::ssize(graph.types) || !graph.types[output].present()) {
      fail("graph", "expected outputs among its ", graph.types.size(), " values, got %", output);
    }
  }
  graph.outputs = stored.outputs;
  graph.leaves = stored.leaves;
  LeafChecker(graph).check();
}

/// Records the stored nodes again, so that a loaded graph has passed every check that a traced one has.
template <Eager B>
[[gnu::cold]] Recording record_again(const StoredGraph& stored, const std::vector<AnyTensor<B>>& parameters,
                                     const OpSet& ops) {
  Recording recording{{.input_spec = stored.input_spec.spec, .output_spec = stored.output_spec.spec}, ops};
  GraphData& graph = recording.graph;
  if (graph.input_spec.leaf_count() != std::ssize(stored.inputs) ||
      graph.output_spec.leaf_count() != std::ssize(stored.outputs)) {
    fail("graph", "expected ", graph.input_spec.leaf_count(), " inputs and ", graph.output_spec.leaf_count(),
         " outputs, as its specs say, got ", stored.inputs.size(), " and ", stored.outputs.size());
  }
  for (const StoredParameter& parameter : stored.parameters) graph.parameter_paths.push_back(parameter.path);
  for (const AnyTensor<B>& parameter : parameters) recording.add_value(parameter.type());
  for (const StoredType& input : stored.inputs) recording.add_value({input.dtype, input.shape});
  for (const SizeHint& hint : stored.hints) {
    if (hint.input < 0 || hint.input >= std::ssize(stored.inputs)) {
      fail("hints", "expected one of the ", stored.inputs.size(), " inputs, got ", hint.input);
    }
    const ValueId input = std::ssize(stored.parameters) + hint.input;
    check_hint("hints", hint, graph.types[input]);
    recording.add_hint(input, hint);
  }
  for (const Node& node : stored.nodes) {
    if (const Node& added = recording.add_node(node); added.outputs != node.outputs) {
      fail(node.op, "expected the outputs ", to_attribute(added.outputs), ", got ", to_attribute(node.outputs));
    }
  }
  restore_annotations(stored, graph);
  return recording;
}

}  // namespace jagrec::detail
