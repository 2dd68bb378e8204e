#pragma once

#include <cstdint>
#include <type_traits>

#include "jagrec/cuda/batch.cuh"
#include "jagrec/cuda/rows.cuh"
#include "jagrec/cuda/sort.cuh"
#include "jagrec/graph/feature_placement.hpp"

// The lookup kernel. A group of neighbouring threads pools each bag, and each of them a piece of every row, so that a
// group's loads coalesce and no thread needs another's sums.
namespace jagrec::detail::device {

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
  std::uint8_t numbers_per_piece;
  bool is_out_aligned;
  Reduction reduction;
  BadIds bad_ids;
};

/// One launch: the features of one batch, with the same number of blocks each.
struct PoolLaunch {
  Batch batch;
  List<PoolJob> jobs;
  unsigned blocks_per_job;
  /// If the batch is deduplicated, each stored bag's first sample, whose row it is pooled into, or `no_key`.
  const Word* first_samples;
  FaultReporter faults;
};

/// Enough to cover the latency of memory, by cuEmbed's and FBGEMM's experience, and few enough for 64 registers.
inline constexpr int rows_in_flight = 4;

/// Gives `sums` one piece of the sum of a bag's rows, and returns how many of its ids were bad. Totals in double take
/// more registers, and so leave fewer rows in flight.
template <class Reader, class Total>
__device__ Index sum_rows(const Batch& batch, const PoolJob& job, Range ids, Index column, float* sums) {
  constexpr int in_flight = std::is_same_v<Total, float> ? rows_in_flight : rows_in_flight / 2;
  const Table table = job.table;
  const bool reads_row_zero = job.bad_ids == BadIds::row_zero;
  Total totals[Reader::count]{};
  Index bad = 0;
#pragma unroll 1
  for (Index at = ids.begin; at < ids.end; at += in_flight) {
    Index rows[in_flight];
    typename Reader::Piece pieces[in_flight];
    float weights[in_flight];
#pragma unroll
    for (int i = 0; i < in_flight; ++i) rows[i] = at + i < ids.end ? batch.id(at + i) : 0;
#pragma unroll
    for (int i = 0; i < in_flight; ++i) {
      const bool is_good = is_row(rows[i], table.rows);
      const bool is_read = at + i < ids.end && (is_good || reads_row_zero);
      bad += is_good ? 0 : 1;
      pieces[i] = is_read ? Reader::load(table, is_good ? rows[i] : 0, column) : typename Reader::Piece{};
      weights[i] = is_read ? batch.weight(at + i) : 0;
    }
#pragma unroll
    for (int i = 0; i < in_flight; ++i) Reader::add(pieces[i], weights[i], totals);
  }
#pragma unroll
  for (int i = 0; i < Reader::count; ++i) sums[i] = static_cast<float>(totals[i]);
  return bad;
}

/// Writes a lane's share of one bag's row to `out`, unless that is null. Returns how many of its ids were bad.
template <class Reader>
__device__ Index pool_bag(const Batch& batch, const PoolJob& job, Range ids, int lane, float* out) {
  Index bad = 0;
#pragma unroll 1
  for (Index column = lane * Reader::count; column < job.table.width; column += job.lanes * Reader::count) {
    float sums[Reader::count];
    bad = ids.size() <= longest_short_bag(job.table.format) ? sum_rows<Reader, float>(batch, job, ids, column, sums)
                                                            : sum_rows<Reader, double>(batch, job, ids, column, sums);
    if (out == nullptr) break;
    const Index length = ids.size() - (job.bad_ids == BadIds::skip ? bad : 0);
    if (job.reduction == Reduction::mean && length > 1) {
      const float scale = 1 / static_cast<float>(length);
#pragma unroll
      for (float& sum : sums) sum *= scale;
    }
    if constexpr (Reader::count > 1) {
      if (job.is_out_aligned) {
        // An assignment would be split into four stores.
#pragma unroll
        for (int i = 0; i < Reader::count; i += 4) {
          __stwb(reinterpret_cast<float4*>(out + column + i), float4{sums[i], sums[i + 1], sums[i + 2], sums[i + 3]});
        }
        continue;
      }
    }
#pragma unroll
    for (int i = 0; i < Reader::count; ++i) out[column + i] = sums[i];
  }
  return bad;
}

