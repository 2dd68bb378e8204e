#pragma once

#include <concepts>
#include <string>
#include <string_view>

#include "jagrec/graph/graph.hpp"
#include "jagrec/graph/leaf_traits.hpp"
#include "jagrec/io/treespec.hpp"

namespace jagrec {

/// A module's metadata as JSON: all that it takes to rebuild it, but its weights. It has the schema of TorchRec's
/// JsonSerializer where there is one.
template <LeafModule Module>
std::string serialize(const Module& module) {
  return detail::write_json(detail::LeafTraits<Module>::describe(module));
}

/// The metadata of a graph's leaf.
inline std::string serialize(const LeafCall& leaf) { return detail::write_json(leaf.metadata); }

/// `{"treespec": ..., "present": [...]}`: what torch's treespec_dumps would write, and which slots hold tensors.
inline std::string serialize(const pytree::Spec& spec) { return detail::write_json(detail::encode_spec(spec)); }

/// The module that `serialize`, or TorchRec, described. Its weights are deferred: give it its own, or `materialize` it.
/// Any device in the metadata is ignored. Throws if the metadata is damaged, or another module's.
template <LeafModule Module, Eager B>
Module deserialize(std::string_view json, const B& backend) {
  try {
    return detail::LeafTraits<Module>::rebuild(detail::parse_json(json), backend);
  } catch (const Error& error) {
    detail::fail("deserialize", error.what());
  }
}

template <LeafModule Module>
Module deserialize(std::string_view json) {
  return deserialize<Module>(json, detail::BackendOf<Module>{});
}

/// `deserialize<pytree::Spec>(json)`. Throws if it is damaged, or has a type of torch's that jagrec does not.
template <std::same_as<pytree::Spec> Spec>
Spec deserialize(std::string_view json) {
  try {
    return detail::decode_spec(detail::parse_json(json));
  } catch (const Error& error) {
    detail::fail("deserialize", error.what());
  }
}

}  // namespace jagrec
