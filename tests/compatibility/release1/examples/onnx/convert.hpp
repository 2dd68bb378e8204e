#pragma once

#include <cstddef>
#include <set>
#include <stdexcept>
#include <string>
#include <vector>

#include "examples/onnx/tracer.hpp"

namespace examples {

/// `batch`, or `26*batch+1` for the offsets of 26 keys.
inline std::string dim_param(const jagrec::SizeHint& hint) {
  return (hint.scale == 1 ? "" : std::to_string(hint.scale) + '*') + hint.size.name +
         (hint.offset == 0 ? "" : '+' + std::to_string(hint.offset));
}

/// Declares the graph's inputs, with the names that hints give their sizes.
inline void add_inputs(onnx::GraphProto& target, const jagrec::Graph& source, const std::vector<Name>& names) {
  const std::size_t first = source.parameter_paths().size();
  for (std::size_t i = 0; i < names.size(); ++i) declare(*target.add_input(), names[i], source.types()[first + i]);
  for (const jagrec::SizeHint& hint : source.hints()) {
    if (hint.size.name.empty()) continue;
    onnx::TypeProto& type = *target.mutable_input(static_cast<int>(hint.input))->mutable_type();
    type.mutable_tensor_type()->mutable_shape()->mutable_dim(hint.axis)->set_dim_param(dim_param(hint));
  }
}

/// Each output gets its name from an Identity, since it may be an input, a weight or another output too.
inline void add_outputs(onnx::GraphProto& target, const jagrec::Graph& source, const std::vector<Name>& values) {
  const std::vector<Name> names = source.output_spec().leaf_paths("result");
  for (std::size_t i = 0; i < names.size(); ++i) {
    GraphBuilder(target).add_node("Identity", {values[i]}, {}, 0).add_output(names[i]);
    declare(*target.add_output(), names[i], source.types()[source.outputs()[i]]);
  }
}

/// ONNX has one namespace for weights, inputs and outputs, where a model with a field `result` could clash.
inline void expect_distinct_names(const jagrec::Graph& source) {
  std::set<Name> seen;
  for (const std::vector<Name>& names :
       {source.parameter_paths(), source.input_spec().leaf_paths("args"), source.output_spec().leaf_paths("result")}) {
    for (const Name& name : names) {
      if (!seen.insert(name).second) throw std::runtime_error("two tensors have the path \"" + name + '"');
    }
  }
}

/// `source` as an ONNX model that lacks only its weights, which it refers to by their paths. Inputs and outputs are
/// named by theirs, as in `args.1.offsets`. Throws if an op has no ONNX form.
inline onnx::ModelProto convert(const jagrec::Graph& source) {
  expect_distinct_names(source);
  onnx::ModelProto model;
  model.set_ir_version(onnx::IR_VERSION_2021_7_30);  // That of `standard_opset`.
  model.set_producer_name("jagrec");
  model.add_opset_import()->set_version(standard_opset);
  onnx::OperatorSetIdProto& leaves = *model.add_opset_import();
  leaves.set_domain(leaf_node::domain);
  leaves.set_version(leaf_node::domain_version);

  // It tells a client the order of the keys.
  onnx::StringStringEntryProto& spec = *model.add_metadata_props();
  spec.set_key("jagrec.input_spec");
  spec.set_value(jagrec::serialize(source.input_spec()));

  onnx::GraphProto& target = *model.mutable_graph();
  target.set_name("model");
  const std::vector<Name> inputs = source.input_spec().leaf_paths("args");
  add_inputs(target, source, inputs);
  OnnxTracer tracer(source, target);
  add_outputs(target, source, jagrec::replay(source, tracer, source.parameter_paths(), inputs));
  return model;
}

}  // namespace examples
