#pragma once

#include <cuda_fp16.h>

#include <cstddef>
#include <cstdint>

#include "jagrec/core/table_format.hpp"
#include "jagrec/cuda/elements.cuh"

// How a thread reads its piece of a table's row. A reader has the `count` of numbers in a piece, `load`s one without
// using it, so that several can be in flight, and `add`s it to as many sums. A piece of zero bits adds nothing.
namespace jagrec::detail::device {

struct Table {
  const std::byte* first;
  Index rows;
  Index width;
  Index row_bytes;
  DataType format;

  __device__ const std::byte* row(Index id) const { return first + id * row_bytes; }
};

inline Table table_of(const void* weight, Index rows, Index width, DataType format) {
  return {static_cast<const std::byte*>(weight), rows, width, row_bytes(format, width), format};
}

/// The Float16 in the low bits.
__device__ inline float widen_half(unsigned bits) {
  return __half2float(__ushort_as_half(static_cast<unsigned short>(bits)));
}

/// Any row, a number at a time.
struct NumberReader {
  static constexpr int count = 1;
  using Piece = float;

  __device__ static float load(const Table& table, Index id, Index column) {
    const std::byte* const row = table.row(id);
    if (table.format == DataType::fp32) return reinterpret_cast<const float*>(row)[column];
    if (table.format == DataType::fp16) return widen_half(reinterpret_cast<const std::uint16_t*>(row)[column]);
    if (table.format == DataType::bf16) return reinterpret_cast<const BFloat16*>(row)[column];
    const auto code = static_cast<float>(table.format == DataType::int4
                                             ? static_cast<unsigned>(row[column / 2]) >> (column % 2 * 4) & 15U
                                             : static_cast<unsigned>(row[column]));
    const unsigned last = unaligned_word(row + table.row_bytes - 4);
    if (table.format != DataType::int8_fp32_scale) return code * widen_half(last) + widen_half(last >> 16U);
    return code * __uint_as_float(unaligned_word(row + table.row_bytes - 8)) + __uint_as_float(last);
  }

  template <class Sum>
  __device__ static void add(float piece, float weight, Sum* sums) {
    *sums += weight * piece;
  }

 private:
  __device__ static unsigned unaligned_word(const std::byte* from) {
    unsigned word = 0;
    for (unsigned i = 0; i < 4; ++i) word |= static_cast<unsigned>(from[i]) << (8 * i);
    return word;
  }
};

/// Floating rows, 16 bytes at a time.
template <DataType Format>
struct FloatReader {
  static constexpr int count = Format == DataType::fp32 ? 4 : 8;
  using Piece = uint4;

  __device__ static uint4 load(const Table& table, Index id, Index column) {
    return __ldg(reinterpret_cast<const uint4*>(table.row(id) + column * (vector_bytes / count)));
  }

  template <class Sum>
  __device__ static void add(uint4 piece, float weight, Sum* sums) {
    const unsigned words[]{piece.x, piece.y, piece.z, piece.w};
#pragma unroll
    for (int i = 0; i < count; ++i) sums[i] += weight * number(words[i * 4 / count], i % 2 == 1);
  }

 private:
  __device__ static float number(unsigned word, bool is_high) {
    if constexpr (Format == DataType::fp16) return widen_half(is_high ? word >> 16U : word);
    if constexpr (Format == DataType::bf16) word = is_high ? word & 0xFFFF'0000U : word << 16U;
    return __uint_as_float(word);
  }
};

/// Quantized rows, 4 bytes at a time: the scale and bias at each row's end leave the next aligned to no more.
template <DataType Format>
struct CodeReader {
  static constexpr int count = Format == DataType::int4 ? 8 : 4;
  static constexpr bool has_float_scale = Format == DataType::int8_fp32_scale;

  struct Piece {
    unsigned codes;
    unsigned scale;  // Or, of 16 bits each, the scale and the bias.
    unsigned bias;
  };

  __device__ static Piece load(const Table& table, Index id, Index column) {
    const auto* const codes = reinterpret_cast<const unsigned*>(table.row(id) + column / (count / 4));
    const auto* const end = reinterpret_cast<const unsigned*>(table.row(id) + table.row_bytes);
    return {__ldg(codes), __ldg(end - (has_float_scale ? 2 : 1)), has_float_scale ? __ldg(end - 1) : 0};
  }

  template <class Sum>
  __device__ static void add(const Piece& piece, float weight, Sum* sums) {
    constexpr unsigned bits = 32 / count;
    const float scale = weight * (has_float_scale ? __uint_as_float(piece.scale) : widen_half(piece.scale));
    const float bias = weight * (has_float_scale ? __uint_as_float(piece.bias) : widen_half(piece.scale >> 16U));
#pragma unroll
    for (unsigned i = 0; i < count; ++i) {
      sums[i] += static_cast<float>(piece.codes >> (i * bits) & ((1U << bits) - 1)) * scale + bias;
    }
  }
};

/// The `count` of the widest reader that can read a table.
inline int numbers_per_piece(const Table& table) {
  const Index bytes = is_quantized(table.format) ? 4 : vector_bytes;
  const Index count = bytes * 8 / bits_per_number(table.format);
  return table.width % count == 0 && is_aligned(table.first, bytes) ? static_cast<int>(count) : 1;
}

}  // namespace jagrec::detail::device
