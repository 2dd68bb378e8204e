#pragma once

#include <cstdint>

#include "jagrec/cuda/batch.cuh"
#include "jagrec/cuda/rows.cuh"
#include "jagrec/graph/feature_placement.hpp"

// A group of neighbouring threads sums rows, and each of them a piece of every row, so that the group's loads coalesce
// and no thread needs another's sums. Each reads the ids itself, which takes fewer instructions than a shuffle would.
namespace jagrec::detail::device {

/// The number of an id or a bag in its batch, which has fewer than 2^31 of each. 64 bits would spill the registers.
using Place = unsigned;

/// The work of one feature.
struct PoolJob {
  Table table;
  float* out;  // The feature's first column.
  Index out_stride;
  Word* bad_id_count;  // Null if they are not to be counted.
  int key;
  int table_number;
  int feature_number;
  std::uint8_t lanes;
  bool is_out_aligned;
  Reduction reduction;
  BadIds bad_ids;

  /// What the sum of a bag of `size` ids is multiplied by.
  __device__ float scale_of(Index size, Index bad) const {
    const Index length = size - (bad_ids == BadIds::skip ? bad : 0);
    return reduction == Reduction::mean && length > 1 ? 1 / static_cast<float>(length) : 1;
  }
};

/// Enough to cover the latency of memory, and few enough for the registers.
inline constexpr int rows_in_flight = 4;

/// One thread's piece of the rows that a feature looks up.
template <class Reader>
class RowPieces {
 public:
  using Number = typename Reader::Number;
  using Sums = PieceSums<Reader::count>;

  /// The rows of some consecutive ids. One that is negative is not read.
  struct Rows {
    Number numbers[rows_in_flight];
  };

  __device__ RowPieces(const Batch& batch, const PoolJob& job, Number column)
      : batch_(batch), job_(job), reader_(job.table, column), column_(column) {}

  /// Those of the ids from `first` on, but no more than `count`. It counts the `bad` ids.
  __device__ Rows rows_of(Place first, int count, int& bad) const {
    return batch_.dtype == DType::int64 ? rows_of(static_cast<const Index*>(batch_.values) + first, count, bad)
                                        : rows_of(static_cast<const std::int32_t*>(batch_.values) + first, count, bad);
  }

  __device__ typename Reader::Piece load(Number row) const {
    return row >= 0 ? reader_.load(row) : typename Reader::Piece{};
  }

  /// The sum of the rows of `count` ids from `first` on. The next ids are on their way with each few rows.
  __device__ Sums sum(Place first, int count, int& bad) const {
    Sums sums;
    Rows rows = rows_of(first, count, bad);
#pragma unroll 1
    for (; count > 0; first += rows_in_flight, count -= rows_in_flight) {
      typename Reader::Piece pieces[rows_in_flight];
      float weights[rows_in_flight];
#pragma unroll
      for (int i = 0; i < rows_in_flight; ++i) {
        pieces[i] = load(rows.numbers[i]);
        weights[i] = rows.numbers[i] >= 0 ? batch_.weight(first + i) : 1;
      }
      if (count > rows_in_flight) rows = rows_of(first + rows_in_flight, count - rows_in_flight, bad);
#pragma unroll
      for (int i = 0; i < rows_in_flight; ++i) Reader::add(pieces[i], weights[i], sums);
    }
    return sums;
  }

  /// Writes the piece to the row `out`, unless that is null.
  __device__ void store(const Sums& sums, float scale, float* out) const {
    if (out == nullptr) return;
#pragma unroll
    for (int i = 0; i < Reader::count; i += 4) {
      if (i > 0 && column_ + i >= job_.table.width) return;
      if constexpr (Reader::count > 1) {
        if (job_.is_out_aligned) {
          // An assignment would be split into four stores.
          __stwb(reinterpret_cast<float4*>(out + column_ + i),
                 float4{sums[i] * scale, sums[i + 1] * scale, sums[i + 2] * scale, sums[i + 3] * scale});
          continue;
        }
      }
#pragma unroll
      for (int k = i; k < i + 4 && k < Reader::count; ++k) out[column_ + k] = sums[k] * scale;
    }
  }

 private:
  template <class Id>
  __device__ Rows rows_of(const Id* ids, int count, int& bad) const {
    Id found[rows_in_flight];
#pragma unroll
    for (int i = 0; i < rows_in_flight; ++i) found[i] = i < count ? __ldg(ids + i) : -1;
    Rows rows;
#pragma unroll
    for (int i = 0; i < rows_in_flight; ++i) {
      const bool is_good = is_row(found[i], rows_);
      rows.numbers[i] = is_good ? static_cast<Number>(found[i]) : i < count ? for_bad_ids_ : -1;
      if (!is_good && i < count) ++bad;
    }
    return rows;
  }

  const Batch& batch_;
  const PoolJob& job_;
  Reader reader_;
  Number column_;
  Number rows_ = static_cast<Number>(job_.table.rows);
  Number for_bad_ids_ = job_.bad_ids == BadIds::row_zero ? 0 : -1;
};

}  // namespace jagrec::detail::device
