#pragma once

#include <cstdint>

#include "jagrec/cuda/batch.cuh"
#include "jagrec/cuda/rows.cuh"
#include "jagrec/graph/feature_placement.hpp"

// A group of neighbouring threads sums rows, and each of them a piece of every row, so that the group's loads coalesce
// and no thread needs another's sums. Each id is loaded and checked by one lane, which shuffles its row to the
// others. A warp's groups keep in step, since a shuffle among only some of its lanes takes six instructions.
namespace jagrec::detail::device {

/// The number of an id or a bag in its batch, which has fewer than 2^31 of each. 64 bits would spill the registers.
using Place = unsigned;

/// The work of one feature.
struct PoolJob {
  Index start;  // Its first block in the launch.
  Index blocks;
  Table table;
  Index id_bound;  // The table's rows, but at most 2^31 if the ids are int32.
  float* out;      // The feature's first column.
  Index out_stride;
  Word* bad_id_count;  // Null if they are not to be counted.
  int key;
  int table_number;
  int feature_number;
  std::uint8_t lane_bits;
  bool is_out_aligned;
  Reduction reduction;
  BadIds bad_ids;

  constexpr int lanes() const { return 1 << lane_bits; }
  constexpr int groups() const { return block_threads >> lane_bits; }
  __device__ int own_lane() const { return static_cast<int>(threadIdx.x) & (lanes() - 1); }
  __device__ int own_group() const { return static_cast<int>(threadIdx.x) >> lane_bits; }

  /// What the sum of a bag of `size` ids is multiplied by.
  __device__ float scale_of(Index size, Index bad) const {
    const Index length = size - (bad_ids == BadIds::skip ? bad : 0);
    return reduction == Reduction::mean && length > 1 ? 1 / static_cast<float>(length) : 1;
  }
};

/// Enough to cover the latency of memory, and few enough for the registers.
inline constexpr int rows_in_flight = 4;

/// A few consecutive ids, loaded but not yet waited for.
struct LoadedIds {
  /// An id is two words, of which an int32 has only the low one. To widen it would be to wait for it.
  unsigned low[rows_in_flight]{};
  unsigned high[rows_in_flight]{};
  int count;

  /// Those from `first` on, but no more than `most`. The others are id 0.
  __device__ LoadedIds(const Batch& batch, Place first, int most) : count(most) {
    const unsigned id_bytes = batch.dtype == DType::int64 ? 8 : 4;
    const auto* const ids = steps_after<unsigned>(batch.values, first, id_bytes);
    const int wide_count = id_bytes == 8 ? count : 0;
#pragma unroll
    for (int i = 0; i < rows_in_flight; ++i) {
      if (i < count) low[i] = __ldg(steps_after<unsigned>(ids, i, id_bytes));
      if (i < wide_count) high[i] = __ldg(ids + 2 * i + 1);
    }
  }

  /// An int32 that is negative comes out as 2^31 or more.
  __device__ Index operator[](int i) const { return static_cast<Index>(Word{high[i]} << 32U | low[i]); }
};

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

  /// The group's pieces are the columns from `start` on.
  __device__ RowPieces(const Batch& batch, const PoolJob& job, Number start)
      : batch_(batch),
        job_(job),
        columns_{start + job.own_lane() * Reader::run, job.lanes() * Reader::run},
        reader_(job.table, columns_) {}

  /// It counts the `bad` ids.
  __device__ Rows rows_of(const LoadedIds& ids, int& bad) const {
    const Number for_bad_ids = job_.bad_ids == BadIds::row_zero ? 0 : -1;
    Rows rows;
#pragma unroll
    for (int i = 0; i < rows_in_flight; ++i) {
      const bool is_good = is_row(ids[i], job_.id_bound);
      rows.numbers[i] = i >= ids.count ? -1 : is_good ? static_cast<Number>(ids[i]) : for_bad_ids;
      bad += is_good ? 0 : 1;
    }
    return rows;
  }

  __device__ typename Reader::Piece load(Number row) const { return reader_.load(row); }

  /// The sum of the rows of the group's `count` ids from `first` on, of which `bad` are bad. All the warp's threads
  /// must call it. In each round a lane takes a few ids, and those of the next round are on their way meanwhile.
  __device__ Sums sum(Place first, int count, int& bad) const {
    const int lanes = job_.lanes();
    int left = warp_max(count);
    const int own_place = job_.own_lane() * rows_in_flight;
    LoadedIds ids(batch_, first + own_place, count - own_place);
    Sums sums;
    bad = 0;
#pragma unroll 1
    while (left > 0) {
      const Rows own = rows_of(ids, bad);
      const int round = lanes * rows_in_flight;
      if (left > round) ids = LoadedIds(batch_, first + round + own_place, ids.count - round);
#pragma unroll 1
      for (int lane = 0; lane < lanes && left > 0; ++lane, first += rows_in_flight, left -= rows_in_flight) {
        Rows rows;
#pragma unroll
        for (int i = 0; i < rows_in_flight; ++i) rows.numbers[i] = __shfl_sync(whole_warp, own.numbers[i], lane, lanes);
        add_rows(rows, first, sums);
      }
    }
    if (warp_max(bad) > 0) bad = group_sum(bad, lanes);
    return sums;
  }

  /// Writes the piece to the row `out`, unless that is null.
  __device__ void store(const Sums& sums, float scale, float* out) const {
    if (out == nullptr) return;
    constexpr int at_once = Reader::run < 4 ? 1 : 4;
#pragma unroll
    for (int i = 0; i < Reader::count; i += at_once) {
      if (columns_[i / Reader::run] >= static_cast<Number>(job_.table.width)) return;
      float* const to = out + columns_[i / Reader::run] + i % Reader::run;
      if constexpr (at_once == 4) {
        if (job_.is_out_aligned) {
          // An assignment would be split into four stores.
          __stwb(reinterpret_cast<float4*>(to),
                 float4{sums[i] * scale, sums[i + 1] * scale, sums[i + 2] * scale, sums[i + 3] * scale});
          continue;
        }
      }
#pragma unroll
      for (int k = 0; k < at_once; ++k) to[k] = sums[i + k] * scale;
    }
  }

 private:
  /// Adds the rows of the ids from `first` on. Their weights come with them, and so need no registers before.
  __device__ void add_rows(const Rows& rows, Place first, Sums& sums) const {
    float weights[rows_in_flight]{1, 1, 1, 1};
    if (batch_.weights != nullptr) {
      const auto* const own = steps_after<float>(batch_.weights, first, sizeof(float));
#pragma unroll
      for (int i = 0; i < rows_in_flight; ++i) {
        if (rows.numbers[i] >= 0) weights[i] = __ldg(own + i);
      }
    }
    typename Reader::Piece pieces[rows_in_flight];
#pragma unroll
    for (int i = 0; i < rows_in_flight; ++i) {
      if (rows.numbers[i] >= 0) pieces[i] = load(rows.numbers[i]);
    }
#pragma unroll
    for (int i = 0; i < rows_in_flight; ++i) {
      if (rows.numbers[i] >= 0) Reader::add(pieces[i], weights[i], sums);
    }
  }

  const Batch& batch_;
  const PoolJob& job_;
  RunColumns<Number> columns_;
  Reader reader_;
};

}  // namespace jagrec::detail::device
