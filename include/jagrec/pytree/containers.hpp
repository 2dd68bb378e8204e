#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <tuple>
#include <unordered_map>
#include <utility>
#include <variant>
#include <vector>

#include "jagrec/core/dict.hpp"
#include "jagrec/pytree/traits.hpp"

namespace jagrec {
namespace detail {

/// std::tuple, std::pair and std::array, which are interchangeable in a spec.
template <class Tuple>
struct TupleTraits {
  static constexpr std::string_view name = "tuple";
  static std::monostate context(const Tuple& /*tuple*/) { return {}; }

  static auto children(const Tuple& tuple) {
    return std::apply([](const auto&... item) { return std::tie(item...); }, tuple);
  }

  template <class... Items>
  static Tuple assemble(std::monostate /*context*/, Items... items) {
    return Tuple{std::move(items)...};
  }
};

/// Maps from strings. Their children go in sorted key order, whatever order the map keeps.
template <class Map>
struct MapTraits {
  using Value = typename Map::mapped_type;

  static constexpr std::string_view name = "dict";
  static Keys child_names(const Keys& keys) { return keys; }

  static Keys context(const Map& map) {
    std::vector<std::string> keys;
    keys.reserve(map.size());
    for (const auto& entry : map) keys.push_back(entry.first);
    std::sort(keys.begin(), keys.end());
    return {std::move(keys)};
  }

  static std::vector<Value> children(const Map& map) {
    std::vector<Value> values;
    for (const std::string& key : context(map)) values.push_back(map.at(key));
    return values;
  }

  static Map assemble(const Keys& keys, std::vector<Value> values) {
    const Dict<Value> dict(keys, std::move(values));
    Map map;
    for (const std::string& key : keys) map.emplace(key, dict[key]);
    return map;
  }
};

}  // namespace detail

namespace pytree {

template <class... Items>
struct traits<std::tuple<Items...>> : detail::TupleTraits<std::tuple<Items...>> {};

template <class First, class Second>
struct traits<std::pair<First, Second>> : detail::TupleTraits<std::pair<First, Second>> {};

template <class T, std::size_t Size>
struct traits<std::array<T, Size>> : detail::TupleTraits<std::array<T, Size>> {};

/// A vector of anything else, such as numbers, is one constant.
template <class T>
  requires detail::is_tree<T>
struct traits<std::vector<T>> {
  static constexpr std::string_view name = "list";
  static std::monostate context(const std::vector<T>& /*items*/) { return {}; }
  static std::span<const T> children(const std::vector<T>& items) { return items; }
  static std::vector<T> assemble(std::monostate /*context*/, std::vector<T> items) { return items; }
};

template <class T, class Compare>
struct traits<std::map<std::string, T, Compare>> : detail::MapTraits<std::map<std::string, T, Compare>> {};

template <class T>
struct traits<std::unordered_map<std::string, T>> : detail::MapTraits<std::unordered_map<std::string, T>> {};

template <class T>
struct traits<Dict<T>> {
  static constexpr std::string_view name = "dict";
  static const Keys& context(const Dict<T>& dict) { return dict.keys(); }
  static Keys child_names(const Keys& keys) { return keys; }
  static const std::vector<T>& children(const Dict<T>& dict) { return dict.values(); }
  static Dict<T> assemble(const Keys& keys, std::vector<T> values) { return {keys, std::move(values)}; }
};

}  // namespace pytree
}  // namespace jagrec
