#pragma once

#include "jagrec/cuda/bag_sums.cuh"
#include "jagrec/cuda/sort.cuh"

// What the lookup kernels are given.
namespace jagrec::detail::device {

/// A bag is long if it has more ids than a limit between these, which is higher for narrower rows.
inline constexpr int always_short = 128;
inline constexpr int longest_short = 512;

/// One block's work on a long bag.
struct BagPart {
  const PoolJob* job;
  Place bag;
  int number;        // In its bag.
  Place first_slot;  // Of those for the sums of its bag's parts, if it has several.
};

/// The parts of long bags, which one launch lists for the next. The list's order varies, but no sum depends on it.
struct PartList {
  Word* taken;  // How many parts, and how many slots.
  BagPart* parts;
  Index part_count;
  /// A slot has a sum for each column, and ends with a count of bad ids.
  double* slots;
  unsigned* finished;  // At a bag's first slot, how many of its parts are.
  Index slot_count;
  Index slot_size;
};

/// One launch: the features of one batch that share a reader. To an unpooled lookup each id is a bag.
struct PoolLaunch {
  Batch batch;
  List<PoolJob> jobs;
  int bags_per_group;  // 1, or `rows_in_flight` if each bag is likely to have one id.
  bool is_pooled;
  /// If the batch is deduplicated, each stored bag's first sample, whose row it is pooled into, or `no_key`.
  const Word* first_samples;
  PartList long_bags;  // Without room if no bag is to count as long.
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
  __device__ int most_ids_of_group() const {
    if (launch.long_bags.part_count == 0) return longest_short;
    return static_cast<int>(within(8 * job.groups(), always_short, longest_short));
  }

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

}  // namespace jagrec::detail::device
