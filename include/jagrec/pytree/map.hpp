#pragma once

#include <concepts>
#include <cstddef>
#include <map>
#include <string>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

#include "jagrec/core/dict.hpp"
#include "jagrec/pytree/containers.hpp"
#include "jagrec/pytree/spec.hpp"
#include "jagrec/pytree/traits.hpp"

namespace jagrec {
namespace detail {

/// `tree` on backend `To`, with `function(path, leaf)` in place of each leaf. If the function has a `replace(branch)`
/// that takes some branch, its result stands for all of that branch.
template <class To, class T, class Function>
Rebound<T, To> map_leaves(const T& tree, const Function& function, const Path& path) {
  using Result = Rebound<T, To>;
  if constexpr (TensorLeaf<T>) {
    return Result(function(path, tree));
  } else if constexpr (requires { function.replace(tree); }) {
    return function.replace(tree);
  } else if constexpr (OptionalTree<T>) {
    return tree ? Result(map_leaves<To>(*tree, function, path)) : Result();
  } else if constexpr (Branch<T>) {
    static_assert(std::is_void_v<typename decltype(find_backend<T>())::type> || std::same_as<BackendOf<Result>, To>,
                  "this struct is tied to one backend: make it a template on B and pass B to its members");
    const auto& context = pytree::traits<T>::context(tree);
    const auto& children = pytree::traits<T>::children(tree);
    const Keys names = child_names_of<T>(context);
    if constexpr (TupleBranch<T>) {
      return [&]<std::size_t... I>(std::index_sequence<I...>) {
        // Braces evaluate left to right, which a call's arguments do not.
        [[maybe_unused]] std::tuple<Rebound<ChildAt<T, I>, To>...> mapped{
            map_leaves<To>(std::get<I>(children), function, path.child(names, I))...};
        return pytree::traits<Result>::assemble(context, std::move(std::get<I>(mapped))...);
      }(std::make_index_sequence<arity<T>>{});
    } else {
      std::vector<Rebound<ChildInRange<T>, To>> mapped;
      mapped.reserve(std::size(children));
      for (const auto& child : children) {
        mapped.push_back(map_leaves<To>(child, function, path.child(names, std::ssize(mapped))));
      }
      return pytree::traits<Result>::assemble(context, std::move(mapped));
    }
  } else {
    require_constant<T>();
    return tree;
  }
}

/// What handles on the same tensor, such as a shared table, have in common. Empty if there is nothing to share.
template <Backend B>
std::string identity_of(const AnyTensor<B>& tensor) {
  const TensorState& state = state_of(tensor);
  const void* const storage =
      state.address != nullptr ? state.address : static_cast<const void*>(state.parameter.initializer.get());
  return storage == nullptr ? "" : text(storage, ' ', tensor.type(), state.row_stride, ' ', tensor.is_frozen());
}

/// As `map_leaves`, but leaves that are the same tensor are mapped once and stay shared.
template <class To, class T, class Function>
Rebound<T, To> map_distinct_leaves(const T& tree, const Function& function, const Path& root = {}) {
  std::map<std::string, AnyTensor<To>> mapped;
  const auto map_once = [&]<class From>(const Path& path, const AnyTensor<From>& leaf) {
    const std::string identity = identity_of(leaf);
    const auto [entry, is_new] = mapped.try_emplace(identity);
    if (is_new || identity.empty()) entry->second = function(path, leaf);
    return entry->second;
  };
  return map_leaves<To>(tree, map_once, root);
}

}  // namespace detail

namespace pytree {

/// A tree like `tree` with `function(leaf)`, or `function(path, leaf)`, in place of each tensor. Leaves are visited
/// in `flatten`'s order and keep their element types.
template <class T, class Function>
T map(const T& tree, Function function) {
  const auto apply = [&](const detail::Path& path, const auto& leaf) {
    if constexpr (std::invocable<Function&, const std::string&, decltype(leaf)>) {
      return function(path.str(), leaf);
    } else {
      return function(leaf);
    }
  };
  return detail::map_leaves<detail::BackendOf<T>>(tree, apply, {});
}

}  // namespace pytree

/// A copy of a model, a batch or any other pytree that shares no elements with it. What was shared within it still is.
template <class T>
T clone(const T& tree) {
  using B = detail::BackendOf<T>;
  return detail::map_distinct_leaves<B>(tree, [](const detail::Path&, const AnyTensor<B>& leaf) {
    return leaf.is_deferred() ? detail::deferred_tensor<B>(leaf.type(), detail::initializer_of(leaf), leaf.is_frozen())
                              : leaf.clone();
  });
}

/// A model, a batch or any other pytree on `backend`. From one Cpu to another, or to the Cuda that it is on, no
/// elements are copied. A copy to a GPU is queued, and the source may change as soon as this returns; a copy from a GPU
/// waits for it. What was shared within the tree still is.
template <class T, Eager To>
detail::Rebound<T, To> to(const T& tree, const To& backend) {
  using From = detail::BackendOf<T>;
  const auto move = [&](const detail::Path&, const AnyTensor<From>& leaf) { return detail::transfer(leaf, backend); };
  if constexpr (detail::Queued<From> || detail::Queued<To>) {
    return detail::map_distinct_leaves<To>(tree, move);
  } else {
    return detail::map_leaves<To>(tree, move, {});
  }
}

/// The same tensors, marked so that training leaves them alone. Every other float tensor in a model is trained.
template <class T>
T freeze(const T& tree) {
  return pytree::map(tree, [](AnyTensor<detail::BackendOf<T>> leaf) {
    detail::state_of(leaf).parameter.frozen = true;
    return leaf;
  });
}

/// A model's tensors under their paths, which for the built-in modules are TorchRec's state_dict names.
template <class T>
Dict<AnyTensor<detail::BackendOf<T>>> state_dict(const T& model) {
  std::vector<std::string> paths;
  std::vector<AnyTensor<detail::BackendOf<T>>> tensors;
  pytree::map(model, [&](const std::string& path, const AnyTensor<detail::BackendOf<T>>& leaf) {
    paths.push_back(path);
    return tensors.emplace_back(leaf);
  });
  return {std::move(paths), std::move(tensors)};
}

}  // namespace jagrec
