#pragma once

#include <array>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <string_view>
#include <type_traits>

#include "jagrec/core/error.hpp"
#include "jagrec/core/half.hpp"
#include "jagrec/core/named_enum.hpp"

namespace jagrec {

/// The type of every size, position and offset.
using Index = std::int64_t;

/// An element type known at run time. `none` is the type of an absent tensor.
enum class DType : std::uint8_t { none, float32, float64, float16, bfloat16, int32, int64, uint8, int8, boolean };

/// The one list of element types: each DType but `none`, in order, with its C++ type, name and name in safetensors.
#define JAGREC_ELEMENT_TYPES(ROW)             \
  ROW(float32, float, "float32", "F32")       \
  ROW(float64, double, "float64", "F64")      \
  ROW(float16, Float16, "float16", "F16")     \
  ROW(bfloat16, BFloat16, "bfloat16", "BF16") \
  ROW(int32, std::int32_t, "int32", "I32")    \
  ROW(int64, std::int64_t, "int64", "I64")    \
  ROW(uint8, std::uint8_t, "uint8", "U8")     \
  ROW(int8, std::int8_t, "int8", "I8")        \
  ROW(boolean, bool, "bool", "BOOL")

/// The name of each DType, in order.
constexpr auto enum_names(DType /*tag*/) {
#define JAGREC_ROW(dtype, Type, name, ...) name,
  return std::to_array<std::string_view>({"none", JAGREC_ELEMENT_TYPES(JAGREC_ROW)});
#undef JAGREC_ROW
}

/// Bytes in one element.
constexpr Index size_of(DType dtype) {
  // Not an array, which a GPU would keep in local memory.
#define JAGREC_ROW(listed, Type, ...) \
  if (dtype == DType::listed) return sizeof(Type);
  JAGREC_ELEMENT_TYPES(JAGREC_ROW)
#undef JAGREC_ROW
  return 0;
}

/// The DType of a C++ type, or `none` if tensors cannot hold it.
template <class T>
inline constexpr DType dtype_of = DType::none;

#define JAGREC_ROW(dtype, Type, ...) \
  template <>                        \
  inline constexpr DType dtype_of<Type> = DType::dtype;
JAGREC_ELEMENT_TYPES(JAGREC_ROW)
#undef JAGREC_ROW

/// A type that tensors can hold.
template <class T>
concept Element = dtype_of<T> != DType::none;

/// A type that can index an embedding table.
template <class T>
concept IdType = std::same_as<T, std::int32_t> || std::same_as<T, std::int64_t>;

namespace detail {

constexpr bool is_floating(DType dtype) { return dtype >= DType::float32 && dtype <= DType::bfloat16; }

/// Bool is not among them.
constexpr bool is_integer(DType dtype) { return dtype >= DType::int32 && dtype <= DType::int8; }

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

/// Calls `body(T{})` with the element type that `dtype` names.
template <class Body>
decltype(auto) with_element_type(DType dtype, Body&& body) {
  switch (dtype) {
#define JAGREC_ROW(dtype, Type, ...) \
  case DType::dtype:                 \
    return body(std::type_identity_t<Type>{});
    JAGREC_ELEMENT_TYPES(JAGREC_ROW)
#undef JAGREC_ROW
    case DType::none:
      break;
  }
  fail("Tensor", "expected an element type, got ", dtype);
}

}  // namespace detail

/// float, double, Float16 or BFloat16.
template <class T>
concept Floating = detail::is_floating(dtype_of<T>);

}  // namespace jagrec
