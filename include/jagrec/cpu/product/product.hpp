#pragma once

#include <algorithm>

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

  /// At most so many rows and columns, from these on.
  Product part(Index row, Index column, Index most_rows, Index most_columns) const {
    return {a.from(row, 0),
            b.from(0, column),
            bias != nullptr ? bias + column : nullptr,
            c + row * c_stride + column,
            c_stride,
            std::min(most_rows, rows - row),
            std::min(most_columns, columns - column),
            depth};
  }

  /// The floats of scratch that `multiply_by_panels` needs.
  Index packed_floats() const {
    return whole_lines(std::min(depth, block_depth) * (whole_lines(std::min(columns, block_columns)) + block_rows));
  }
};

}  // namespace jagrec::detail
