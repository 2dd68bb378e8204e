#pragma once

#include <cstddef>
#include <cstdint>

#include "jagrec/core/table_format.hpp"
#include "jagrec/cpu/simd/prefetch.hpp"

namespace jagrec::detail {

/// A table as a pooling kernel reads it. Kernels load whole vectors, which may run past the end of a row, so they find
/// the rows from `rows_in_place` on in a padded copy.
struct TableRows {
  const std::byte* first;
  const std::byte* padded_rest;
  Index rows_in_place;
  Index rows;
  Index row_bytes;
  Index width;
  DataType format;
};

/// Consecutive bags of one feature, and where their pooled rows go: all that a pooling kernel is given.
struct BagRun {
  TableRows table;
  const Index* ids;
  const float* weights;
  Index weight_stride;   // 0 if unweighted: multiplying by a constant 1 is exact.
  const Index* offsets;  // `bags` + 1 of them. The first and the last are known to lie within the ids, in order.
  Index bags;
  float* out;
  Index out_stride;
  Index lookahead;      // How many ids ahead to prefetch rows; 0 for none.
  Index prefetch_stop;  // The first id that has none that far ahead of it.
  bool prefetch_into_l1;
  bool mean;
  bool is_one_hot;  // Each bag is known to hold one id.
  bool stream;      // Write around the cache. The rows of `out` are then whole cache lines.
};

/// Pools a run's block of `columns` from a given one on, into the first columns of `out`. The last vector of a block
/// may reach past the row. It stops, having read nothing out of bounds, at a long bag or one with a bad id or offset,
/// and returns how many bags it has pooled.
struct BlockKernel {
  static constexpr Index most_columns = 128;

  Index (*pool)(const BagRun& run, Index column);
  Index columns;
};

/// The kernels of one instruction set and format.
struct PoolKernels {
  const BlockKernel* blocks;  // From the widest down to one vector.
  Index lanes;

  /// The widest whose every vector has some of `columns`.
  const BlockKernel& widest_within(Index columns) const {
    const BlockKernel* block = blocks;
    while (block->columns - lanes >= columns) ++block;
    return *block;
  }
};

}  // namespace jagrec::detail
