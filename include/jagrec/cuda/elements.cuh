#pragma once

#include <cstddef>
#include <cstdint>

#include "jagrec/core/dtype.hpp"
#include "jagrec/cuda/status.cuh"
#include "jagrec/ops/cast.hpp"

// Elements whose type is known at run time. A branch that a whole warp takes costs little beside a load, and spares a
// kernel for each type.
namespace jagrec::detail::device {

inline constexpr Index vector_bytes = 16;

inline bool is_aligned(const void* address, Index bytes = vector_bytes) {
  return reinterpret_cast<std::uintptr_t>(address) % bytes == 0;
}

constexpr Index element_bytes(DType dtype) {
  if (dtype == DType::float32 || dtype == DType::int32) return 4;
  return dtype == DType::float64 || dtype == DType::int64 ? 8 : dtype == DType::uint8 ? 1 : 2;
}

/// The bytes of element `i`, in the low bits.
__device__ inline std::uint64_t load_bits(const void* from, Index i, Index bytes) {
  if (bytes == 8) return static_cast<const std::uint64_t*>(from)[i];
  if (bytes == 4) return static_cast<const std::uint32_t*>(from)[i];
  return bytes == 2 ? static_cast<const std::uint16_t*>(from)[i] : static_cast<const std::uint8_t*>(from)[i];
}

__device__ inline void store_bits(void* to, Index i, Index bytes, std::uint64_t bits) {
  if (bytes == 8) static_cast<std::uint64_t*>(to)[i] = bits;
  if (bytes == 4) static_cast<std::uint32_t*>(to)[i] = static_cast<std::uint32_t>(bits);
  if (bytes == 2) static_cast<std::uint16_t*>(to)[i] = static_cast<std::uint16_t>(bits);
  if (bytes == 1) static_cast<std::uint8_t*>(to)[i] = static_cast<std::uint8_t>(bits);
}

/// `dtype` is floating.
__device__ inline float load_float(const void* from, Index i, DType dtype) {
  if (dtype == DType::float32) return static_cast<const float*>(from)[i];
  if (dtype == DType::float16) return static_cast<const Float16*>(from)[i];
  if (dtype == DType::bfloat16) return static_cast<const BFloat16*>(from)[i];
  return static_cast<float>(static_cast<const double*>(from)[i]);
}

__device__ inline double load_double(const void* from, Index i, DType dtype) {
  return dtype == DType::float64 ? static_cast<const double*>(from)[i] : load_float(from, i, dtype);
}

/// Whether `convert` would make a finite element infinite.
__device__ inline bool overflows_at(const void* from, Index i, DType from_type, DType to_type) {
  if (!can_overflow(from_type, to_type)) return false;
  if (from_type == DType::float64) return overflows(static_cast<const double*>(from)[i], to_type);
  return overflows(load_float(from, i, from_type), to_type);
}

__device__ inline void store_float(void* to, Index i, DType dtype, float value) {
  if (dtype == DType::float32) static_cast<float*>(to)[i] = value;
  if (dtype == DType::float16) static_cast<Float16*>(to)[i] = Float16(value);
  if (dtype == DType::bfloat16) static_cast<BFloat16*>(to)[i] = BFloat16(value);
  if (dtype == DType::float64) static_cast<double*>(to)[i] = value;
}

/// Copies one element between types that are convertible. Two floating types meet at float, as in PyTorch.
__device__ inline void convert(const void* from, Index from_at, DType from_type, void* to, Index to_at, DType to_type) {
  if (from_type == to_type) {
    store_bits(to, to_at, element_bytes(to_type), load_bits(from, from_at, element_bytes(to_type)));
  } else if (to_type == DType::int64) {
    static_cast<Index*>(to)[to_at] = static_cast<const std::int32_t*>(from)[from_at];
  } else {
    store_float(to, to_at, to_type, load_float(from, from_at, from_type));
  }
}

}  // namespace jagrec::detail::device
