#pragma once

#include <string>
#include <utility>
#include <vector>

#include "jagrec/core/any_tensor.hpp"
#include "jagrec/graph/size_hint.hpp"
#include "jagrec/pytree/attribute.hpp"
#include "jagrec/pytree/fields.hpp"
#include "jagrec/pytree/spec.hpp"

namespace jagrec {

/// One call of an op.
struct Node {
  std::string op{};
  Attribute attributes{};
  /// `no_value` where an optional operand was left out.
  std::vector<ValueId> operands{};
  std::vector<ValueId> outputs{};
  JAGREC_FIELDS(op, attributes, operands, outputs)

  bool operator==(const Node&) const = default;
};

/// One call of a leaf module: a run of nodes, and for the library's modules just one, that a tracer may take as a
/// single opaque op. Its operands and outputs are those of the LeafOp that its metadata and input spec make.
struct LeafCall {
  /// Where the module sits in the model. A module that is called twice has two calls with one path.
  std::string path{};
  /// All that it takes to rebuild the module, but its weights. `serialize(leaf)` gives it as JSON.
  Attribute metadata{};
  /// The structure of the arguments, as a tuple, and of the result.
  pytree::Spec input_spec{};
  pytree::Spec output_spec{};
  /// The paths of the module's tensors within it.
  Keys parameter_names{};
  /// Each slot of the arguments, with `no_value` for an empty one, and then the module's tensors.
  std::vector<ValueId> operands{};
  /// The leaves of the result. One that the module passes on unchanged is also an operand.
  std::vector<ValueId> outputs{};
  Index first_node = 0;
  Index node_count = 0;

  /// The stable name of the module's type.
  const std::string& name() const { return metadata["typename"].string(); }

  bool operator==(const LeafCall&) const = default;
};

namespace detail {

/// What a graph needs of one leaf of its arguments.
struct InputNeed {
  /// At the first leaf of a keyed batch or a KeyedTensor, the keys that it must have.
  Keys keys{};
  /// Whether it is in an entry of a Dict that nothing reads.
  bool is_optional = false;

  bool operator==(const InputNeed&) const = default;
};

/// What the graph knows of the sizes that its types call dynamic.
struct GraphSizes {
  std::vector<std::vector<Dim>> of_value{};  // Empty for a value whose sizes are all known.
  Index symbol_count = 0;

  /// They follow from the rest of a graph, but for the numbers of their symbols.
  bool operator==(const GraphSizes& /*other*/) const { return true; }
};

/// Values are numbered in the order they are made: parameters, then inputs, then each node's outputs.
struct GraphData {
  std::vector<std::string> parameter_paths{};
  pytree::Spec input_spec{};
  std::vector<TensorType> types{};
  std::vector<Node> nodes{};
  pytree::Spec output_spec{};
  std::vector<ValueId> outputs{};
  std::vector<LeafCall> leaves{};  // In the order of their nodes.
  std::vector<SizeHint> hints{};
  /// Empty, unless a pass has added nodes that hide them, as sharding and gradients do. They are not stored.
  std::vector<InputNeed> input_needs{};
  GraphSizes sizes{};

  bool operator==(const GraphData&) const = default;

  Dims sizes_of(ValueId value) const {
    Dims all = types.at(value).shape;
    for (int axis = 0; const Dim& size : sizes.of_value[value]) all[axis++] = size;
    return all;
  }
};

struct GraphAccess;

}  // namespace detail

/// What a model computes, as plain data: no weights, no kernels and no backend. `trace` and `load` make graphs.
///
/// Values are numbered: first the parameters, then the inputs, then each node's outputs.
class Graph {
 public:
  explicit Graph(detail::GraphData&& data) : data_(std::move(data)) {}

  /// The ops, each after those it depends on. Parameters and inputs are not nodes.
  const std::vector<Node>& nodes() const& { return data_.nodes; }
  std::vector<Node> nodes() const&& { return data_.nodes; }

  /// The calls of leaf modules, in the order of their nodes. A compiled graph has none, since it fuses across them.
  const std::vector<LeafCall>& leaves() const& { return data_.leaves; }
  std::vector<LeafCall> leaves() const&& { return data_.leaves; }

  /// What the example's tensors were marked with.
  const std::vector<SizeHint>& hints() const { return data_.hints; }

  /// The type of each value.
  const std::vector<TensorType>& types() const { return data_.types; }

  /// A value's sizes, with a symbolic one for each that its type calls dynamic. Hints give the symbols their names.
  Dims sizes(ValueId value) const { return data_.sizes_of(value); }

  /// Where each parameter sits in the model. A shared one has the first of its paths.
  const std::vector<std::string>& parameter_paths() const { return data_.parameter_paths; }

  /// The structure of the arguments, as a tuple. Its leaves are the inputs.
  const pytree::Spec& input_spec() const { return data_.input_spec; }

  /// The structure of the result, and the value of each of its leaves.
  const pytree::Spec& output_spec() const { return data_.output_spec; }
  const std::vector<ValueId>& outputs() const { return data_.outputs; }

  bool operator==(const Graph&) const = default;

 private:
  friend detail::GraphAccess;

  detail::GraphData data_;
};

namespace detail {

struct GraphAccess {
  static const GraphData& data(const Graph& graph) { return graph.data_; }
};

inline const GraphData& data_of(const Graph& graph) { return GraphAccess::data(graph); }

}  // namespace detail
}  // namespace jagrec
