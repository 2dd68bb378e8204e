#pragma once

#include <algorithm>
#include <cstddef>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "jagrec/pytree/containers.hpp"
#include "jagrec/pytree/layout_cache.hpp"
#include "jagrec/pytree/spec.hpp"
#include "jagrec/pytree/traits.hpp"

namespace jagrec {
namespace detail {

template <class T, class B>
pytree::Spec flatten_into(const T& tree, std::vector<AnyTensor<B>>& leaves) {
  if constexpr (TensorLeaf<T>) {
    leaves.push_back(tree);
    return {.type = std::string(tensor_type)};
  } else if constexpr (OptionalTree<T>) {
    return tree ? flatten_into(*tree, leaves) : pytree::Spec{.type = std::string(none_type)};
  } else if constexpr (Branch<T>) {
    const auto& context = pytree::traits<T>::context(tree);
    pytree::Spec spec{std::string(pytree::traits<T>::name), to_attribute(context), child_names_of<T>(context)};
    for_each_child(tree, [&](Index, const auto& child) { spec.children.push_back(flatten_into(child, leaves)); });
    return spec;
  } else {
    require_constant<T>();
    return {.type = std::string(constant_type), .context = to_attribute(tree)};
  }
}

/// Reports where a tree and a spec part ways.
struct SpecMatcher {
  std::string_view operation;
  LayoutCache* layouts = nullptr;

  template <Branch T>
  ContextOf<T> context_in(const pytree::Spec& spec) const {
    if constexpr (CachedLayout<ContextOf<T>>) {
      if (layouts != nullptr) return layouts->decode<ContextOf<T>>(spec.context);
    }
    return from_attribute<ContextOf<T>>(spec.context);
  }

  template <Branch T>
  bool has_context(const T& tree, const pytree::Spec& spec) const {
    if constexpr (CachedLayout<ContextOf<T>>) {
      return pytree::traits<T>::context(tree) == context_in<T>(spec);
    } else {
      return to_attribute(pytree::traits<T>::context(tree)) == spec.context;
    }
  }

  template <class Expected, class Actual>
  [[noreturn]] void differ(const Path& path, const Expected& expected, const Actual& actual) const {
    const std::string place = path.str();
    fail(operation, "at ", place.empty() ? "the root" : place, ", expected ", text(expected, ", got ", actual));
  }

  void expect_type(const pytree::Spec& spec, std::string_view type, const Path& path) const {
    if (spec.type != type) differ(path, spec.type, type);
  }

  /// Whether the spec is of a Python record, such as a dataclass, for which the struct `T` may stand. Throws if their
  /// fields differ.
  template <class T>
  bool is_record_of(const pytree::Spec& spec, const Path& path) const {
    if constexpr (HasFields<T>) {
      if (spec.type != "tuple" || spec.names.empty()) return false;
      if (spec.names != field_names<T>()) differ(path, text("the fields ", spec.names), field_names<T>());
      return true;
    }
    return false;
  }

  void expect_children(const pytree::Spec& spec, Index count, const Path& path) const {
    if (std::ssize(spec.children) != count) differ(path, text(spec.children.size(), " items"), count);
  }
};

/// For FlattenLike: collects the leaves.
template <class B>
struct LeafSink {
  std::vector<AnyTensor<B>>& leaves;

  template <TensorLeaf T>
  void take(const T& tensor) const {
    leaves.push_back(tensor);
  }

  static bool skip(const pytree::Spec& /*entry*/) { return false; }
};

/// Walks a tree in the order of a given spec, and gives the sink each part that it can `take`: every tensor, or some
/// branches whole. Other keyed branches are conformed to the spec's keys.
template <class Sink>
struct FlattenLike : SpecMatcher {
  Sink sink;

  template <class T>
  void walk(const pytree::Spec& spec, const T& tree, const Path& path) const {
    if constexpr (TensorLeaf<T>) {
      expect_type(spec, tensor_type, path);
      sink.take(tree);
    } else if constexpr (Branch<T> && requires { sink.take(tree); }) {
      expect_type(spec, pytree::traits<T>::name, path);
      sink.take(tree);
    } else if constexpr (OptionalTree<T>) {
      if (tree) {
        walk(spec, *tree, path);
      } else if (!sink.skip(spec)) {
        expect_type(spec, none_type, path);
      }
    } else if constexpr (Branch<T>) {
      using Traits = pytree::traits<T>;
      if (is_record_of<T>(spec, path)) return walk_children(spec, tree, path);
      expect_type(spec, Traits::name, path);
      if (has_context(tree, spec)) return walk_children(spec, tree, path);
      if constexpr (is_instance<T, Dict>) {
        walk_entries(spec, tree, path);
      } else if constexpr (requires {
                             typename T::mapped_type;
                             requires Traits::name == "dict";
                           }) {
        walk_entries(spec, Dict(Traits::context(tree), Traits::children(tree)), path);
      } else if constexpr (requires { &Traits::conform; }) {
        walk_children(spec, conform(spec, tree, path), path);
      } else {
        differ(path, spec.context, to_attribute(Traits::context(tree)));
      }
    } else {
      require_constant<T>();
      expect_type(spec, constant_type, path);
      if (const Attribute value = to_attribute(tree); value != spec.context) differ(path, spec.context, value);
    }
  }

