#pragma once

#include <concepts>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "jagrec/graph/graph.hpp"
#include "jagrec/graph/leaf_traits.hpp"
#include "jagrec/io/torchrec_metadata.hpp"
#include "jagrec/io/treespec.hpp"

namespace jagrec {

struct SerializeOptions {
  /// Whether to refuse one of TorchRec's modules that TorchRec could not read back, such as a collection with a table
  /// named "items". jagrec reads it either way.
  bool for_torchrec = true;
};

struct DeserializeOptions {
  /// TorchRec's BF16, INT8 and INT4 tables are stored as FP16, and jagrec's as they say. By default the order of the
  /// fields tells whose they are, so set this for text whose fields were sorted or shuffled since.
  std::optional<MetadataWriter> written_by{};
};

namespace detail {

inline Attribute checked_metadata(const Attribute& metadata, const SerializeOptions& options) {
  try {
    if (options.for_torchrec) expect_torchrec_reads(metadata);
    return metadata;
  } catch (const Error& error) {
    fail(error.kind(), "serialize", error.what(), "; if only jagrec is to read it, pass {.for_torchrec = false}");
  }
}

/// The module's own text under "", and each child's under its path.
inline Dict<std::string> spread_metadata(const Attribute& metadata) {
  const auto is_children = [](const std::string& name, const Attribute& /*value*/) { return name == "children"; };
  std::vector<std::string> paths{""};
  std::vector<std::string> texts{write_json(without_fields(metadata, is_children))};
  for (const auto& [path, child] : children_in(metadata)) {
    paths.push_back(path);
    texts.push_back(write_json(child));
  }
  return {std::move(paths), std::move(texts)};
}

/// The metadata at `root`, with all that is below it as its children.
inline Attribute gather_metadata(const Dict<std::string>& texts, std::string_view root) {
  if (!texts.contains(root)) fail("metadata", "expected some at the path \"", root, "\", got ", texts.keys());
  const std::string prefix = root.empty() ? "" : text(root, '.');
  std::vector<std::string> paths;
  Attribute::List children;
  for (const auto& [path, json] : texts) {
    if (path == root || !path.starts_with(prefix)) continue;
    paths.push_back(path.substr(prefix.size()));
    try {
      children.push_back(parse_json(json));
    } catch (const Error& error) {
      fail(error.kind(), path, error.what());
    }
  }
  return with_children(parse_json(texts[root]), std::move(paths), std::move(children));
}

template <class Module, Eager B>
Module rebuild_module(FunctionRef<Attribute()> read, const B& backend, const DeserializeOptions& options) {
  try {
    return LeafTraits<Module>::rebuild(with_table_storage(read(), options.written_by), backend);
  } catch (const Error& error) {
    fail(error.kind(), "deserialize", error.what());
  }
}

}  // namespace detail

/// A module's metadata as JSON: all that it takes to rebuild it, but its weights. It has the schema of TorchRec's
/// JsonSerializer where there is one, and then throws, naming the part, for what TorchRec could not read back.
template <LeafModule Module>
std::string serialize(const Module& module, const SerializeOptions& options = {}) {
  return detail::write_json(detail::checked_metadata(detail::LeafTraits<Module>::describe(module), options));
}

/// As above, but as TorchRec keeps it: the text of each `ir_metadata` buffer, under its module's path. The module's own
/// is "". Only a FeatureProcessedEmbeddingBagCollection has others, for its tables and its processors.
template <LeafModule Module>
Dict<std::string> serialize_by_path(const Module& module, const SerializeOptions& options = {}) {
  return detail::spread_metadata(detail::checked_metadata(detail::LeafTraits<Module>::describe(module), options));
}

/// The metadata of a graph's leaf, whether or not TorchRec could read it.
inline std::string serialize(const LeafCall& leaf) { return detail::write_json(leaf.metadata); }

/// `{"treespec": ..., "present": [...]}`: what torch's treespec_dumps would write, and which slots hold tensors.
inline std::string serialize(const pytree::Spec& spec) { return detail::write_json(detail::encode_spec(spec)); }

/// The module that `serialize`, or TorchRec, described. Its weights are deferred: give it its own, or `materialize` it.
/// Any device in the metadata is ignored. Throws if the metadata is damaged, or another module's.
template <LeafModule Module, Eager B>
Module deserialize(std::string_view json, const B& backend, const DeserializeOptions& options = {}) {
  return detail::rebuild_module<Module>([&] { return detail::parse_json(json); }, backend, options);
}

template <LeafModule Module>
Module deserialize(std::string_view json, const DeserializeOptions& options = {}) {
  return deserialize<Module>(json, detail::BackendOf<Module>{}, options);
}

/// As above, for the module at `path` among the `ir_metadata` of a TorchRec model, or what `serialize_by_path` gave.
template <LeafModule Module>
Module deserialize_by_path(const Dict<std::string>& texts, std::string_view path = "",
                           const DeserializeOptions& options = {}, const detail::BackendOf<Module>& backend = {}) {
  return detail::rebuild_module<Module>([&] { return detail::gather_metadata(texts, path); }, backend, options);
}

/// `deserialize<pytree::Spec>(json)`. Throws if it is damaged, or has a type of torch's that jagrec does not.
template <std::same_as<pytree::Spec> Spec>
Spec deserialize(std::string_view json) {
  try {
    return detail::decode_spec(detail::parse_json(json));
  } catch (const Error& error) {
    detail::fail(error.kind(), "deserialize", error.what());
  }
}

}  // namespace jagrec
