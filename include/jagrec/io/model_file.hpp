#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "jagrec/cpu/kernels.hpp"
#include "jagrec/graph/exported.hpp"
#include "jagrec/graph/traced.hpp"
#include "jagrec/io/safetensors.hpp"
#include "jagrec/ops/builtin.hpp"

namespace jagrec {

template <Eager B = Cpu>
struct LoadOptions {
  /// The ops that the file may use. Add your own to it.
  OpTable<B> ops = builtin_ops<B>();
  /// Reads the weights into memory, with huge pages, and does not map them. Loading is slower and lookups are faster.
  bool copy_weights = false;
  /// Where the weights go. A GPU always gets a copy.
  B backend{};
};

namespace detail {

inline constexpr std::string_view version_entry = "jagrec.format_version";
inline constexpr std::string_view graph_entry = "jagrec.graph";
inline constexpr std::string_view format_version = "1";

struct StoredParameter {
  std::string path{};
  bool frozen = false;
  JAGREC_FIELDS(path, frozen)
};

struct StoredInput {
  DType dtype = DType::none;
  Shape shape{};
  JAGREC_FIELDS(dtype, shape)
};

/// A graph as the file holds it. The types of the other values follow from these.
struct StoredGraph {
  std::vector<StoredParameter> parameters{};
  pytree::Spec input_spec{};
  std::vector<StoredInput> inputs{};
  std::vector<Node> nodes{};
  pytree::Spec output_spec{};
  std::vector<ValueId> outputs{};
  JAGREC_FIELDS(parameters, input_spec, inputs, nodes, output_spec, outputs)
};

inline StoredGraph read_stored_graph(const Dict<std::string>& metadata) {
  if (!metadata.contains(version_entry) || !metadata.contains(graph_entry)) {
    fail("metadata", "expected a model written by jagrec::save, got a safetensors file without a graph");
  }
  if (metadata[version_entry] != format_version) {
    fail("metadata", "expected format version ", format_version, ", got ", metadata[version_entry].substr(0, 20),
         "; a newer jagrec may read it");
  }
  return from_attribute<StoredGraph>(parse_json(metadata[graph_entry]));
}

/// A walk over a tree never looks under a leaf or a constant, so would miss any leaves that a file put there.
inline void check_spec(const pytree::Spec& spec) {
  if (!spec.children.empty() && (spec.type == leaf_type || spec.type == none_type || spec.type == constant_type)) {
    fail("graph", "expected no children under a ", spec.type, ", got ", spec.children.size());
  }
  for (const pytree::Spec& child : spec.children) check_spec(child);
}

/// Records the stored nodes again, so that a loaded graph has passed every check that a traced one has.
template <Eager B>
Recording<B> record_again(StoredGraph&& stored, const std::vector<AnyTensor<B>>& parameters, const OpTable<B>& ops) {
  check_spec(stored.input_spec);
  check_spec(stored.output_spec);
  if (stored.input_spec.leaf_count() != std::ssize(stored.inputs) ||
      stored.output_spec.leaf_count() != std::ssize(stored.outputs)) {
    fail("graph", "expected ", stored.input_spec.leaf_count(), " inputs and ", stored.output_spec.leaf_count(),
         " outputs, as its specs say, got ", stored.inputs.size(), " and ", stored.outputs.size());
  }
  Recording<B> recording{{.input_spec = std::move(stored.input_spec),
                          .output_spec = std::move(stored.output_spec),
                          .outputs = stored.outputs},
                         ops};
  GraphData& graph = recording.graph;
  for (const StoredParameter& parameter : stored.parameters) graph.parameter_paths.push_back(parameter.path);
  for (const AnyTensor<B>& parameter : parameters) recording.add_value(parameter.type());
  for (const StoredInput& input : stored.inputs) recording.add_value({input.dtype, input.shape});
  for (const Node& node : stored.nodes) {
    if (const Node& added = recording.add_node(node); added.outputs != node.outputs) {
      fail(node.op, "expected the outputs ", to_attribute(added.outputs), ", got ", to_attribute(node.outputs));
    }
  }
  for (const ValueId output : stored.outputs) {
    if (output < 0 || output >= std::ssize(graph.types) || !graph.types[output].present()) {
      fail("graph", "expected outputs among its ", graph.types.size(), " values, got %", output);
    }
  }
  return recording;
}

}  // namespace detail

/// Writes a model as one safetensors file, with its graph in the metadata. The file appears whole or not at all, and
/// if saving fails, one that was there is unchanged.
template <Eager B>
void save(const Exported<B>& model, const std::filesystem::path& path) {
  const Graph& graph = model.graph();
  detail::StoredGraph stored{.input_spec = graph.input_spec(),
                             .nodes = graph.nodes(),
                             .output_spec = graph.output_spec(),
                             .outputs = graph.outputs()};
  for (const std::string& name : graph.parameter_paths()) {
    stored.parameters.push_back({name, model.parameters()[name].is_frozen()});
  }
  for (Index i = 0, inputs = graph.input_spec().leaf_count(); i < inputs; ++i) {
    const TensorType& type = graph.types()[model.parameters().size() + i];
    stored.inputs.push_back({type.dtype, type.shape});
  }
  try {
    Dict<std::string> metadata({std::string(detail::version_entry), std::string(detail::graph_entry)},
                               {std::string(detail::format_version), detail::write_json(detail::to_attribute(stored))});
    std::vector<AnyTensor<Cpu>> weights;
    for (const AnyTensor<B>& weight : model.parameters().values()) weights.push_back(detail::transfer(weight, Cpu{}));
    detail::write_safetensors({{model.parameters().keys(), std::move(weights)}, std::move(metadata)}, path);
  } catch (const Error& error) {
    detail::fail("save", path.string(), ": ", error.what());
  }
}

/// Reads what `save` wrote; the model's source is not needed. The weights are mapped copy-on-write, so the file may be
/// replaced, as `save` does, but not overwritten in place while they live. Throws, naming the file, if it is damaged,
/// is of a newer version, or uses an op that is not in the table.
template <Eager B = Cpu>
Exported<B> load(const std::filesystem::path& path, const LoadOptions<B>& options = {}) {
  try {
    const detail::Safetensors file = detail::read_safetensors(path);
    detail::StoredGraph stored = detail::read_stored_graph(file.metadata);
    std::vector<AnyTensor<B>> parameters;
    for (const detail::StoredParameter& parameter : stored.parameters) {
      const AnyTensor<Cpu>& mapped = file.tensors.values()[file.tensors.keys().index_of(parameter.path, "tensors")];
      const AnyTensor<B> weight = detail::transfer(mapped, options.backend);
      parameters.push_back(options.copy_weights && !detail::Queued<B> ? weight.clone() : weight);
      detail::state_of(parameters.back()).frozen = parameter.frozen;
    }
    return {detail::record_again(std::move(stored), parameters, options.ops), parameters};
  } catch (const Error& error) {
    detail::fail("load", path.string(), ": ", error.what());
  }
}

}  // namespace jagrec
