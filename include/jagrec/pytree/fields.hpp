#pragma once

#include <algorithm>
#include <functional>
#include <initializer_list>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "jagrec/core/keys.hpp"

/// Makes an aggregate a pytree, or an op's attributes. Put it after the members and list them all, in order: a
/// forgotten one fails to compile. The struct cannot be local to a function.
///
///     template <class B>
///     struct Batch {
///       Tensor<float, B> dense;
///       KeyedJaggedTensor<std::int64_t, B> ids;
///       JAGREC_FIELDS(dense, ids)
///     };
// clang-format off
#define JAGREC_FIELDS(...)                                                                      \
  static constexpr const char* jagrec_field_names() { return #__VA_ARGS__; }                    \
  _Pragma("GCC diagnostic push") _Pragma("GCC diagnostic ignored \"-Wshadow\"")                 \
  /* The name is the error message, since g++ does not quote a macro from a system header. */   \
  auto jagrec_fields_must_list_every_member_in_order() const {                                  \
    { [[maybe_unused]] const auto& [__VA_ARGS__] = *this; } /* It must list every member. */    \
    return ::jagrec::detail::in_memory_order(__VA_ARGS__); /* The members, not the bindings. */ \
  }                                                                                             \
  auto jagrec_apply(const auto& jagrec_function) const {                                        \
    const auto& [__VA_ARGS__] = *this;                                                          \
    return jagrec_function(__VA_ARGS__);                                                        \
  }                                                                                             \
  _Pragma("GCC diagnostic pop")
// clang-format on

namespace jagrec::detail {

template <class T>
concept HasFields = requires { T::jagrec_field_names(); };

[[gnu::cold]] inline Keys split_field_names(std::string_view list) {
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
[[gnu::noinline]] const Keys& field_names() {
  static const Keys names = split_field_names(T::jagrec_field_names());
  return names;
}

template <class... Fields>
bool in_memory_order(const Fields&... fields) {
  const std::initializer_list<const void*> addresses{&fields...};
  return std::adjacent_find(addresses.begin(), addresses.end(), std::greater<>()) == addresses.end();
}

/// `function(members...)`. Throws if the members were listed out of order, which would swap their names.
template <HasFields T, class Function>
auto apply_to_fields(const T& value, const Function& function) {
  if (!value.jagrec_fields_must_list_every_member_in_order()) {
    fail("JAGREC_FIELDS", "expected the members in the order of their declaration, got ", field_names<T>());
  }
  return value.jagrec_apply(function);
}

}  // namespace jagrec::detail
