#pragma once

#include <concepts>
#include <cstddef>
#include <optional>
#include <string_view>
#include <tuple>
#include <type_traits>
#include <utility>
#include <variant>

#include "jagrec/core/tensor.hpp"
#include "jagrec/pytree/attribute_codec.hpp"
#include "jagrec/pytree/fields.hpp"

namespace jagrec {
namespace pytree {

/// Says how to take a `T` apart and put it together. JAGREC_FIELDS writes this for an aggregate; any other class
/// specialises it with these static members:
///
///     name                             what a spec calls the type
///     context(const T&)                a plain value: all that is not a child
///     children(const T&)               a std::tuple of children, or a sized range of them
///     assemble(context, children...)   the T again; a range of children comes as one std::vector
///     child_names(context)             optional: Keys that name the children in paths
///     conform(const T&, context)       optional: the same data under another context, such as another key order
///
/// Tensors are the leaves, a std::optional is its value or nothing, and whatever has no traits is a constant.
template <class T>
struct traits {};

template <detail::HasFields T>
struct traits<T> {
  static constexpr std::string_view name = "struct";
  static const Keys& context(const T& /*value*/) { return detail::field_names<T>(); }
  static Keys child_names(const Keys& fields) { return fields; }
  static auto children(const T& value) {
    return detail::apply_to_fields(value, [](const auto&... field) { return std::tie(field...); });
  }

  template <class... Fields>
  static T assemble(const Keys& names, Fields... fields) {
    if (names != detail::field_names<T>()) {
      detail::fail("unflatten", "expected the fields ", detail::field_names<T>(), ", got ", names);
    }
    return T{std::move(fields)...};
  }
};

}  // namespace pytree

namespace detail {

template <class T>
concept TensorLeaf = std::derived_from<T, AnyTensor<typename T::BackendType>>;

template <class T>
concept Branch = requires { pytree::traits<T>::name; };

template <class T>
inline constexpr bool is_tree = TensorLeaf<T> || Branch<T>;
template <class T>
inline constexpr bool is_tree<std::optional<T>> = is_tree<T>;

template <class T>
concept OptionalTree = is_instance<T, std::optional> && is_tree<T>;

template <Branch T>
using ContextOf = std::remove_cvref_t<decltype(pytree::traits<T>::context(std::declval<const T&>()))>;

template <Branch T>
using ChildrenOf = std::remove_cvref_t<decltype(pytree::traits<T>::children(std::declval<const T&>()))>;

template <class T>
concept TupleBranch = Branch<T> && is_instance<ChildrenOf<T>, std::tuple>;

template <TupleBranch T>
inline constexpr std::size_t arity = std::tuple_size_v<ChildrenOf<T>>;

template <TupleBranch T, std::size_t I>
using ChildAt = std::remove_cvref_t<std::tuple_element_t<I, ChildrenOf<T>>>;

template <Branch T>
using ChildInRange = std::remove_cvref_t<decltype(*std::begin(std::declval<const ChildrenOf<T>&>()))>;

template <Branch T>
Keys child_names_of(const ContextOf<T>& context) {
  if constexpr (requires { pytree::traits<T>::child_names(context); }) {
    return pytree::traits<T>::child_names(context);
  } else {
    return {};
  }
}

/// Calls `visit(position, child)` for each child, in order, and returns how many there are.
template <Branch T, class Visit>
Index for_each_child(const T& branch, const Visit& visit) {
  Index position = 0;
  if constexpr (TupleBranch<T>) {
    std::apply([&](const auto&... child) { (visit(position++, child), ...); }, pytree::traits<T>::children(branch));
  } else {
    for (const auto& child : pytree::traits<T>::children(branch)) visit(position++, child);
  }
  return position;
}

template <class... Backends>
struct CommonBackend : std::type_identity<void> {};
template <class First, class... Rest>
struct CommonBackend<First, Rest...> {
  using Others = typename CommonBackend<Rest...>::type;
  static_assert(std::is_void_v<First> || std::is_void_v<Others> || std::same_as<First, Others>,
                "this pytree mixes backends: give all its members the same B");
  using type = std::conditional_t<std::is_void_v<First>, Others, First>;
};

/// The backend of a tree's tensors, or void if it can hold none.
template <class T>
constexpr auto find_backend() {
  if constexpr (TensorLeaf<T>) {
    return std::type_identity<typename T::BackendType>{};
  } else if constexpr (OptionalTree<T>) {
    return find_backend<typename T::value_type>();
  } else if constexpr (TupleBranch<T>) {
    return []<std::size_t... I>(std::index_sequence<I...>) {
      return CommonBackend<typename decltype(find_backend<ChildAt<T, I>>())::type...>{};
    }(std::make_index_sequence<arity<T>>{});
  } else if constexpr (Branch<T>) {
    return find_backend<ChildInRange<T>>();
  } else {
    return std::type_identity<void>{};
  }
}

template <class T, class Found = typename decltype(find_backend<T>())::type>
using BackendOf = std::conditional_t<std::is_void_v<Found>, Cpu, Found>;

template <class T, class To>
struct Rebind : std::type_identity<T> {};
template <Backend B, class To>
struct Rebind<B, To> : std::type_identity<To> {};
template <template <class...> class Template, class... Arguments, class To>
  requires(!Backend<Template<Arguments...>>)
struct Rebind<Template<Arguments...>, To> : std::type_identity<Template<typename Rebind<Arguments, To>::type...>> {};
template <template <class, auto, auto...> class Template, class First, auto Size, auto... Sizes, class To>
struct Rebind<Template<First, Size, Sizes...>, To>
    : std::type_identity<Template<typename Rebind<First, To>::type, Size, Sizes...>> {};

/// `T` with every backend among its template arguments replaced by `To`.
template <class T, class To>
using Rebound = typename Rebind<T, To>::type;

struct OtherBackend {
  using EagerBackend = Cpu;
};

/// Stops the compilation of a walk that would take a type with a backend for a constant, and so miss its tensors.
template <class T>
constexpr void require_constant() {
  static_assert(std::same_as<Rebound<T, OtherBackend>, T>,
                "this type has a backend but is not a pytree: list its members with JAGREC_FIELDS");
}

}  // namespace detail
}  // namespace jagrec
