#pragma once

#include <algorithm>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include "jagrec/cuda/lookup.cuh"
#include "jagrec/cuda/sort.cuh"

namespace jagrec::detail {
namespace device {

/// A batch whose lookup is being differentiated.
struct BackwardBatch {
  Batch batch;
  /// If it is deduplicated, the samples of each stored bag, numbered across the keys. Otherwise null.
  Groups samples;
  /// Set if its check fails. Bags may then overlap, and threads that write for each id would collide.
  const Word* is_malformed;
};

inline BackwardBatch read_backward_batch(const Cuda& cuda, Scratch& scratch, std::string_view operation,
                                         std::span<const TensorRef> slots, Index key_count) {
  Word* const is_malformed = scratch.take<Word>(1, cuda);
  cuda.fill_zero(is_malformed, sizeof(Word));
  const Batch batch = read_batch_with_room(cuda, scratch, operation, slots, key_count, is_malformed);
  if (!slots[JaggedSlot::inverse].present()) return {batch, {}, is_malformed};
  const Index count = batch.key_count * batch.samples;
  Word* const bags = scratch.take<Word>(count, cuda);
  for_each(cuda, count, [=] __device__(Index i) { bags[i] = batch.bag_of(i / batch.samples, i % batch.samples); });
  return {batch, group_by_key(cuda, scratch, bags, count, batch.bag_count + 1), is_malformed};
}

/// The gradient of the rows that one feature looked up.
struct FeatureGradient {
  const float* gradients;
  Index stride;
  Index gradient_rows;
  Index key;
  Index table_rows;
  Reduction reduction;
  BadIds bad_ids;

  /// Calls `visit(IdUse)` for each id of a stored bag that reached the output, of every `step` from `first` on. Bad ids
  /// are reported in `stage`.
  template <class Visit>
  __device__ void for_each_use(const BackwardBatch& from, Index bag, Index first, Index step,
                               const FaultReporter& faults, Index stage, const Visit& visit) const {
    if (*from.is_malformed != 0) return;
    const Batch& batch = from.batch;
    const Range ids = batch.values_of(bag);
    Index output_row = bag - batch.first_bag(key);
    Index samples = 1;
    if (from.samples.starts != nullptr && reduction != Reduction::none) {
      samples = from.samples.starts[bag + 1] - from.samples.starts[bag];
      if (samples == 0) return;
      output_row = from.samples.members[from.samples.starts[bag]] % batch.samples;
    }
    const float scale = reduction == Reduction::mean ? mean_scale(batch, ids) : 1;
    for (Index i = ids.begin + first; i < ids.end; i += step) {
      const Index id = batch.id(i);
      const bool is_good = is_row(id, table_rows);
      if (!is_good && bad_ids == BadIds::throw_error)
        faults.report(in_stage(stage, i), Fault::id_in_gradient, id, table_rows);
      if (reduction == Reduction::none) output_row = i - batch.values_of_key(key).begin;
      if ((!is_good && bad_ids != BadIds::row_zero) || !is_row(output_row, gradient_rows)) continue;
      visit(IdUse{i, is_good ? id : 0, scale, gradients + output_row * stride, samples});
    }
  }

  __device__ float mean_scale(const Batch& batch, Range ids) const {
    Index length = ids.size();
    for (Index i = ids.begin; bad_ids == BadIds::skip && i < ids.end; ++i)
      length -= is_row(batch.id(i), table_rows) ? 0 : 1;
    return 1 / static_cast<float>(length > 1 ? length : 1);
  }
};

/// Sums the gradients of the samples that share a stored bag, into a row for the first of them, so that the backward
/// pass too does that bag's work once. A bag's samples are summed by a tree: in runs of 64, then 64 of those, and so
/// on.
class SharedBagSums {
 public:
  explicit SharedBagSums(const BackwardBatch& from) : from_(from) {}

  /// The gradients that it points to are there once `queue` has been called.
  FeatureGradient add(const Cuda& cuda, Scratch& scratch, const FeaturePlacement& feature, const TensorRef& incoming,
                      Index table_rows, Index width) {
    const Index rows = incoming.shape[0];
    const Index stride = incoming.shape[1];
    const float* const gradients = incoming.data<const float>() + (rows > 0 ? feature.column : 0);
    if (from_.samples.starts == nullptr || feature.reduction == Reduction::none) {
      return {gradients, stride, rows, feature.key, table_rows, feature.reduction, feature.bad_ids};
    }
    float* const sums = scratch.take<float>(rows * width, cuda);
    jobs_.push_back({gradients, stride, sums, width, feature.key});
    return {sums, width, rows, feature.key, table_rows, feature.reduction, feature.bad_ids};
  }

  /// A launch for each level of the trees, of all the features that were added.
  void queue(const Cuda& cuda, Scratch& scratch) const {
    if (jobs_.empty()) return;
    const List<Job> jobs = upload(cuda, scratch, jobs_);
    const int lanes = lanes_for(std::ranges::max(jobs_, {}, &Job::width).width);
    for (Index step = 1; step == 1 || step < from_.batch.samples; step *= terms_per_sum) {
      const Level level{from_, jobs, lanes, step, from_.batch.samples / step};
      for_each(cuda, jobs.size * level.windows * lanes, level);
    }
  }

