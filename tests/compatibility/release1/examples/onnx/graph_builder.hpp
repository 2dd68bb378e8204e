#pragma once

#include <onnx/onnx_pb.h>

#include <cstddef>
#include <cstdint>
#include <jagrec/core/shape.hpp>
#include <string>
#include <variant>
#include <vector>

#include "examples/onnx/element_types.hpp"

namespace examples {

/// The name of a tensor in an ONNX graph. An empty one stands for an optional input that is left out.
using Name = std::string;

struct NodeAttribute {
  std::string name;
  std::variant<std::int64_t, float, std::vector<std::int64_t>, std::string> value;
};

/// Appends nodes to an ONNX graph, and names them and their outputs: node `Relu_7` gives `Relu_7:0`.
class GraphBuilder {
 public:
  explicit GraphBuilder(onnx::GraphProto& graph) : graph_(graph) {}

  onnx::NodeProto& add_node(const std::string& op_type, const std::vector<Name>& inputs,
                            const std::vector<NodeAttribute>& attributes, std::size_t output_count) {
    onnx::NodeProto& node = *graph_.add_node();
    node.set_op_type(op_type);
    node.set_name(op_type + '_' + std::to_string(graph_.node_size()));
    for (const Name& input : inputs) node.add_input(input);
    for (const NodeAttribute& attribute : attributes) store(attribute, *node.add_attribute());
    for (std::size_t i = 0; i < output_count; ++i) node.add_output(node.name() + ':' + std::to_string(i));
    return node;
  }

  /// Adds a standard op, and returns its one output.
  Name op(const std::string& op_type, const std::vector<Name>& inputs,
          const std::vector<NodeAttribute>& attributes = {}) {
    return add_node(op_type, inputs, attributes, 1).output(0);
  }

  Name scalar(float value) { return op("Constant", {}, {{"value_float", value}}); }
  Name integers(const std::vector<std::int64_t>& values) { return op("Constant", {}, {{"value_ints", values}}); }

 private:
  static void store(const NodeAttribute& attribute, onnx::AttributeProto& stored) {
    stored.set_name(attribute.name);
    if (const auto* integer = std::get_if<std::int64_t>(&attribute.value)) {
      stored.set_type(onnx::AttributeProto::INT);
      stored.set_i(*integer);
    } else if (const auto* number = std::get_if<float>(&attribute.value)) {
      stored.set_type(onnx::AttributeProto::FLOAT);
      stored.set_f(*number);
    } else if (const auto* list = std::get_if<std::vector<std::int64_t>>(&attribute.value)) {
      stored.set_type(onnx::AttributeProto::INTS);
      for (const std::int64_t item : *list) stored.add_ints(item);
    } else {
      stored.set_type(onnx::AttributeProto::STRING);
      stored.set_s(std::get<std::string>(attribute.value));
    }
  }

  onnx::GraphProto& graph_;
};

/// Fills in a tensor's name and type. A dynamic size is left unknown.
inline void declare(onnx::ValueInfoProto& value, const Name& name, const jagrec::TensorType& type) {
  value.set_name(name);
  onnx::TypeProto::Tensor& tensor = *value.mutable_type()->mutable_tensor_type();
  tensor.set_elem_type(element_type(type.dtype).onnx);
  onnx::TensorShapeProto& shape = *tensor.mutable_shape();
  for (const jagrec::Index size : type.shape) {
    onnx::TensorShapeProto::Dimension& dimension = *shape.add_dim();
    if (size != jagrec::dynamic) dimension.set_dim_value(size);
  }
}

}  // namespace examples
