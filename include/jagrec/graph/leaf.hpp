#pragma once

#include <algorithm>
#include <concepts>
#include <string>
#include <string_view>
#include <tuple>
#include <utility>
#include <vector>

#include "jagrec/graph/leaf_traits.hpp"
#include "jagrec/graph/traced.hpp"

namespace jagrec {
namespace detail {

/// A tree of traced tensors, as a graph knows it.
template <Eager B, class T>
TracedTree traced_tree(std::string_view operation, const Traced<B>& backend, const T& tree) {
  std::vector<AnyTensor<Traced<B>>> tensors;
  TracedTree traced{flatten_into(tree, tensors)};
  for (const AnyTensor<Traced<B>>& tensor : tensors) {
    if (!tensor.type().present()) fail(operation, "expected tensors, got an absent one");
    traced.values.push_back(traced_value(operation, backend, tensor));
  }
  return traced;
}

/// Tells a recording where the leaves of a traced model are, so that their calls get paths.
template <Eager B, class T>
void announce_leaves(const Traced<B>& backend, const T& tree, const Path& path) {
  if constexpr (LeafModule<T>) {
    KnownModule module{path.str(), T::leaf_name, &tree, traced_tree("trace", backend, tree)};
    backend.recording->modules[module.tree.hash()].push_back(std::move(module));
  }
  if constexpr (OptionalTree<T>) {
    if (tree) announce_leaves(backend, *tree, path);
  } else if constexpr (Branch<T>) {
    const Keys names = child_names_of<T>(pytree::traits<T>::context(tree));
    for_each_child(tree, [&](Index i, const auto& child) { announce_leaves(backend, child, path.child(names, i)); });
  }
}

/// The model's own module that `called` is, or is a copy of. Null for one that was made during the trace.
inline const KnownModule* find_module(const KnownModules& modules, const KnownModule& called) {
  const auto alike = modules.find(called.tree.hash());
  if (alike == modules.end()) return nullptr;
  const KnownModule* found = nullptr;
  for (const KnownModule& known : alike->second) {
    if (found != nullptr && known.address != called.address) continue;
    if (known.name == called.name && known.tree == called.tree) found = &known;
  }
  return found;
}

/// Makes the nodes from `call.first_node` on one call of a leaf, which hides any leaves that it called in turn.
inline void add_leaf_call(GraphData& graph, LeafCall call, const KnownModule& module, const TracedTree& arguments,
                          TracedTree result) {
  call.node_count = std::ssize(graph.nodes) - call.first_node;
  if (call.node_count == 0) return;
  call.path = module.path;
  call.input_spec = arguments.spec;
  auto value = arguments.values.begin();
  for (const bool is_present : slots_of(arguments.spec)) call.operands.push_back(is_present ? *value++ : no_value);
  call.operands.insert(call.operands.end(), module.tree.values.begin(), module.tree.values.end());
  call.parameter_names = module.tree.spec.leaf_paths();
  call.output_spec = std::move(result.spec);
  call.outputs = std::move(result.values);
  while (!graph.leaves.empty() && graph.leaves.back().first_node >= call.first_node) graph.leaves.pop_back();
  graph.leaves.push_back(std::move(call));
}

/// `as_leaf` under a trace.
template <class Module, class Arguments, class Body>
auto record_leaf(const Module& module, const Attribute& metadata, const Arguments& arguments, const Body& body) {
  constexpr std::string_view name = Module::leaf_name;
  const auto tensors = pytree::flatten(arguments).leaves;
  if (tensors.empty() || !tensors.front().backend().recording) return body();
  // A constant is not a value until an op reads it, so it cannot be a leaf's operand.
  if (std::ranges::any_of(tensors, [](const auto& tensor) { return is_constant(tensor); })) return body();
  const auto& backend = tensors.front().backend();
  LeafCall call{.metadata = metadata, .first_node = std::ssize(backend.recording->graph.nodes)};
  auto result = body();
  const KnownModule called{"", name, &module, traced_tree(name, backend, module)};
  if (const KnownModule* known = find_module(backend.recording->modules, called)) {
    add_leaf_call(backend.recording->graph, std::move(call), *known, traced_tree(name, backend, arguments),
                  traced_tree(name, backend, result));
  }
  return result;
}

}  // namespace detail

/// Returns `body()`, which computes what `module` gives for `arguments` from those two alone. Under a trace, the nodes
/// that it records become one LeafCall:
///
///     auto operator()(const Ids<B>& ids) const { return as_leaf(*this, std::tie(ids), [&] { return ...; }); }
template <LeafModule Module, class... Arguments, std::invocable Body>
auto as_leaf([[maybe_unused]] const Module& module, [[maybe_unused]] const std::tuple<Arguments...>& arguments,
             const Body& body) {
  if constexpr (Eager<detail::BackendOf<std::tuple<Arguments...>>>) {
    return body();
  } else {
    return detail::record_leaf(module, detail::LeafTraits<Module>::describe(module), arguments, body);
  }
}

}  // namespace jagrec
