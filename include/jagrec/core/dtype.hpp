#pragma once

#include <array>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <ostream>
#include <string_view>

namespace jagrec {

/// The type of every size, position and offset.
using Index = std::int64_t;

/// An element type known at run time. `none` is the type of an absent tensor.
enum class DType : std::uint8_t { none, float32, float64, int32, int64, uint8 };

/// The name of each DType, in order.
constexpr auto enum_names(DType /*tag*/) {
  return std::to_array<std::string_view>({"none", "float32", "float64", "int32", "int64", "uint8"});
}

inline std::ostream& operator<<(std::ostream& out, DType dtype) {
  return out << enum_names(dtype)[static_cast<std::size_t>(dtype)];
}

/// Bytes in one element.
constexpr Index size_of(DType dtype) {
  constexpr std::array<Index, enum_names(DType{}).size()> sizes{0, 4, 8, 4, 8, 1};
  return sizes[static_cast<std::size_t>(dtype)];
}

/// The DType of a C++ type, or `none` if tensors cannot hold it.
template <class T>
inline constexpr DType dtype_of = std::same_as<T, float>          ? DType::float32
                                  : std::same_as<T, double>       ? DType::float64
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

/// Calls `body(Id{})` with the id type that `dtype` names, which is int32 or int64.
template <class Body>
decltype(auto) with_id_type(DType dtype, Body&& body) {
  return dtype == DType::int32 ? body(std::int32_t{}) : body(std::int64_t{});
}

}  // namespace detail
}  // namespace jagrec
