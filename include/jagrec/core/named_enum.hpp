#pragma once

#include <cstddef>
#include <ostream>
#include <type_traits>

namespace jagrec {
namespace detail {

/// An enum with an `enum_names` overload, which lists its values' names in order.
template <class T>
concept NamedEnum = std::is_enum_v<T> && requires { enum_names(T{}); };

template <NamedEnum T>
constexpr bool is_named(T value) {
  return static_cast<std::size_t>(value) < enum_names(value).size();
}

}  // namespace detail

template <detail::NamedEnum T>
std::ostream& operator<<(std::ostream& out, T value) {
  const auto number = static_cast<std::size_t>(value);
  return detail::is_named(value) ? out << enum_names(value)[number] : out << number;
}

}  // namespace jagrec
