#pragma once

#include <cstdint>

#include "jagrec/formats/convert.hpp"

// Elements whose type is known at run time, for kernels of both backends. The branch is the same for every element, so
// it costs little beside the load, and spares a kernel for each type.
namespace jagrec::detail {

/// The bytes of element `i`, in the low bits.
JAGREC_HOST_DEVICE inline std::uint64_t load_bits(const void* from, Index i, Index bytes) {
  if (bytes == 8) return static_cast<const std::uint64_t*>(from)[i];
  if (bytes == 4) return static_cast<const std::uint32_t*>(from)[i];
  return bytes == 2 ? static_cast<const std::uint16_t*>(from)[i] : static_cast<const std::uint8_t*>(from)[i];
}

JAGREC_HOST_DEVICE inline void store_bits(void* to, Index i, Index bytes, std::uint64_t bits) {
  if (bytes == 8) static_cast<std::uint64_t*>(to)[i] = bits;
  if (bytes == 4) static_cast<std::uint32_t*>(to)[i] = static_cast<std::uint32_t>(bits);
  if (bytes == 2) static_cast<std::uint16_t*>(to)[i] = static_cast<std::uint16_t>(bits);
  if (bytes == 1) static_cast<std::uint8_t*>(to)[i] = static_cast<std::uint8_t>(bits);
}

/// `dtype` is an integer type or bool. A bool is read as a byte, since a file or a caller may have put any there.
JAGREC_HOST_DEVICE inline Index load_integer(const void* from, Index i, DType dtype) {
  if (dtype == DType::int64) return static_cast<const Index*>(from)[i];
  if (dtype == DType::int32) return static_cast<const std::int32_t*>(from)[i];
  if (dtype == DType::int8) return static_cast<const std::int8_t*>(from)[i];
  const std::uint8_t byte = static_cast<const std::uint8_t*>(from)[i];
  return dtype == DType::boolean && byte != 0 ? 1 : byte;
}

/// A value that the type cannot hold wraps around, or as a bool is true.
JAGREC_HOST_DEVICE inline void store_integer(void* to, Index i, DType dtype, Index value) {
  store_bits(to, i, size_of(dtype), static_cast<std::uint64_t>(dtype == DType::boolean && value != 0 ? 1 : value));
}

JAGREC_HOST_DEVICE inline float load_float(const void* from, Index i, DType dtype) {
  if (dtype == DType::float32) return static_cast<const float*>(from)[i];
  if (dtype == DType::float16) return static_cast<const Float16*>(from)[i];
  if (dtype == DType::bfloat16) return static_cast<const BFloat16*>(from)[i];
  if (dtype == DType::float64) return static_cast<float>(static_cast<const double*>(from)[i]);
  return static_cast<float>(load_integer(from, i, dtype));
}

JAGREC_HOST_DEVICE inline double load_double(const void* from, Index i, DType dtype) {
  if (dtype == DType::float64) return static_cast<const double*>(from)[i];
  return is_floating(dtype) ? load_float(from, i, dtype) : static_cast<double>(load_integer(from, i, dtype));
}

/// `dtype` is floating.
JAGREC_HOST_DEVICE inline void store_float(void* to, Index i, DType dtype, float value) {
  if (dtype == DType::float32) static_cast<float*>(to)[i] = value;
  if (dtype == DType::float16) static_cast<Float16*>(to)[i] = Float16(value);
  if (dtype == DType::bfloat16) static_cast<BFloat16*>(to)[i] = BFloat16(value);
  if (dtype == DType::float64) static_cast<double*>(to)[i] = value;
}

/// Whether the integer type or bool `dtype` has this value.
constexpr bool holds_integer(DType dtype, Index value) {
  if (dtype == DType::int32) return value == static_cast<std::int32_t>(value);
  if (dtype == DType::int8) return value >= -128 && value <= 127;
  return dtype == DType::int64 || (value >= 0 && value <= (dtype == DType::uint8 ? 255 : 1));
}

/// Whether the element is lost as `to_type`: a finite number that becomes infinite, or one that no integer there is.
JAGREC_HOST_DEVICE inline bool overflows_at(const void* from, Index i, DType from_type, DType to_type) {
  if (from_type == to_type || to_type == DType::boolean || to_type == DType::float64) return false;
  if (is_floating(to_type)) {
    if (from_type == DType::float64) return overflows(static_cast<const double*>(from)[i], to_type);
    return overflows(load_float(from, i, from_type), to_type);
  }
  if (!is_floating(from_type)) return !holds_integer(to_type, load_integer(from, i, from_type));
  const double value = load_double(from, i, from_type);
  const bool fits_int64 = value >= -0x1p63 && value < 0x1p63;  // False for NaN.
  return !fits_int64 || !holds_integer(to_type, static_cast<Index>(value));
}

/// Copies one element to any type, as PyTorch does: two floating types meet at float, a float is cut toward zero to
/// make an integer, and whatever is not zero is true. A float that `overflows_at` an integer type gives 0.
JAGREC_HOST_DEVICE inline void convert_element(const void* from, Index from_at, DType from_type, void* to, Index to_at,
                                               DType to_type) {
  if (from_type == to_type) {
    store_bits(to, to_at, size_of(to_type), load_bits(from, from_at, size_of(to_type)));
  } else if (to_type == DType::float64) {
    static_cast<double*>(to)[to_at] = load_double(from, from_at, from_type);
  } else if (is_floating(to_type)) {
    store_float(to, to_at, to_type, load_float(from, from_at, from_type));
  } else if (!is_floating(from_type)) {
    store_integer(to, to_at, to_type, load_integer(from, from_at, from_type));
  } else if (to_type == DType::boolean) {
    store_integer(to, to_at, to_type, load_double(from, from_at, from_type) != 0 ? 1 : 0);
  } else {
    const bool is_lost = overflows_at(from, from_at, from_type, to_type);
    store_integer(to, to_at, to_type, is_lost ? 0 : static_cast<Index>(load_double(from, from_at, from_type)));
  }
}

}  // namespace jagrec::detail
