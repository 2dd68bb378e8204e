#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

#include "jagrec/ops/packed_linear.hpp"
#include "jagrec/ops/quantized_linear.hpp"

// All that the kernels of a packed product are given. Words of every format are passed as floats.
namespace jagrec::detail {

struct WordMatrix {
  const float* data;
  Index row_stride;
};

/// A few rows of floats, and where their words go.
struct RowsToRound {
  static constexpr Index most = 16;

  WordMatrix from;
  Index count;
  Index width;
  float* to;
  Index to_stride;
};

/// An extra operand of a PackedLinear.
struct ExtraRows {
  const float* data;
  const Index* row_of;  // For each row of the output.
  bool multiplies;
};

/// A word of a single row that is not 0.
struct NonZero {
  float value;
  std::int32_t word;
};

struct PackedProduct {
  PackedLayout layout{};
  const float* weights = nullptr;
  const float* terms = nullptr;
  std::span<const WordMatrix> sources{};
  std::span<const WordRun> runs{};
  std::span<const Index> block_ends{};
  /// For int8: how each row was rounded, with `zero` as the kernel reads codes; and each column's sum.
  const RowCoding* codings = nullptr;
  const std::int32_t* weight_sums = nullptr;
  std::span<const ExtraRows> extras{};
  std::optional<ElementwiseFunction> activation{};
  float* output = nullptr;
  Index rows = 0;
  /// For one row of floats, if it is not null: that row, in place of the sources, and where each block of it starts.
  const NonZero* non_zeros = nullptr;
  const Index* non_zero_starts = nullptr;
};

/// Some rows of a product, times one block of one panel: `count` tiles of `height` rows, which is 6, 4 or 1.
struct ProductTiles {
  static constexpr Index most_rows = 6;

  std::span<const WordMatrix> sources;
  std::span<const WordRun> runs;
  Index row;
  Index height;
  Index count;
  const float* panel;
  Index width;
  /// For each word, a tile prefetches `prefetch_step` more bytes of what lies so far beyond its weights. The tiles of a
  /// panel share out the next one in this way: with `prefetch_turn` tiles before them, these start where those stopped.
  Index prefetch_distance;
  Index prefetch_step;
  Index prefetch_turn;
};

/// One way to multiply one format.
struct PackedKernel {
  /// Writes the sums as rows of the panel's width.
  void (*multiply_tiles)(const ProductTiles& tiles, float* sums);
  InstructionSet set;
  /// What it wants taken off each code of an int8 input.
  int code_shift = 0;
  /// See `parts_of`.
  int parts = 1;
};

/// Without instructions for a narrow format, a kernel widens each word of weights into two, with `Words::widen`. Its
/// inputs are stored that wide already.
template <class Words>
inline constexpr int parts_of = requires { &Words::widen; } ? 2 : 1;

}  // namespace jagrec::detail
