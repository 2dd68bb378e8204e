#pragma once

#include <span>
#include <string_view>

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

/// The samples that share a stored bag have their gradients summed here, into a row for the first of them, so that the
/// backward pass too does that bag's work once.
inline FeatureGradient feature_gradient(const Cuda& cuda, Scratch& scratch, const BackwardBatch& from,
                                        const FeaturePlacement& feature, const TensorRef& incoming, Index table_rows,
                                        Index width) {
  const Index rows = incoming.shape[0];
  const Index stride = incoming.shape[1];
  const Index key = feature.key;
  const float* const gradients = incoming.data<const float>() + (rows > 0 ? feature.column : 0);
  if (from.samples.starts == nullptr || feature.reduction == Reduction::none) {
    return {gradients, stride, rows, key, table_rows, feature.reduction, feature.bad_ids};
  }
  float* const sums = scratch.take<float>(rows * width, cuda);
  for_each(cuda, rows * width, [=] __device__(Index i) {
    const Index bag = from.batch.bag_of(key, i / width);
    const Groups groups = from.samples;
    if (groups.members[groups.starts[bag]] % rows != i / width) return;
    double sum = 0;
    for (Index member = groups.starts[bag]; member < groups.starts[bag + 1]; ++member) {
      sum += gradients[groups.members[member] % rows * stride + i % width];
    }
    sums[i] = static_cast<float>(sum);
  });
  return {sums, width, rows, key, table_rows, feature.reduction, feature.bad_ids};
}

/// Adds one feature's share to the gradient of its batch's weights. A warp takes each bag.
inline void add_weight_gradient(const Cuda& cuda, const BackwardBatch& from, const FeatureGradient& feature,
                                const Table& table, float* sums) {
  const Index warps = std::max<Index>(from.batch.samples, 1);
  const FaultReporter faults = fault_reporter(cuda, LookupWeightGradient::name);
  for_each(cuda, warps * warp_threads, [=] __device__(Index thread) {
    const Index lane = thread % warp_threads;
    const Range bags = from.batch.bags_of(feature.key);
    for (Index bag = bags.begin + thread / warp_threads; bag < bags.end; bag += warps) {
      feature.for_each_use(from, bag, 0, 1, faults, 0, [&](const IdUse& use) {
        float dot = 0;
        for (Index column = lane; column < table.width; column += warp_threads) {
          dot += NumberReader(table, column).load(use.row) * use.gradient[column];
        }
        dot = group_sum(dot, warp_threads);
        if (lane == 0) sums[use.position] += use.scale * dot;
      });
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
    for (const LookupFeature& feature : op.features()) {
      const TensorRef& incoming = call.operands[op.operand_count() + feature.output];
      if (feature.input != input || !incoming.present()) continue;
      const device::Table table = device::table_of(op, call, feature);
      device::add_weight_gradient(
          cuda, batch, device::feature_gradient(cuda, call.scratch, batch, feature, incoming, table.rows, table.width),
          table, output.data<float>());
    }
  }
}

}  // namespace jagrec::detail
