#pragma once

#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "jagrec/core/any_tensor.hpp"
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

namespace detail {

/// Values are numbered in the order they are made: parameters, then inputs, then each node's outputs.
struct GraphData {
  std::vector<std::string> parameter_paths{};
  pytree::Spec input_spec{};
  std::vector<TensorType> types{};
  std::vector<Node> nodes{};
  pytree::Spec output_spec{};
  std::vector<ValueId> outputs{};

  bool operator==(const GraphData&) const = default;
};

/// What the paths of a graph's inputs and outputs begin with.
inline constexpr std::string_view input_root = "args";
inline constexpr std::string_view output_root = "result";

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

  /// The type of each value.
  const std::vector<TensorType>& types() const { return data_.types; }

  /// Where each parameter sits in the model. A shared one has the first of its paths.
  const std::vector<std::string>& parameter_paths() const { return data_.parameter_paths; }

  /// The structure of the arguments, as a tuple. Its leaves are the inputs.
  const pytree::Spec& input_spec() const { return data_.input_spec; }

  /// The structure of the result, and the value of each of its leaves.
  const pytree::Spec& output_spec() const { return data_.output_spec; }
  const std::vector<ValueId>& outputs() const { return data_.outputs; }

  bool operator==(const Graph&) const = default;

 private:
  detail::GraphData data_;
};

}  // namespace jagrec
