#pragma once

#include <cstddef>
#include <filesystem>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "jagrec/graph/exported.hpp"
#include "jagrec/io/load.hpp"
#include "jagrec/io/op_versions.hpp"
#include "jagrec/io/safetensors_file.hpp"
#include "jagrec/io/stored_cuts.hpp"
#include "jagrec/io/stored_graph.hpp"
#include "jagrec/ops/any_lookup.hpp"
#include "jagrec/ops/builtin.hpp"

namespace jagrec {

namespace detail {

inline constexpr std::string_view version_entry = "jagrec.format_version";
inline constexpr std::string_view graph_entry = "jagrec.graph";
inline constexpr std::string_view cuts_entry = "jagrec.cuts";
inline constexpr std::string_view op_versions_entry = "jagrec.op_versions";
inline constexpr std::string_view reference_entry = "jagrec.reference";

/// A reference request as a file holds it: see deploy/reference.hpp. By default there is none.
struct StoredReference {
  std::string json{};
  Dict<AnyTensor<Cpu>> tensors{};
};

inline bool is_unknown_counter(std::string_view path, const TensorType& type) {
  return path.ends_with(unknown_counter_suffix) && type == counter_type();
}

/// The parameters, and then the reference request's tensors.
template <Eager B>
Dict<TensorType> types_in_file(const Dict<AnyTensor<B>>& parameters, const StoredReference& reference) {
  std::vector<std::string> names;
  std::vector<TensorType> types;
  for (const auto& [name, tensor] : parameters) {
    if (name.starts_with(reference_prefix)) fail("safetensors", "the name ", name, " is reserved");
    names.push_back(name);
    types.push_back(tensor.type());
  }
  for (const auto& [name, tensor] : reference.tensors) {
    names.push_back(name);
    types.push_back(tensor.type());
  }
  return {std::move(names), std::move(types)};
}

[[gnu::cold]] inline StoredGraph read_stored_graph(const Dict<std::string>& metadata, const OpSet& ops) {
  if (!metadata.contains(version_entry) || !metadata.contains(graph_entry)) {
    fail("metadata", "expected a model written by jagrec::save, got a safetensors file without a graph");
  }
  const bool is_format_1 = metadata[version_entry] == "1";
  if (!is_format_1 && metadata[version_entry] != "2") {
    fail("metadata", "expected format version 1 or 2, got ", metadata[version_entry].substr(0, 20),
         "; a newer jagrec may read it");
  }
  StoredGraph graph = decode_graph(parse_json(metadata[graph_entry]));
  upgrade_nodes(graph.nodes, is_format_1 ? Attribute() : parse_json(metadata[op_versions_entry]), ops);
  if (metadata.contains(cuts_entry)) {
    const auto cuts = from_attribute<std::vector<StoredCuts>>(parse_json(metadata[cuts_entry]));
    if (!cuts.empty()) CutEditor(graph).remove(cuts);
  }
  return graph;
}

/// `write_parameter` is as for `write_safetensors`.
template <Eager B>
void write_model(const Exported<B>& model, const std::filesystem::path& path,
                 FunctionRef<void(Index, WriteBytes)> write_parameter, const StoredReference& reference = {}) {
  try {
    StoredGraph graph = store_graph(model);
    const std::vector<StoredCuts> cuts = CutEditor(graph).insert();
    const OpSet& ops = ops_of(model.ops());
    std::vector<std::string> names{std::string(version_entry), std::string(graph_entry), std::string(cuts_entry)};
    const bool is_format_1 = fits_format_1(model.graph(), ops);
    if (is_format_1) downgrade_nodes(graph.nodes);
    std::vector<std::string> entries{is_format_1 ? "1" : "2", write_json(to_attribute(graph)),
                                     write_json(to_attribute(cuts))};
    if (!is_format_1) {
      names.emplace_back(op_versions_entry);
      entries.push_back(write_json(op_versions(graph.nodes, ops)));
    }
    if (!reference.json.empty()) {
      names.emplace_back(reference_entry);
      entries.push_back(reference.json);
    }
    const Dict<std::string> metadata(std::move(names), std::move(entries));
    const auto write_tensor = [&](Index i, WriteBytes write) {
      const Index extra = i - model.parameters().size();
      if (extra < 0 && is_unknown_counter(model.parameters().keys()[i], model.parameters().values()[i].type())) {
        const Index none = 0;  // A server counts its own.
        write(&none, sizeof none);
      } else if (extra < 0) {
        write_parameter(i, write);
      } else {
        write_elements(reference.tensors.keys()[extra], reference.tensors.values()[extra], write);
      }
    };
    write_safetensors(types_in_file(model.parameters(), reference), metadata, Contents::aligned_and_checked, path,
                      write_tensor);
  } catch (const Error& error) {
    fail(kind_in_file(error), "save", path.string(), ": ", error.what());
  }
}

template <Eager B>
std::vector<AnyTensor<B>> read_parameters(SafetensorsFile& file, const StoredGraph& stored,
                                          const LoadOptions<B>& options) {
  const bool copies = options.copy_weights || Queued<B>;
  std::vector<AnyTensor<B>> parameters;
  std::set<const StoredTensor*> verified;
  for (const StoredParameter& parameter : stored.parameters) {
    const StoredTensor& tensor = file[parameter.path];
    if (copies) verified.insert(&tensor);
    parameters.push_back(copies ? file.copy(tensor, options.verify_weights, options.backend)
                                : transfer(file.map(tensor), options.backend));
    state_of(parameters.back()).parameter.frozen = parameter.frozen;
  }
  for (const StoredTensor& tensor : file.tensors()) {
    if (options.verify_weights && !verified.contains(&tensor)) file.verify(tensor);
  }
  return parameters;
}

/// As the modules had marked them, so that they can be written as a state dict.
template <Eager B>
void mark_tables(const std::vector<Node>& nodes, std::vector<AnyTensor<B>>& parameters) {
  for (const Node& node : nodes) {
    const std::optional<LookupNode> lookup = as_lookup(node);
    for (Index i = 0; lookup && i < lookup->plan.tables().size(); ++i) {
      const ValueId weight = node.operands[lookup->plan.table_operand(i)];
      const EmbeddingBagConfig& table = lookup->plan.tables()[i];
      if (weight < std::ssize(parameters)) mark_as_table(parameters[weight], table.data_type, table.embedding_dim);
    }
  }
}

}  // namespace detail

/// Writes a model as one safetensors file, with its graph and checksums in the metadata. The file appears whole or
/// not at all, and if saving fails, one that was there is unchanged.
template <Eager B>
void save(const Exported<B>& model, const std::filesystem::path& path) {
  detail::write_model(model, path, [&](Index i, detail::WriteBytes write) {
    detail::write_elements(model.parameters().keys()[i], model.parameters().values()[i], write);
  });
}

JAGREC_PRECOMPILED(void save(const Exported<Cpu>&, const std::filesystem::path&));

template <Eager B>
Exported<B> load(const std::filesystem::path& path, const LoadOptions<B>& options) {
  try {
    detail::SafetensorsFile file(path);
    const detail::StoredGraph stored = detail::read_stored_graph(file.metadata(), detail::ops_of(options.ops));
    std::vector<AnyTensor<B>> parameters = detail::read_parameters(file, stored, options);
    detail::Recording recording = detail::record_again(stored, parameters, detail::ops_of(options.ops));
    detail::mark_tables(recording.graph.nodes, parameters);
    return {std::move(recording), std::move(parameters)};
  } catch (const Error& error) {
    constexpr std::size_t longest_cause = 2000;  // It may quote the file.
    detail::fail(detail::kind_in_file(error), "load", path.string(), ": ",
                 std::string_view(error.what()).substr(0, longest_cause));
  }
}

}  // namespace jagrec
