#pragma once

#include <cstddef>
#include <jagrec/graph/replay.hpp>
#include <jagrec/io/serialize.hpp>
#include <span>
#include <string>
#include <vector>

#include "examples/onnx/dense_ops.hpp"
#include "examples/onnx/graph_builder.hpp"
#include "examples/onnx/leaf_node.hpp"

namespace examples {

/// A jagrec::Tracer that appends each step of `source` to an ONNX graph.
class OnnxTracer {
 public:
  using Value = Name;

  OnnxTracer(const jagrec::Graph& source, onnx::GraphProto& target)
      : source_(source), target_(target), builder_(target) {}

  /// A dense op becomes standard ops.
  std::vector<Name> call(const jagrec::Node& node, std::span<const Name> operands) {
    return {add_dense_op(builder_, source_, node, {operands.begin(), operands.end()})};
  }

  /// A sparse module becomes one node, whatever it does inside.
  std::vector<Name> call(const jagrec::LeafCall& leaf, std::span<const Name> operands) {
    std::vector<Name> inputs(operands.begin(), operands.end());
    std::erase(inputs, Name());  // ONNX can leave out optional inputs, but not some of a variadic one.
    onnx::NodeProto& node = builder_.add_node(leaf_node::op_type, inputs,
                                              {{leaf_node::path, leaf.path},
                                               {leaf_node::metadata, jagrec::serialize(leaf)},
                                               {leaf_node::input_spec, jagrec::serialize(leaf.input_spec)}},
                                              leaf.outputs.size());
    node.set_domain(leaf_node::domain);

    // ONNX cannot infer the types that an op of another domain gives.
    std::vector<Name> outputs(node.output().begin(), node.output().end());
    for (std::size_t i = 0; i < outputs.size(); ++i) {
      declare(*target_.add_value_info(), outputs[i], source_.types()[leaf.outputs[i]]);
    }
    return outputs;
  }

 private:
  const jagrec::Graph& source_;
  onnx::GraphProto& target_;
  GraphBuilder builder_;
};

}  // namespace examples