  struct Job {
    const float* gradients;
    Index stride;
    float* sums;
    Index width;
    Index key;
  };

  /// Among a key's samples, listed by bag, it sums terms that are `step` apart, into the first. A sum of several terms
  /// reaches past the window of `step` places that it begins in, so a group of threads for each window finds them all.
  struct Level {
    BackwardBatch from;
    List<Job> jobs;
    int lanes;
    Index step;
    Index windows;

    __device__ void operator()(Index thread) const {
      const Job& job = jobs[thread / lanes / windows];
      const Index* const starts = from.samples.starts;
      const Range bags = from.batch.bags_of(job.key);
      const Index window = starts[bags.begin] + thread / lanes % windows * step;
      const Index last = window + step - 1;
      if (last >= starts[bags.end]) return;
      const auto sample_at = [&](Index place) { return from.samples.members[place] - job.key * from.batch.samples; };
      const Index bag = from.batch.bag_of(job.key, sample_at(last));
      const Index first = last - (last - starts[bag]) % (step * terms_per_sum);
      const Index end = within(starts[bag + 1], first, first + step * terms_per_sum);
      if (first < window || (step > 1 && first + step >= end)) return;
      const float* const terms = step == 1 ? job.gradients : job.sums;
      const Index stride = step == 1 ? job.stride : job.width;
      for (Index column = thread % lanes; column < job.width; column += lanes) {
        double sum = 0;
#pragma unroll 4
        for (Index place = first; place < end; place += step) sum += terms[sample_at(place) * stride + column];
        job.sums[sample_at(first) * job.width + column] = static_cast<float>(sum);
      }
    }
  };

 private:
  static constexpr Index terms_per_sum = 64;

  BackwardBatch from_;
  std::vector<Job> jobs_;
};

/// A feature's share of the gradient of its batch's weights.
struct WeightTerm {
  FeatureGradient feature;
  Table table;
};

/// Adds all the shares in one launch. A warp takes each bag, and the terms of its key in order.
inline void add_weight_gradients(const Cuda& cuda, Scratch& scratch, const BackwardBatch& from,
                                 std::vector<WeightTerm> listed, float* sums) {
  std::ranges::stable_sort(listed, {}, [](const WeightTerm& term) { return term.feature.key; });
  std::vector<Range> of_keys;
  for (Index i = 0; i < std::ssize(listed); ++i) {
    if (i == 0 || listed[i].feature.key != listed[i - 1].feature.key) of_keys.push_back({i, i});
    ++of_keys.back().end;
  }
  const List<WeightTerm> terms = upload(cuda, scratch, listed);
  const List<Range> keys = upload(cuda, scratch, of_keys);
  const Index warps = std::max<Index>(from.batch.samples, 1);
  const FaultReporter faults = fault_reporter(cuda, LookupWeightGradient::name);
  for_each(cuda, keys.size * warps * warp_threads, [=] __device__(Index thread) {
    const Index lane = thread % warp_threads;
    const Range own = keys[thread / warp_threads / warps];
    for (Index number = own.begin; number < own.end; ++number) {
      const WeightTerm& term = terms[number];
      const Range bags = from.batch.bags_of(term.feature.key);
      for (Index bag = bags.begin + thread / warp_threads % warps; bag < bags.end; bag += warps) {
        term.feature.for_each_use(from, bag, 0, 1, faults, number, [&](const IdUse& use) {
          float dot = 0;
          for (Index column = lane; column < term.table.width; column += warp_threads) {
            dot += NumberReader(term.table, column).load(use.row) * use.gradient[column];
          }
          dot = group_sum(dot, warp_threads);
          if (lane == 0) sums[use.position] += use.scale * dot;
        });
      }
    }
  });
}

}  // namespace device

inline void kernel(const LookupWeightGradient& op, const Cuda& cuda, const KernelCall& call) {
  for (Index input = 0; input < std::ssize(op.inputs()); ++input) {
    const TensorRef& output = call.outputs[input];
    if (!output.present()) continue;
    cuda.fill_zero(output.address, output.bytes());
    const device::BackwardBatch batch =
        device::read_backward_batch(cuda, call.scratch, op.module(), call.operands.subspan(input * JaggedSlot::count),
                                    op.inputs()[input].keys.size());
    device::SharedBagSums shared(batch);
    std::vector<device::WeightTerm> terms;
    for (const LookupFeature& feature : op.features()) {
      const TensorRef& incoming = call.operands[op.operand_count() + feature.output];
      if (feature.input != input || !incoming.present()) continue;
      const device::Table table = device::table_of(op, call, feature);
      terms.push_back({shared.add(cuda, call.scratch, feature, incoming, table.rows, table.width), table});
    }
    shared.queue(cuda, call.scratch);
    device::add_weight_gradients(cuda, call.scratch, batch, std::move(terms), output.data<float>());
  }
}

}  // namespace jagrec::detail
