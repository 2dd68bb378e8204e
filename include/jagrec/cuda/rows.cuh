#pragma once

#include <cuda_fp16.h>

#include <cstddef>
#include <cstdint>

#include "jagrec/core/table_format.hpp"
#include "jagrec/cuda/elements.cuh"

// How a thread reads its piece of a table's rows. A reader is made for a column, and has the `count` of numbers in a
// piece. It `load`s one without using it, so that several can be in flight, and `add`s it to its sums. A piece of zero
// bits adds nothing. `Number` holds the number of any row or column.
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

template <int Count>
struct PieceSums {
  float numbers[Count]{};
  float shared = 0;  // A term of every number.

  __device__ float operator[](int i) const { return numbers[i] + shared; }
};

/// Any row, a number at a time.
struct NumberReader {
  static constexpr int count = 1;
  using Number = Index;
  using Piece = float;

  const Table& table;
  Index column;

  __device__ NumberReader(const Table& source, Index at) : table(source), column(at) {}

  __device__ float load(Index id) const {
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

  __device__ static void add(float piece, float weight, PieceSums<1>& sums) { sums.numbers[0] += weight * piece; }

 private:
  __device__ static unsigned unaligned_word(const std::byte* from) {
    unsigned word = 0;
    for (unsigned i = 0; i < 4; ++i) word |= static_cast<unsigned>(from[i]) << (8 * i);
    return word;
  }
};

/// One byte of each row, of a table whose sizes fit in 32 bits. An address then takes one instruction.
struct ByteOfRows {
  const std::byte* first;
  unsigned row_bytes;

  __device__ ByteOfRows(const Table& table, Index byte)
      : first(table.first + byte), row_bytes(static_cast<unsigned>(table.row_bytes)) {}

  template <class T>
  __device__ const T* in_row(std::int32_t id) const {
    return reinterpret_cast<const T*>(first + std::uint64_t{static_cast<unsigned>(id)} * row_bytes);
  }
};

/// Floating rows, 16 bytes at a time.
template <DataType Format>
struct FloatReader {
  static constexpr int count = Format == DataType::fp32 ? 4 : 8;
  using Number = std::int32_t;
  using Piece = uint4;

  ByteOfRows start;

  __device__ FloatReader(const Table& table, Number column) : start(table, column * (vector_bytes / count)) {}

  __device__ uint4 load(Number id) const { return __ldg(start.in_row<uint4>(id)); }

  __device__ static void add(uint4 piece, float weight, PieceSums<count>& sums) {
    const unsigned words[]{piece.x, piece.y, piece.z, piece.w};
#pragma unroll
    for (int i = 0; i < count; ++i) sums.numbers[i] += weight * number(words[i * 4 / count], i % 2 == 1);
  }

 private:
  __device__ static float number(unsigned word, bool is_high) {
    if constexpr (Format == DataType::fp16) return widen_half(is_high ? word >> 16U : word);
    if constexpr (Format == DataType::bf16) word = is_high ? word & 0xFFFF'0000U : word << 16U;
    return __uint_as_float(word);
  }
};

/// Quantized rows, in words of 4 bytes: the scale and bias at each row's end leave the next aligned to no more. An int8
/// row may end in the middle of a piece, whose other half is then its scale, and means nothing.
template <DataType Format>
struct CodeReader {
  static constexpr int count = 8;
  static constexpr int bits = Format == DataType::int4 ? 4 : 8;
  static constexpr bool has_float_scale = Format == DataType::int8_fp32_scale;
  using Number = std::int32_t;

  struct Piece {
    unsigned codes[2];
    unsigned scale;  // Or, of 16 bits each, the scale and the bias.
    unsigned bias;
  };

  ByteOfRows start;
  ByteOfRows past_end;

  __device__ CodeReader(const Table& table, Number column)
      : start(table, column / (8 / bits)), past_end(table, table.row_bytes) {}

  __device__ Piece load(Number id) const {
    const auto* const codes = start.in_row<unsigned>(id);
    const auto* const end = past_end.in_row<unsigned>(id);
    return {{__ldg(codes), bits == 8 ? __ldg(codes + 1) : 0},
            __ldg(end - (has_float_scale ? 2 : 1)),
            has_float_scale ? __ldg(end - 1) : 0};
  }

  /// Codes count from the middle of their range, so that their sum does not cancel that of the biases.
  __device__ static void add(const Piece& piece, float weight, PieceSums<count>& sums) {
    constexpr float middle = 1 << (bits - 1);
    const float scale = has_float_scale ? __uint_as_float(piece.scale) : widen_half(piece.scale);
    const float bias = has_float_scale ? __uint_as_float(piece.bias) : widen_half(piece.scale >> 16U);
    sums.shared += weight * (bias + middle * scale);
#pragma unroll
    for (int i = 0; i < count; ++i) sums.numbers[i] += (lifted_code(piece, i) - (0x1p23F + middle)) * (weight * scale);
  }

 private:
  /// 2^23 plus a code, which then is the float's last byte. A conversion would take four times as long.
  __device__ static float lifted_code(const Piece& piece, int i) {
    const unsigned bytes = bits == 8 ? piece.codes[i / 4] : piece.codes[0] >> (i % 2 * 4) & 0x0F0F'0F0FU;
    return __uint_as_float(__byte_perm(bytes, __float_as_uint(0x1p23F), 0x7440 + (bits == 8 ? i % 4 : i / 2)));
  }
};

/// Whether the reader of a table's format can read it. Otherwise a NumberReader must.
inline bool has_whole_pieces(const Table& table) {
  const Index bytes = is_quantized(table.format) ? 4 : vector_bytes;
  return table.width * bits_per_number(table.format) % (8 * bytes) == 0 && is_aligned(table.first, bytes) &&
         table.rows <= INT32_MAX && table.row_bytes <= INT32_MAX / 4;
}

}  // namespace jagrec::detail::device
