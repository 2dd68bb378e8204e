#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string_view>

#include "jagrec/core/shape.hpp"

namespace jagrec {

/// How an embedding table stores each row of D numbers. Lookups give float whichever it is. A quantized row's numbers
/// are code · scale + bias, in FBGEMM's fused row-wise layouts.
enum class DataType : std::uint8_t {
  fp32,
  fp16,
  bf16,
  int8,             ///< D codes, a Float16 scale, a Float16 bias: the numbers of TorchRec's INT8 tables.
  int8_fp32_scale,  ///< D codes, a float scale, a float bias: FBGEMM's fused 8-bit rows.
  int4              ///< ⌈D/2⌉ bytes of codes, the earlier in the low bits, then a Float16 scale and a Float16 bias.
};

/// TorchRec's name for a table's format is easy to take for DType, a tensor's element type. This one is not.
using TableFormat = DataType;

/// The name of each DataType, in order.
constexpr auto enum_names(DataType /*tag*/) {
  return std::to_array<std::string_view>({"fp32", "fp16", "bf16", "int8", "int8_fp32_scale", "int4"});
}

namespace detail {

constexpr bool is_row(Index id, Index rows) {
  return static_cast<std::uint64_t>(id) < static_cast<std::uint64_t>(rows);
}

/// `value`, brought into [low, high].
constexpr Index within(Index value, Index low, Index high) { return value < low ? low : value > high ? high : value; }

constexpr bool is_quantized(DataType format) { return format >= DataType::int8; }

/// The most ids of a bag that the CPU sums in float. It is fewer for quantized rows, since it sums their codes
/// and biases apart, which saves an addition for each vector, and those sums cancel.
constexpr Index longest_short_bag(DataType format) { return is_quantized(format) ? 128 : 1024; }

constexpr Index bits_per_number(DataType format) {
  return std::array{32, 16, 16, 8, 8, 4}[static_cast<std::size_t>(format)];
}

/// The bytes that hold `count` numbers of a row. A quantized row's scale and bias follow those of its last.
constexpr Index number_bytes(DataType format, Index count) { return (count * bits_per_number(format) + 7) / 8; }

constexpr Index row_bytes(DataType format, Index width) {
  return number_bytes(format, width) + (!is_quantized(format) ? 0 : format == DataType::int8_fp32_scale ? 8 : 4);
}

/// The greatest magnitude that a row may be given: beyond it a number, a scale or a bias could overflow.
constexpr float greatest_encodable(DataType format) {
  return format == DataType::fp16 || format == DataType::int8 || format == DataType::int4 ? greatest_float16 : 1e38F;
}

constexpr DType storage_dtype(DataType format) {
  if (is_quantized(format)) return DType::uint8;
  return std::array{DType::float32, DType::float16, DType::bfloat16}[static_cast<std::size_t>(format)];
}

/// The type of a table's weight: a matrix of floats, or of bytes if it is quantized.
inline TensorType storage_type(DataType format, Index rows, Index width) {
  const Shape numbers{rows, width};  // Throws for a width whose bytes could overflow.
  return {storage_dtype(format), is_quantized(format) ? Shape{rows, row_bytes(format, width)} : numbers};
}

}  // namespace detail
}  // namespace jagrec
