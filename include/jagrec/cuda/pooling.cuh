#pragma once

#include <cstdint>

#include "jagrec/cuda/long_bags.cuh"

// The lookup kernel. A group of threads pools a bag, or several bags of one id at once.
namespace jagrec::detail::device {

/// Pools `rows_in_flight` bags from `first` on, if each has one id and that is good, and says whether it did.
template <class Reader>
__device__ bool pool_single_ids(const FeatureBags& feature, Place first) {
  const PoolJob& job = feature.job;
  const auto ids = feature.ids_of(first, rows_in_flight);
  bool are_single = ids.count == rows_in_flight;
#pragma unroll
  for (int i = 1; i < rows_in_flight; ++i) are_single &= feature.offset(first + i) == ids.first + i;
  if (!are_single) return false;
#pragma unroll 1
  for (typename Reader::Number start = 0; start < job.table.width; start += job.lanes() * Reader::count) {
    const RowPieces<Reader> table(feature.launch.batch, job, start);
    int bad = 0;
    const auto rows = table.rows_of({feature.launch.batch, ids.first, rows_in_flight}, bad);
    if (bad > 0) return false;
    typename Reader::Piece pieces[rows_in_flight];
#pragma unroll
    for (int i = 0; i < rows_in_flight; ++i) pieces[i] = table.load(rows.numbers[i]);
#pragma unroll
    for (int i = 0; i < rows_in_flight; ++i) {
      PieceSums<Reader::count> sums;
      Reader::add(pieces[i], feature.launch.batch.weight(ids.first + i), sums);
      table.store(sums, 1, feature.row_of(first + i));
    }
  }
  return true;
}

/// A group's `count` bags, but for the long ones, which it lists. All the warp's threads must call it.
template <class Reader>
__device__ void pool_short_bags(const FeatureBags& feature, Place first, int count) {
  const PoolJob& job = feature.job;
  if (count == rows_in_flight && pool_single_ids<Reader>(feature, first)) count = 0;
#pragma unroll 1
  for (Place bag = first; warp_max(count) > 0; ++bag, --count) {
    const auto ids = count > 0 ? feature.ids_of(bag) : FeatureBags::Ids{0, 0};
    const bool is_long = ids.count > feature.most_ids_of_group();
    if (job.own_lane() == 0) {
      if (ids.count < 0) feature.report_offsets(bag);
      if (is_long) list_parts(feature, bag, ids.count);
    }
    int bad = 0;
#pragma unroll 1
    for (typename Reader::Number start = 0; start < job.table.width; start += job.lanes() * Reader::count) {
      const RowPieces<Reader> table(feature.launch.batch, job, start);
      const auto sums = table.sum(ids.first, is_long ? 0 : ids.count, bad);
      if (count > 0 && !is_long) table.store(sums, job.scale_of(ids.count, bad), feature.row_of(bag));
    }
    if (bad > 0 && job.own_lane() == 0) feature.handle_bad_ids(bag, bad);
  }
}

/// A block has a second turn only if a deduplicated batch has more bags than samples. Each reader has a kernel of its
/// own, since together they would spill their registers.
template <class Reader>
__global__ void __launch_bounds__(block_threads, Reader::count > 8 ? 2 : 3)
    lookup_kernel(const __grid_constant__ PoolLaunch launch) {
  const FeatureBags feature{launch, item_at(blockIdx.x, launch.jobs)};
  const PoolJob& job = feature.job;
  const auto bags_of_blocks = [&](Index blocks) { return blocks * job.groups() * launch.bags_per_group; };
  // These are held below 2^31, so that a sum of two does not wrap.
  const auto held = [](Index bags) { return static_cast<Place>(within(bags, 0, INT32_MAX)); };
#pragma unroll 1
  for (Place first = feature.begin + held(bags_of_blocks(blockIdx.x - job.start)); first < feature.end;
       first += held(bags_of_blocks(job.blocks))) {
    const Place own = first + job.own_group() * launch.bags_per_group;
    pool_short_bags<Reader>(feature, own, static_cast<int>(within(Index{feature.end} - own, 0, launch.bags_per_group)));
  }
}

/// The kernels with the widest reader that can read a table.
struct PoolKernel {
  void (*function)(PoolLaunch);
  void (*for_long_bags)(PoolLaunch);
  int numbers_per_piece;

  bool operator==(const PoolKernel&) const = default;

  template <class Reader>
  static PoolKernel with() {
    return {&lookup_kernel<Reader>, &long_bags_kernel<Reader>, Reader::count};
  }

  static PoolKernel for_table(const Table& table) {
    if (!has_whole_pieces(table)) return with<NumberReader>();
    switch (table.format) {
      case DataType::fp32:
        return with<FloatReader<DataType::fp32>>();
      case DataType::fp16:
        return with<FloatReader<DataType::fp16>>();
      case DataType::bf16:
        return with<FloatReader<DataType::bf16>>();
      case DataType::int8:
        return with<CodeReader<DataType::int8>>();
      case DataType::int8_fp32_scale:
        return with<CodeReader<DataType::int8_fp32_scale>>();
      default:
        return with<CodeReader<DataType::int4>>();
    }
  }
};

}  // namespace jagrec::detail::device
