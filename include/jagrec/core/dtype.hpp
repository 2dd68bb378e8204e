#pragma once

#include <array>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <string_view>

#include "jagrec/core/half.hpp"
#include "jagrec/core/named_enum.hpp"

namespace jagrec {

/// The type of every size, position and offset.
using Index = std::int64_t;

/// An element type known at run time. `none` is the type of an absent tensor.
enum class DType : std::uint8_t { none, float32, float64, float16, bfloat16, int32, int64, uint8 };

/// The name of each DType, in order.
constexpr auto enum_names(DType /*tag*/) {
  return std::to_array<std::string_view>(
      {"none", "float32", "float64", "float16", "bfloat16", "int32", "int64", "uint8"});
}

/// Bytes in one element.
constexpr Index size_of(DType dtype) {
  constexpr std::array<Index, enum_names(DType{}).size()> sizes{0, 4, 8, 2, 2, 4, 8, 1};
  return sizes[static_cast<std::size_t>(dtype)];
}

/// The DType of a C++ type, or `none` if tensors cannot hold it.
template <class T>
inline constexpr DType dtype_of = std::same_as<T, float>          ? DType::float32
                                  : std::same_as<T, double>       ? DType::float64
                                  : std::same_as<T, Float16>      ? DType::float16
                                  : std::same_as<T, BFloat16>     ? DType::bfloat16
                                  : std::same_as<T, std::int32_t> ? DType::int32
                                  : std::same_as<T, std::int64_t> ? DType::int64
                                  : std::same_as<T, std::uint8_t> ? DType::uint8
                                                                  : DType::none;

/// A type that tensors can hold.
template <class T>
concept Element = dtype_of<T> != DType::none;

/// A type that can index an embedding table.
template <class T>
concept IdType = std::same_as<T, std::int32_t> || std::same_as<T, std::int64_t>;

namespace detail {

constexpr bool is_floating(DType dtype) { return dtype >= DType::float32 && dtype <= DType::bfloat16; }

/// The least float that becomes infinite as `to`: halfway from that type's greatest number to the next power of two.
constexpr float least_overflowing(DType to) {
  return to == DType::float16 ? 65520 : to == DType::bfloat16 ? 0x1.FFp127F : std::numeric_limits<float>::infinity();
}

/// Whether a finite number becomes infinite, through float, as the floating type `to`, which is not float64.
template <class From>
constexpr bool overflows(From value, DType to) {
  constexpr float infinity = std::numeric_limits<float>::infinity();
  const auto narrowed = static_cast<float>(value);
  const float limit = least_overflowing(to);
  return (narrowed >= limit || narrowed <= -limit) && value != infinity && value != -infinity;
}

/// Calls `body(T{})` with the floating type that `dtype` names.
template <class Body>
decltype(auto) with_floating_type(DType dtype, Body&& body) {
  if (dtype == DType::float16) return body(Float16{});
  if (dtype == DType::bfloat16) return body(BFloat16{});
  return dtype == DType::float64 ? body(double{}) : body(float{});
}

/// Calls `body(Id{})` with the id type that `dtype` names, which is int32 or int64.
template <class Body>
decltype(auto) with_id_type(DType dtype, Body&& body) {
  return dtype == DType::int32 ? body(std::int32_t{}) : body(std::int64_t{});
}

/// Calls `body(T{})` with the element type that `dtype` names, which is not `none`.
template <class Body>
decltype(auto) with_element_type(DType dtype, Body&& body) {
  if (is_floating(dtype)) return with_floating_type(dtype, body);
  return dtype == DType::uint8 ? body(std::uint8_t{}) : with_id_type(dtype, body);
}

}  // namespace detail

/// float, double, Float16 or BFloat16.
template <class T>
concept Floating = detail::is_floating(dtype_of<T>);

}  // namespace jagrec