__device__ inline Index pool_bag_of_any_format(const Batch& batch, const PoolJob& job, Range ids, int lane,
                                               float* out) {
  if (job.numbers_per_piece == 1) return pool_bag<NumberReader>(batch, job, ids, lane, out);
  switch (job.table.format) {
    case DataType::fp32:
      return pool_bag<FloatReader<DataType::fp32>>(batch, job, ids, lane, out);
    case DataType::fp16:
      return pool_bag<FloatReader<DataType::fp16>>(batch, job, ids, lane, out);
    case DataType::bf16:
      return pool_bag<FloatReader<DataType::bf16>>(batch, job, ids, lane, out);
    case DataType::int8:
      return pool_bag<CodeReader<DataType::int8>>(batch, job, ids, lane, out);
    case DataType::int8_fp32_scale:
      return pool_bag<CodeReader<DataType::int8_fp32_scale>>(batch, job, ids, lane, out);
    default:
      return pool_bag<CodeReader<DataType::int4>>(batch, job, ids, lane, out);
  }
}

/// For a bag that has `count` bad ids. Only now is the first of them looked for.
__device__ inline void handle_bad_ids(const PoolLaunch& launch, const PoolJob& job, Range ids, Index count) {
  if (job.bad_id_count != nullptr) atomicAdd(job.bad_id_count, static_cast<Word>(count));
  if (job.bad_ids != BadIds::throw_error) return;
  const Batch& batch = launch.batch;
  Index at = ids.begin;
  while (at + 1 < ids.end && is_row(batch.id(at), job.table.rows)) ++at;
  launch.faults.report(in_stage(1 + job.feature_number, at), Fault::id, job.key, job.table_number, batch.id(at),
                       job.table.rows, batch.bag_of_value(at) - batch.first_bag(job.key), batch.inverse != nullptr);
}

/// To an unpooled lookup each id is a bag.
template <bool IsPooled>
__global__ void __launch_bounds__(block_threads, 4) lookup_kernel(const __grid_constant__ PoolLaunch launch) {
  const Batch& batch = launch.batch;
  const PoolJob& job = launch.jobs[blockIdx.x / launch.blocks_per_job];
  const unsigned groups_per_block = block_threads / job.lanes;
  const int lane = static_cast<int>(threadIdx.x % job.lanes);
  const Range items = IsPooled ? batch.bags_of(job.key) : batch.values_of_key(job.key);
  const Index group = Index{blockIdx.x % launch.blocks_per_job} * groups_per_block + threadIdx.x / job.lanes;
#pragma unroll 1
  for (Index item = items.begin + group; item < items.end; item += Index{launch.blocks_per_job} * groups_per_block) {
    Range ids{item, item + 1};
    Index row = item - items.begin;
    if constexpr (IsPooled) {
      ids = {__ldg(batch.offsets + item), __ldg(batch.offsets + item + 1)};
      if (ids.begin < 0 || ids.begin > ids.end || ids.end > batch.value_count) {
        if (lane == 0) launch.faults.report(item, Fault::offsets, ids.begin, ids.end, item, batch.value_count);
        ids = {};
      }
      if (launch.first_samples != nullptr) row = static_cast<Index>(launch.first_samples[item]);
    }
    float* const out = !IsPooled || is_row(row, batch.samples) ? job.out + row * job.out_stride : nullptr;
    const Index bad = pool_bag_of_any_format(batch, job, ids, lane, out);
    if (bad > 0 && lane == 0) handle_bad_ids(launch, job, ids, bad);
  }
}

}  // namespace jagrec::detail::device
