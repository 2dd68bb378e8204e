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
#include "jagrec/io/stored_version.hpp"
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

/// A file has 0 for each count of unknown ids, so that a server counts its own. Returns whether tensor `i` is one.
inline bool write_if_unknown_counter(const Dict<TensorType>& types, Index i, WriteBytes write) {
  if (!types.keys()[i].ends_with(unknown_counter_suffix) || types.values()[i] != counter_type()) return false;
  const Index none = 0;
  write(&none, sizeof none);
  return true;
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

template <Eager B>
Dict<std::string> metadata_of(const Exported<B>& model, const StoredReference& reference = {}) {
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
  return {std::move(names), std::move(entries)};
}

/// `write_parameter` is as for `write_safetensors`.
template <Eager B>
void write_model(const Exported<B>& model, const std::filesystem::path& path,
                 FunctionRef<void(Index, WriteBytes)> write_parameter, const StoredReference& reference = {}) {
  try {
    const Dict<std::string> metadata = metadata_of(model, reference);
    const Dict<TensorType> types = types_in_file(model.parameters(), reference);
    const auto write_tensor = [&](Index i, WriteBytes write) {
      if (const Index extra = i - model.parameters().size(); extra >= 0) {
        write_elements(reference.tensors.keys()[extra], reference.tensors.values()[extra], write);
      } else if (!write_if_unknown_counter(types, i, write)) {
        write_parameter(i, write);
      }
    };
    write_safetensors(types, metadata, Contents::aligned_and_checked, path, write_tensor);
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

template <Eager B>
Exported<B> model_of(const StoredGraph& stored, std::vector<AnyTensor<B>> parameters, const OpTable<B>& ops) {
  for (std::size_t i = 0; i < parameters.size(); ++i)
    state_of(parameters[i]).parameter.frozen = stored.parameters[i].frozen;
  if constexpr (std::same_as<B, Cpu>) {
    pack_id_tables(parameters, [&](Index i) { return stored.parameters[i].path.ends_with(id_table_suffix); });
  }
  Recording recording = record_again(stored, parameters, ops_of(ops));
  mark_tables(recording.graph.nodes, parameters);
  return {std::move(recording), std::move(parameters)};
}

template <Eager B>
Exported<B> model_of(const StoredVersion& version, const LoadOptions<B>& options) {
  const StoredGraph stored = read_stored_graph(version.metadata, ops_of(options.ops));
  std::vector<AnyTensor<B>> parameters;
  parameters.reserve(stored.parameters.size());
  for (const StoredParameter& parameter : stored.parameters) {
    parameters.push_back(transfer(version.weights[parameter.path], options.backend));
  }
  return model_of(stored, std::move(parameters), options.ops);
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
    if (std::error_code ignored; std::filesystem::is_directory(path, ignored)) {
      if (detail::VersionFolder(path).newest() == detail::VersionFolder::none) {
        detail::fail("cannot read it", "not a regular file, nor a folder with a DeltaWriter's versions");
      }
      const bool copies = options.copy_weights && !detail::Queued<B>;
      return detail::model_of(detail::read_newest(path, copies, options.verify_weights), options);
    }
    detail::SafetensorsFile file(path);
    const detail::StoredGraph stored = detail::read_stored_graph(file.metadata(), detail::ops_of(options.ops));
    return detail::model_of(stored, detail::read_parameters(file, stored, options), options.ops);
  } catch (const Error& error) {
    constexpr std::size_t longest_cause = 2000;  // It may quote the file.
    detail::fail(detail::kind_in_file(error), "load", path.string(), ": ",
                 std::string_view(error.what()).substr(0, longest_cause));
  }
}

}  // namespace jagrec
