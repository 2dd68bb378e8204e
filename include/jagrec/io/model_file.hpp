#pragma once

#include <cstddef>
#include <filesystem>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "jagrec/cpu/kernels.hpp"
#include "jagrec/graph/exported.hpp"
#include "jagrec/io/safetensors_file.hpp"
#include "jagrec/io/stored_cuts.hpp"
#include "jagrec/io/stored_graph.hpp"
#include "jagrec/ops/any_lookup.hpp"
#include "jagrec/ops/builtin.hpp"

namespace jagrec {

template <Eager B = Cpu>
struct LoadOptions {
  /// The ops that the file may use. Add your own to it.
  OpTable<B> ops = builtin_ops<B>();
  /// Reads the weights into memory, with huge pages, and does not map them. Lookups are faster, and nothing that is
  /// done to the file later can change them, so a server should set this.
  bool copy_weights = false;
  /// Where the weights go. A GPU always gets a copy.
  B backend{};
  /// Checks each weight against its checksum, which reads the whole file. Without that, a mapped file opens at once,
  /// whatever its size. The header is always checked.
  bool verify_weights = true;
};

namespace detail {

inline constexpr std::string_view version_entry = "jagrec.format_version";
inline constexpr std::string_view graph_entry = "jagrec.graph";
inline constexpr std::string_view cuts_entry = "jagrec.cuts";
inline constexpr std::string_view format_version = "1";

inline StoredGraph read_stored_graph(const Dict<std::string>& metadata) {
  if (!metadata.contains(version_entry) || !metadata.contains(graph_entry)) {
    fail("metadata", "expected a model written by jagrec::save, got a safetensors file without a graph");
  }
  if (metadata[version_entry] != format_version) {
    fail("metadata", "expected format version ", format_version, ", got ", metadata[version_entry].substr(0, 20),
         "; a newer jagrec may read it");
  }
  StoredGraph graph = decode_graph(parse_json(metadata[graph_entry]));
  if (metadata.contains(cuts_entry)) {
    const auto cuts = from_attribute<std::vector<StoredCuts>>(parse_json(metadata[cuts_entry]));
    if (!cuts.empty()) CutEditor(graph).remove(cuts);
  }
  return graph;
}

/// `write_parameter` is as for `write_safetensors`.
template <Eager B>
void write_model(const Exported<B>& model, const std::filesystem::path& path,
                 FunctionRef<void(Index, WriteBytes)> write_parameter) {
  try {
    StoredGraph graph = store_graph(model);
    const std::vector<StoredCuts> cuts = CutEditor(graph).insert();
    const Dict<std::string> metadata(
        {version_entry, graph_entry, cuts_entry},
        {std::string(format_version), write_json(to_attribute(graph)), write_json(to_attribute(cuts))});
    write_safetensors(types_of(model.parameters()), metadata, Contents::aligned_and_checked, path, write_parameter);
  } catch (const Error& error) {
    fail("save", path.string(), ": ", error.what());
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
    state_of(parameters.back()).frozen = parameter.frozen;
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

/// Reads what `save` wrote; the model's source is not needed. Unless they are copied, the weights are mapped
/// copy-on-write, so the file may be replaced, as `save` does, but not overwritten in place while they live. Throws,
/// naming the file, if it is damaged, is of a newer version, or uses an op that is not in the table.
template <Eager B = Cpu>
Exported<B> load(const std::filesystem::path& path, const LoadOptions<B>& options = {}) {
  try {
    detail::SafetensorsFile file(path);
    const detail::StoredGraph stored = detail::read_stored_graph(file.metadata());
    std::vector<AnyTensor<B>> parameters = detail::read_parameters(file, stored, options);
    detail::Recording<B> recording = detail::record_again(stored, parameters, options.ops);
    detail::mark_tables(recording.graph.nodes, parameters);
    return {std::move(recording), std::move(parameters)};
  } catch (const Error& error) {
    constexpr std::size_t longest_cause = 2000;  // It may quote the file.
    detail::fail("load", path.string(), ": ", std::string_view(error.what()).substr(0, longest_cause));
  }
}

}  // namespace jagrec
