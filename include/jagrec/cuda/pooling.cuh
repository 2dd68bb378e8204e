#pragma once

#include <cstdint>

#include "jagrec/cuda/bag_sums.cuh"
#include "jagrec/cuda/sort.cuh"

// The lookup kernel. A group of threads pools a bag, or several bags of one id at once. A long bag takes a whole block.
namespace jagrec::detail::device {

/// One launch: the features of one batch that share a reader, with the same number of blocks each. To an unpooled
/// lookup each id is a bag.
struct PoolLaunch {
  Batch batch;
  List<PoolJob> jobs;
  unsigned blocks_per_job;
  int bags_per_group;  // 1, or `rows_in_flight` if each bag is likely to have one id.
  bool is_pooled;
  /// If the batch is deduplicated, each stored bag's first sample, whose row it is pooled into, or `no_key`.
  const Word* first_samples;
  FaultReporter faults;
};

/// A feature's bags, and where their rows go.
struct FeatureBags {
  /// Some consecutive ids.
  struct Ids {
    Place first;
    int count;  // Negative if their offsets are malformed.
  };

  const PoolLaunch& launch;
  const PoolJob& job;
  Place begin;
  Place end;

  __device__ FeatureBags(const PoolLaunch& work, const PoolJob& feature) : launch(work), job(feature) {
    const Range bags = launch.is_pooled ? launch.batch.bags_of(job.key) : launch.batch.values_of_key(job.key);
    begin = static_cast<Place>(bags.begin);
    end = static_cast<Place>(bags.end);
  }

  __device__ Index offset(Place bag) const { return launch.is_pooled ? __ldg(launch.batch.offsets + bag) : bag; }

  __device__ Ids ids_of(Place first, int bags = 1) const {
    const Range ids{offset(first), offset(first + bags)};
    const bool is_sound = ids.begin >= 0 && ids.begin <= ids.end && ids.end <= launch.batch.value_count;
    return is_sound ? Ids{static_cast<Place>(ids.begin), static_cast<int>(ids.size())} : Ids{0, -1};
  }

  /// Null if no sample has the bag.
  __device__ float* row_of(Place bag) const {
    if (launch.first_samples == nullptr) {
      return !launch.is_pooled || bag - begin < launch.batch.samples ? job.out + (bag - begin) * job.out_stride
                                                                     : nullptr;
    }
    return launch.first_samples[bag] != no_key ? job.out + launch.first_samples[bag] * job.out_stride : nullptr;
  }

  /// The most ids that a group sums alone. A longer bag has enough for each group of the block.
  __device__ int most_ids_of_group() const { return job.lanes >= 16 ? 128 : job.lanes == 8 ? 256 : 512; }

  __device__ void report_offsets(Place bag) const {
    launch.faults.report(bag, Fault::offsets, offset(bag), offset(bag + 1), bag, launch.batch.value_count);
  }

