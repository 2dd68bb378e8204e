#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "jagrec/core/host_memory.hpp"

namespace jagrec::detail {

/// A matrix of floats that is row-major, or the transpose of one that is.
struct MatrixView {
  const float* data = nullptr;
  Index row_stride = 0;
  Index column_stride = 1;

  const float* at(Index row, Index column) const { return data + row * row_stride + column * column_stride; }
  MatrixView from(Index row, Index column) const { return {at(row, column), row_stride, column_stride}; }
  MatrixView transposed() const { return {data, column_stride, row_stride}; }
};

/// c = a·b + bias, where `a` is `rows` by `depth` and `b` is `depth` by `columns`: all that a product's kernel is
/// given.
struct Product {
  // A packed block of `b` takes 256 KiB, and stays in L2 while the rows of `a` pass by.
  static constexpr Index block_depth = 256;
  static constexpr Index block_columns = 256;
  /// Of a transposed `a`, that are packed at once: whole cache lines, and whole tiles.
  static constexpr Index block_rows = 48;

  MatrixView a{};
  MatrixView b{};
  const float* bias = nullptr;  // One for each column, or null.
  float* c = nullptr;
  Index c_stride = 0;
  Index rows = 0;
  Index columns = 0;
  Index depth = 0;
  /// Whether to add to `c`, and not to the bias.
  bool adds_to_c = false;
  /// What is done to each element last. With a `gate`, which is laid out like `c`, it becomes 0 unless that one's is
  /// positive.
  bool applies_relu = false;
  const float* gate = nullptr;

  /// At most so many rows and columns, from these on.
  Product part(Index row, Index column, Index most_rows, Index most_columns) const {
    return {a.from(row, 0),
            b.from(0, column),
            bias != nullptr ? bias + column : nullptr,
            c + row * c_stride + column,
            c_stride,
            std::min(most_rows, rows - row),
            std::min(most_columns, columns - column),
            depth,
            adds_to_c,
            applies_relu,
            gate != nullptr ? gate + row * c_stride + column : nullptr};
  }

  /// At most so much of the depth, from `first` on. Such parts must be multiplied in order.
  Product depths(Index first, Index most) const {
    Product own = *this;
    own.a = a.from(0, first);
    own.b = b.from(first, 0);
    own.depth = std::min(most, depth - first);
    own.adds_to_c = adds_to_c || first > 0;
    if (first + most < depth) {
      own.applies_relu = false;
      own.gate = nullptr;
    }
    return own;
  }

  /// The floats of scratch that `multiply_by_panels` needs.
  Index packed_floats() const {
    return whole_lines(std::min(depth, block_depth) * (whole_lines(std::min(columns, block_columns)) + block_rows));
  }
};

/// All of a product's `b`, packed once for the tasks that share it. Its blocks follow each other across, and then down.
struct PackedBlocks {
  /// A multiple of every panel's width.
  static constexpr Index column_unit = 128;

  float* data;
  Index columns;
  Index depth;
  /// Which of its columns is a task's first.
  Index first_column = 0;

  Index padded_columns() const { return (columns + column_unit - 1) / column_unit * column_unit; }

  /// The panel that starts at a column, in the block that starts at `k`.
  float* at(Index k, Index column) const {
    return data + k * padded_columns() + (first_column + column) * std::min(Product::block_depth, depth - k);
  }
};

/// One thread's copy of a block of `a`, with its numbers that are not 0 marked, and its sums so far. The block's depth
/// is cut into parts, and each part is stored row by row.
struct ListedRows {
  static constexpr Index most_rows = 128;
  static constexpr Index most_parts = 8;

  alignas(cache_line_bytes) std::array<float, most_rows * PackedBlocks::column_unit> sums;
  std::array<float, most_rows * Product::block_depth> numbers;
  /// A bit for each number.
  std::array<std::array<std::uint64_t, most_rows>, most_parts> marks;
};

}  // namespace jagrec::detail
