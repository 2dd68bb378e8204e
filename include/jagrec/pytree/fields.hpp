#pragma once

#include <array>
#include <string>
#include <string_view>
#include <tuple>
#include <utility>
#include <vector>

#include "jagrec/core/keys.hpp"

/// Makes an aggregate a pytree, or an op's attributes. Put it after the members and list them all, in order: a
/// forgotten one fails to compile.
///
///     template <class B>
///     struct Batch {
///       Tensor<float, B> dense;
///       KeyedJaggedTensor<std::int64_t, B> ids;
///       JAGREC_FIELDS(dense, ids)
///     };
// clang-format off
#define JAGREC_FIELDS(...)                                                           \
  static constexpr const char* jagrec_field_names() { return #__VA_ARGS__; }         \
  auto jagrec_fields() const { return ::std::tie(__VA_ARGS__); }                     \
  _Pragma("GCC diagnostic push") _Pragma("GCC diagnostic ignored \"-Wshadow\"")      \
  auto jagrec_members() const {                                                      \
    const auto& [__VA_ARGS__] = *this; /* JAGREC_FIELDS must list every member. */   \
    return ::std::tie(__VA_ARGS__);                                                  \
  }                                                                                  \
  _Pragma("GCC diagnostic pop")
// clang-format on

namespace jagrec::detail {

template <class T>
concept HasFields = requires { T::jagrec_field_names(); };

inline Keys split_field_names(std::string_view list) {
  std::vector<std::string> names(1);
  for (const char letter : list) {
    if (letter == ',') {
      names.emplace_back();
    } else if (letter != ' ') {
      names.back() += letter;
    }
  }
  return {std::move(names)};
}

template <HasFields T>
const Keys& field_names() {
  static const Keys names = split_field_names(T::jagrec_field_names());
  return names;
}

/// A tuple of references to the members. Throws if they were listed out of order, which would swap their names.
template <HasFields T>
auto fields_of(const T& value) {
  const auto addresses = [](const auto&... field) { return std::array<const void*, sizeof...(field)>{&field...}; };
  if (std::apply(addresses, value.jagrec_fields()) != std::apply(addresses, value.jagrec_members())) {
    fail("JAGREC_FIELDS", "expected the members in the order of their declaration, got ", field_names<T>());
  }
  return value.jagrec_members();
}

}  // namespace jagrec::detail
