#pragma once

#include "jagrec/cuda/feature_bags.cuh"

// A long bag is cut into parts, whose number follows from its length alone. A whole block sums each part, and the block
// that finishes last adds up the parts in order. A second launch does this, so that a few bags can fill the device.
namespace jagrec::detail::device {

/// A part has fewer than twice as many, so that even with 8 groups in a block, each sums only a short bag in float.
inline constexpr int ids_per_part = 512;
/// Enough to fill any card, and few enough to end at once if no bag is long.
inline constexpr Index most_blocks_for_parts = 512;

constexpr int part_count(int ids) { return ids < ids_per_part ? 1 : ids / ids_per_part; }

/// Room for the parts of any batch in which the jobs look up no more than `ids` in all. It takes memory even for
/// none, so that a small batch finds in `scratch` what a large one left, in the same order.
inline PartList make_part_list(const Cuda& cuda, Scratch& scratch, Index ids, Index widest) {
  const Index parts = ids / always_short;
  const Index slots = ids / ids_per_part;
  const PartList list{.taken = scratch.take<Word>(2, cuda),
                      .parts = scratch.take<BagPart>(parts, cuda),
                      .part_count = parts,
                      .slots = scratch.take<double>(slots * (widest + 1), cuda),
                      .finished = scratch.take<unsigned>(slots, cuda),
                      .slot_count = slots,
                      .slot_size = widest + 1};
  if (parts > 0) cuda.fill_zero(list.taken, 2 * sizeof(Word));
  return list;
}

/// Only bags that overlap can overflow the list. That is a fault, and the second launch then does nothing.
__device__ inline void list_parts(const FeatureBags& feature, Place bag, int ids) {
  const PartList& list = feature.launch.long_bags;
  const int count = part_count(ids);
  const auto first = static_cast<Index>(atomicAdd(list.taken, static_cast<Word>(count)));
  const auto slot = static_cast<Index>(count > 1 ? atomicAdd(list.taken + 1, static_cast<Word>(count)) : 0);
  if (first + count > list.part_count || slot + count > list.slot_count) return feature.report_offsets(bag);
  if (count > 1) list.finished[slot] = 0;
#pragma unroll 1
  for (int number = 0; number < count; ++number)
    list.parts[first + number] = {&feature.job, bag, number, static_cast<Place>(slot)};
}

/// Each group's sums of one run a lane, and its count of bad ids.
struct GroupSums {
  float numbers[block_threads * 8];
  int bad[block_threads];
};

/// Each group of the block sums some of the ids, and then a thread for each column totals those sums and calls
/// `finish(column, total, bad)`. All the block's threads must call it. It returns how many ids are bad.
template <class Reader, class Finish>
__device__ int sum_with_block(const FeatureBags& feature, FeatureBags::Ids ids, GroupSums& shared,
                              const Finish& finish) {
  const PoolJob& job = feature.job;
  const int thread = static_cast<int>(threadIdx.x);
  const int each = (ids.count + job.groups() - 1) / job.groups();
  const int skipped = job.own_group() * each;
  const int columns = job.lanes() * Reader::run;
  int bad = 0;
#pragma unroll 1
  for (typename Reader::Number start = 0; start < job.table.width; start += job.lanes() * Reader::count) {
    const auto sums = RowPieces<Reader>(feature.launch.batch, job, start)
                          .sum(ids.first + skipped, static_cast<int>(within(ids.count - skipped, 0, each)), bad);
    __syncthreads();
    if (job.own_lane() == 0) shared.bad[job.own_group()] = bad;
    __syncthreads();
    bad = 0;
#pragma unroll 1
    for (int group = thread % warp_threads; group < job.groups(); group += warp_threads) bad += shared.bad[group];
    bad = group_sum(bad, warp_threads);
#pragma unroll
    for (int run = 0; run < Reader::count / Reader::run; ++run) {
      if (run > 0) __syncthreads();
#pragma unroll
      for (int i = 0; i < Reader::run; ++i) shared.numbers[thread * Reader::run + i] = sums[run * Reader::run + i];
      __syncthreads();
      const auto column = start + run * columns + thread;
      if (thread >= columns || column >= job.table.width) continue;
      double total = 0;
#pragma unroll 4
      for (int group = 0; group < job.groups(); ++group) total += shared.numbers[group * columns + thread];
      finish(column, total, bad);
    }
  }
  return bad;
}

/// Whether the block's part is the last of `count` to be finished. If so, it may read what the others wrote.
__device__ inline bool is_last_to_finish(unsigned* finished, int count) {
  __shared__ unsigned earlier;
  __threadfence();
  __syncthreads();
  if (threadIdx.x == 0) earlier = atomicAdd(finished, 1U);
  __syncthreads();
  __threadfence();
  return earlier + 1 == static_cast<unsigned>(count);
}

/// The sum of one number of each of `count` slots.
__device__ inline double sum_of_slots(const double* first, int count, Index slot_size) {
  double sum = 0;
#pragma unroll 8
  for (int slot = 0; slot < count; ++slot) sum += first[slot * slot_size];
  return sum;
}

/// Sums one of a bag's parts, and if no other is left, writes its row. All the block's threads must call it.
template <class Reader>
__device__ void pool_part(const FeatureBags& feature, const BagPart& part, GroupSums& shared) {
  const PoolJob& job = feature.job;
  const PartList& list = feature.launch.long_bags;
  const auto ids = feature.ids_of(part.bag);
  const int count = part_count(ids.count);
  const auto start_of = [&](Index number) { return static_cast<int>(ids.count * number / count); };
  const FeatureBags::Ids own{ids.first + start_of(part.number), start_of(part.number + 1) - start_of(part.number)};
  const auto slot = [&](int number) { return list.slots + (Index{part.first_slot} + number) * list.slot_size; };
  const auto write = [&](Index column, double total, Index bad) {
    float* const out = feature.row_of(part.bag);
    if (out != nullptr) out[column] = static_cast<float>(total) * job.scale_of(ids.count, bad);
  };
  Index bad = sum_with_block<Reader>(feature, own, shared, [&](Index column, double total, int own_bad) {
    if (count == 1) return write(column, total, own_bad);
    slot(part.number)[column] = total;
  });
  if (count > 1) {
    if (threadIdx.x == 0) slot(part.number)[list.slot_size - 1] = static_cast<double>(bad);
    if (!is_last_to_finish(list.finished + part.first_slot, count) || threadIdx.x >= job.table.width) return;
    bad = static_cast<Index>(sum_of_slots(slot(0) + list.slot_size - 1, count, list.slot_size));
    for (Index column = threadIdx.x; column < job.table.width; column += block_threads) {
      write(column, sum_of_slots(slot(0) + column, count, list.slot_size), bad);
    }
  }
  if (threadIdx.x == 0 && bad > 0) feature.handle_bad_ids(part.bag, bad);
}

/// The listed parts, for any number of blocks.
template <class Reader>
__global__ void __launch_bounds__(block_threads, 2) long_bags_kernel(const __grid_constant__ PoolLaunch launch) {
  __shared__ GroupSums shared;
  const PartList& list = launch.long_bags;
  const auto count = static_cast<Index>(list.taken[0]);
  if (count > list.part_count || static_cast<Index>(list.taken[1]) > list.slot_count) return;
#pragma unroll 1
  for (Index i = blockIdx.x; i < count; i += gridDim.x) {
    const BagPart& part = list.parts[i];
    pool_part<Reader>({launch, *part.job}, part, shared);
  }
}

}  // namespace jagrec::detail::device
