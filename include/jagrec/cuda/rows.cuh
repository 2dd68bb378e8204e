#pragma once

#include <cuda_fp16.h>

#include <cstddef>
#include <cstdint>

#include "jagrec/core/table_format.hpp"
#include "jagrec/cuda/elements.cuh"

// How a thread reads its piece of a table's rows. A piece has `count` numbers, in runs of `run` columns. A reader is
// made for the columns of those runs. It `load`s a piece without using it, so that several can be in flight, and `add`s
// it to its sums. `Number` holds the number of any row or column.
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

/// The first column of each run of a thread's piece. A group's lanes take runs in turn, so that its loads and stores
/// coalesce. With 2 lanes and runs of 4:
///
///     columns   0-3  4-7  8-11  12-15 ...
///     lane       0    1    0      1
template <class Number>
struct RunColumns {
  Number first;
  Number step;

  __device__ Number operator[](int run) const { return first + run * step; }
};

template <int Count>
struct PieceSums {
  float numbers[Count]{};
  float shared = 0;  // A term of every number.

  __device__ float operator[](int i) const { return numbers[i] + shared; }
};

/// A run past the end of a row reads the row's last run, and its sums mean nothing.
template <class Number>
__device__ Number run_inside(const Table& table, Number column, int run) {
  const Number last = static_cast<Number>(table.width) - run;
  return column < last ? column : last;
}

/// Any row, a number at a time.
struct NumberReader {
  static constexpr int count = 1;
  static constexpr int run = 1;
  using Number = Index;
  using Piece = float;

  const Table& table;
  Index column;

  __device__ NumberReader(const Table& source, Index at) : table(source), column(at) {}
  __device__ NumberReader(const Table& source, RunColumns<Index> columns)
      : NumberReader(source, run_inside(source, columns[0], run)) {}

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

/// The address `count` steps after `first`, in one instruction. Left to itself, the compiler takes three or four.
template <class T>
__device__ const T* steps_after(const void* first, unsigned count, unsigned step_bytes) {
#ifdef __CUDA_ARCH__
  const T* address;
  asm("mad.wide.u32 %0, %1, %2, %3;" : "=l"(address) : "r"(count), "r"(step_bytes), "l"(first));
  return address;
#else
  // NOLINTNEXTLINE(performance-no-int-to-ptr): an address that is never read may lie outside its array.
  return reinterpret_cast<const T*>(reinterpret_cast<std::uintptr_t>(first) + std::uint64_t{count} * step_bytes);
#endif
}

/// One byte of each row, of a table whose sizes fit in 32 bits.
struct ByteOfRows {
  const std::byte* first;
  unsigned row_bytes;

  ByteOfRows() = default;
  __device__ ByteOfRows(const Table& table, unsigned byte)
      : first(table.first + byte), row_bytes(static_cast<unsigned>(table.row_bytes)) {}

  template <class T>
  __device__ const T* in_row(std::int32_t id) const {
    return steps_after<T>(first, id, row_bytes);
  }
};

/// Floating rows, 16 bytes at a time.
template <DataType Format>
struct FloatReader {
  static constexpr int count = Format == DataType::fp32 ? 4 : 8;
  static constexpr int run = count;
  using Number = std::int32_t;
  using Piece = uint4;

  ByteOfRows start;

  __device__ FloatReader(const Table& table, RunColumns<Number> columns)
      : start(table, run_inside(table, columns[0], run) * int{vector_bytes / count}) {}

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

/// Quantized rows, 16 bytes of codes at a time. The scale and bias at each row's end leave the next aligned only to 4
/// bytes, so a run is a word. Picking the words out of two aligned vectors would take as many instructions
/// and more registers, and would read past the table's last row.
template <DataType Format>
struct CodeReader {
  static constexpr int bits = Format == DataType::int4 ? 4 : 8;
  static constexpr int words = 4;
  static constexpr int run = 32 / bits;
  static constexpr int count = words * run;
  static constexpr float middle = 1 << (bits - 1);  // Of the codes' range.
  static constexpr bool has_float_scale = Format == DataType::int8_fp32_scale;
  using Number = std::int32_t;

  struct Piece {
    unsigned codes[words];
    unsigned scale;  // Or, of 16 bits each, the scale and the bias.
    unsigned bias;
  };

  ByteOfRows starts[words];
  ByteOfRows tail;

  __device__ CodeReader(const Table& table, RunColumns<Number> columns)
      : tail(table, static_cast<unsigned>(table.row_bytes) - (has_float_scale ? 8 : 4)) {
#pragma unroll
    for (int i = 0; i < words; ++i) {
      starts[i] = {table, static_cast<unsigned>(run_inside(table, columns[i], run)) / (8 / bits)};
    }
  }

  __device__ Piece load(Number id) const {
    Piece piece;
#pragma unroll
    for (int i = 0; i < words; ++i) piece.codes[i] = __ldg(starts[i].template in_row<unsigned>(id));
    piece.scale = __ldg(tail.in_row<unsigned>(id));
    piece.bias = has_float_scale ? __ldg(tail.in_row<unsigned>(id) + 1) : 0;
    return piece;
  }

  /// Codes count from the middle of their range, so that their sum does not cancel that of the biases.
  __device__ static void add(const Piece& piece, float weight, PieceSums<count>& sums) {
    const float scale = has_float_scale ? __uint_as_float(piece.scale) : widen_half(piece.scale);
    const float bias = has_float_scale ? __uint_as_float(piece.bias) : widen_half(piece.scale >> 16U);
    sums.shared += weight * (bias + middle * scale);
#pragma unroll
    for (int i = 0; i < count; ++i) sums.numbers[i] += centred_code(piece.codes[i / run], i % run) * (weight * scale);
  }

 private:
  /// A code less `middle`. It becomes the last byte of a float in which its lowest bit is worth 1, since a conversion
  /// would take four times as long.
  __device__ static float centred_code(unsigned word, int i) {
    const bool is_high = bits == 4 && i % 2 == 1;
    const unsigned bytes = bits == 8 ? word : word & (is_high ? 0xF0F0'F0F0U : 0x0F0F'0F0FU);
    const float lift = is_high ? 0x1p19F : 0x1p23F;
    return __uint_as_float(__byte_perm(__float_as_uint(lift), bytes, 0x3214 + i * bits / 8)) - (lift + middle);
  }
};

/// Whether the reader of a table's format can read it. Otherwise a NumberReader must.
inline bool has_whole_pieces(const Table& table) {
  const Index bytes = is_quantized(table.format) ? 4 : vector_bytes;
  return table.width * bits_per_number(table.format) % (8 * bytes) == 0 && is_aligned(table.first, bytes) &&
         table.rows <= INT32_MAX && table.row_bytes <= INT32_MAX / 4;
}

}  // namespace jagrec::detail::device