  /// For a bag that has `count` bad ids. Only now is the first of them looked for.
  __device__ void handle_bad_ids(Place bag, Index count) const {
    if (job.bad_id_count != nullptr) atomicAdd(job.bad_id_count, static_cast<Word>(count));
    if (job.bad_ids != BadIds::throw_error) return;
    const Batch& batch = launch.batch;
    Index at = offset(bag);
    while (is_row(batch.id(at), job.table.rows)) ++at;
    launch.faults.report(in_stage(1 + job.feature_number, at), Fault::id, job.key, job.table_number, batch.id(at),
                         job.table.rows, batch.bag_of_value(at) - batch.first_bag(job.key), batch.inverse != nullptr);
  }
};

/// Pools `rows_in_flight` bags from `first` on, if each has one id and that is good, and says whether it did.
template <class Reader>
__device__ bool pool_single_ids(const FeatureBags& feature, Place first, int lane) {
  const PoolJob& job = feature.job;
  const auto ids = feature.ids_of(first, rows_in_flight);
  bool are_single = ids.count == rows_in_flight;
#pragma unroll
  for (int i = 1; i < rows_in_flight; ++i) are_single &= feature.offset(first + i) == ids.first + i;
  if (!are_single) return false;
#pragma unroll 1
  for (typename Reader::Number column = lane * Reader::count; column < job.table.width;
       column += job.lanes * Reader::count) {
    const RowPieces<Reader> table(feature.launch.batch, job, column);
    int bad = 0;
    const auto rows = table.rows_of(ids.first, rows_in_flight, bad);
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

/// A group's bags, but for the long ones.
template <class Reader>
__device__ void pool_short_bags(const FeatureBags& feature, Place first, int count, int lane) {
  const PoolJob& job = feature.job;
  if (count == rows_in_flight && pool_single_ids<Reader>(feature, first, lane)) return;
#pragma unroll 1
  for (Place bag = first; count > 0; ++bag, --count) {
    const auto ids = feature.ids_of(bag);
    if (ids.count < 0 && lane == 0) feature.report_offsets(bag);
    if (ids.count > feature.most_ids_of_group()) continue;
    int bad = 0;
#pragma unroll 1
    for (typename Reader::Number column = lane * Reader::count; column < job.table.width;
         column += job.lanes * Reader::count) {
      const RowPieces<Reader> table(feature.launch.batch, job, column);
      bad = 0;
      const auto sums = table.sum(ids.first, ids.count, bad);
      table.store(sums, job.scale_of(ids.count, bad), feature.row_of(bag));
    }
    if (bad > 0 && lane == 0) feature.handle_bad_ids(bag, bad);
  }
}

/// The threads' sums of parts of a long bag, and a total for each column.
struct BlockSums {
  float numbers[block_threads * 8];
  int bad[block_threads];
  double totals[block_threads];
  int bad_totals[block_threads];

  __device__ void add_up(int lanes, int numbers_per_lane) {
    const int column = static_cast<int>(threadIdx.x);
    __syncthreads();
    for (int first = 0; column < lanes * numbers_per_lane && first < block_threads; first += lanes) {
      totals[column] += numbers[first * numbers_per_lane + column];
      bad_totals[column] += bad[first];
    }
    __syncthreads();
  }
};

/// Each group of the block sums a part of the ids, and then a thread for each column totals the parts, in double. All
/// the block's threads must call it.
template <class Reader>
__device__ void pool_long_bag(const FeatureBags& feature, Place bag, BlockSums& parts) {
  const PoolJob& job = feature.job;
  const int thread = static_cast<int>(threadIdx.x);
#pragma unroll 1
  for (typename Reader::Number start = 0; start < job.table.width; start += job.lanes * Reader::count) {
    parts.totals[thread] = 0;
    parts.bad_totals[thread] = 0;
#pragma unroll 1
    for (auto left = feature.ids_of(bag); left.count > 0;) {
      const int groups = block_threads / job.lanes;
      const int part = left.count < 128 * groups ? (left.count + groups - 1) / groups : 128;
      const int skipped = thread / job.lanes * part;
      const Place first = left.first + skipped;
      const auto column = start + thread % job.lanes * Reader::count;
      const auto count = static_cast<int>(column < job.table.width ? within(left.count - skipped, 0, part) : 0);
      left = {left.first + part * groups, left.count - part * groups};
      int bad = 0;
      const auto sums = RowPieces<Reader>(feature.launch.batch, job, column).sum(first, count, bad);
#pragma unroll
      for (int i = 0; i < Reader::count; ++i) parts.numbers[thread * Reader::count + i] = sums[i];
      parts.bad[thread] = bad;
      parts.add_up(job.lanes, Reader::count);
    }
    float* const out = feature.row_of(bag);
    if (out != nullptr && thread < job.lanes * Reader::count && start + thread < job.table.width) {
      const float scale = job.scale_of(feature.ids_of(bag).count, parts.bad_totals[thread]);
      out[start + thread] = static_cast<float>(parts.totals[thread]) * scale;
    }
  }
}

/// The same answer for every thread of a block, all of which must call it.
__device__ inline bool has_long_bag(const FeatureBags& feature, Place first, int count) {
  const int most = feature.most_ids_of_group();
  if (!feature.launch.is_pooled || feature.ids_of(first, count).count <= most) return false;
  int found = 0;
#pragma unroll 1
  for (int i = static_cast<int>(threadIdx.x) % warp_threads; i < count; i += warp_threads) {
    found += feature.ids_of(first + i).count > most ? 1 : 0;
  }
  return group_sum(found, warp_threads) > 0;
}

/// The long ones among a block's bags.
template <class Reader>
__device__ void pool_long_bags(const FeatureBags& feature, Place first, int count, BlockSums& parts) {
  if (!has_long_bag(feature, first, count)) return;
#pragma unroll 1
  for (Place bag = first; count > 0; ++bag, --count) {
    if (feature.ids_of(bag).count <= feature.most_ids_of_group()) continue;
    pool_long_bag<Reader>(feature, bag, parts);
    if (threadIdx.x == 0 && parts.bad_totals[0] > 0) feature.handle_bad_ids(bag, parts.bad_totals[0]);
  }
}

/// A block has a second turn only if a deduplicated batch has more bags than samples. Each reader has a kernel of its
/// own, since together they would spill their registers.
template <class Reader>
__global__ void __launch_bounds__(block_threads, 3) lookup_kernel(const __grid_constant__ PoolLaunch launch) {
  __shared__ BlockSums parts;
  const FeatureBags feature{launch, launch.jobs[blockIdx.x / launch.blocks_per_job]};
  const int lanes = feature.job.lanes;
  const int most = block_threads / lanes * launch.bags_per_group;
  // These are held below 2^31, so that a sum of two does not wrap.
  const auto bags_of_blocks = [most](Index blocks) { return static_cast<Place>(within(blocks * most, 0, INT32_MAX)); };
  const Place start = feature.begin + bags_of_blocks(blockIdx.x % launch.blocks_per_job);
  const Place stride = bags_of_blocks(launch.blocks_per_job);
  if (start >= feature.end) return;
  const int own = static_cast<int>(threadIdx.x) / lanes * launch.bags_per_group;
#pragma unroll 1
  for (Place first = start + own; first < feature.end; first += stride) {
    pool_short_bags<Reader>(feature, first, static_cast<int>(within(feature.end - first, 0, launch.bags_per_group)),
                            static_cast<int>(threadIdx.x) & (lanes - 1));
  }
#pragma unroll 1
  for (Place first = start; first < feature.end; first += stride) {
    pool_long_bags<Reader>(feature, first, static_cast<int>(within(feature.end - first, 0, most)), parts);
  }
}

/// The kernel with the widest reader that can read a table.
struct PoolKernel {
  void (*function)(PoolLaunch);
  int numbers_per_piece;

  template <class Reader>
  static PoolKernel with() {
    return {&lookup_kernel<Reader>, Reader::count};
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