  template <Branch T>
  T conform(const pytree::Spec& spec, const T& tree, const Path& path) const {
    try {
      return pytree::traits<T>::conform(tree, context_in<T>(spec));
    } catch (const Error& error) {
      fail(error.kind(), operation, "at ", path.str(), ", ", error.what());
    }
  }

  /// Finds a dict's entries by name. The sink says whether one may be left out.
  template <class T>
  void walk_entries(const pytree::Spec& spec, const Dict<T>& dict, const Path& path) const {
    const Keys& keys = spec.context.keys();
    expect_children(spec, keys.size(), path);
    for (Index i = 0; i < keys.size(); ++i) {
      if (dict.contains(keys[i])) {
        walk(spec.children[i], dict[keys[i]], path.child(spec.names, i));
      } else if (!sink.skip(spec.children[i])) {
        dict.keys().index_of(keys[i], text(operation, ": at ", path.str(), ", Dict"));
      }
    }
  }

  template <Branch T>
  void walk_children(const pytree::Spec& spec, const T& tree, const Path& path) const {
    const Index count = for_each_child(tree, [&](Index i, const auto& child) {
      if (i < std::ssize(spec.children)) walk(spec.children[i], child, path.child(spec.names, i));
    });
    expect_children(spec, count, path);
  }
};

/// Builds a tree from a spec, taking leaves from the front of `leaves`, which holds enough.
template <class B>
struct Unflatten : SpecMatcher {
  std::span<const AnyTensor<B>> leaves;

  template <class T>
  T build(const pytree::Spec& spec, const Path& path) {
    if constexpr (TensorLeaf<T>) {
      expect_type(spec, tensor_type, path);
      const AnyTensor<B>& leaf = leaves.front();
      leaves = leaves.subspan(1);
      if constexpr (requires { typename T::value_type; }) {
        if (leaf.dtype() != dtype_of<typename T::value_type>) {
          differ(path, leaf.dtype(), text("a Tensor of ", dtype_of<typename T::value_type>));
        }
      }
      return T(leaf);
    } else if constexpr (OptionalTree<T>) {
      return spec.type == none_type ? T() : T(build<typename T::value_type>(spec, path));
    } else if constexpr (Branch<T>) {
      if constexpr (std::same_as<ContextOf<T>, Keys>) {
        if (is_record_of<T>(spec, path)) return build_branch<T>(spec.names, spec, path);
      }
      expect_type(spec, pytree::traits<T>::name, path);
      return build_branch<T>(context_in<T>(spec), spec, path);
    } else {
      require_constant<T>();
      expect_type(spec, constant_type, path);
      return from_attribute<T>(spec.context);
    }
  }

  template <Branch T>
  T build_branch(const ContextOf<T>& context, const pytree::Spec& spec, const Path& path) {
    if constexpr (TupleBranch<T>) {
      expect_children(spec, arity<T>, path);
      return [&]<std::size_t... I>(std::index_sequence<I...>) {
        // Braces evaluate left to right, which a call's arguments do not.
        [[maybe_unused]] std::tuple<ChildAt<T, I>...> children{
            build<ChildAt<T, I>>(spec.children[I], path.child(spec.names, I))...};
        return pytree::traits<T>::assemble(context, std::move(std::get<I>(children))...);
      }(std::make_index_sequence<arity<T>>{});
    } else {
      std::vector<ChildInRange<T>> children;
      children.reserve(spec.children.size());
      for (const pytree::Spec& child : spec.children) {
        children.push_back(build<ChildInRange<T>>(child, path.child(spec.names, std::ssize(children))));
      }
      return pytree::traits<T>::assemble(context, std::move(children));
    }
  }
};

}  // namespace detail

namespace pytree {

template <Backend B = Cpu>
struct Flattened {
  std::vector<AnyTensor<B>> leaves;
  Spec spec;
};

/// The tensors of `tree`, depth first, and the spec that puts them back. No elements are copied.
template <class T>
Flattened<detail::BackendOf<T>> flatten(const T& tree) {
  Flattened<detail::BackendOf<T>> flat;
  flat.spec = detail::flatten_into(tree, flat.leaves);
  return flat;
}

/// The structure of `tree`.
template <class T>
Spec spec(const T& tree) {
  return flatten(tree).spec;
}

/// The inverse of `flatten`. Throws if the spec is not a `T`'s, or the leaves do not make a valid `T`.
/// Offsets that came out of a batch are not read through again, so do not write to them: a batch is immutable.
template <class T>
T unflatten(const Spec& spec, std::span<const AnyTensor<detail::BackendOf<T>>> leaves) {
  if (spec.leaf_count() != std::ssize(leaves)) {
    detail::fail("unflatten", "expected ", spec.leaf_count(), " leaves, got ", leaves.size());
  }
  return detail::Unflatten<detail::BackendOf<T>>{{"unflatten"}, leaves}.template build<T>(spec, {});
}

}  // namespace pytree
}  // namespace jagrec
