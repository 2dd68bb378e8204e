#pragma once

#include <span>
#include <vector>

#include "jagrec/cuda/lookup.cuh"
#include "jagrec/ops/position_weights.hpp"

namespace jagrec::detail {
namespace device {

/// A key's weight for each position, or the gradient of those.
struct PositionVector {
  float* elements;
  Index size;  // `dynamic` if the key has none.
};

/// The vector of each of the batch's keys.
inline List<PositionVector> upload_vectors(const Cuda& cuda, Scratch& scratch, const PositionPlan& plan,
                                           std::span<const TensorRef> vectors) {
  std::vector<PositionVector> of_keys(plan.keys.size(), {nullptr, dynamic});
  for (Index key = 0; key < plan.keys.size(); ++key) {
    if (!plan.features.contains(plan.keys[key])) continue;
    const TensorRef& vector = vectors[plan.features.index_of(plan.keys[key], PositionWeights::name)];
    of_keys[key] = {vector.data<float>(), vector.shape[0]};
  }
  return upload(cuda, scratch, of_keys);
}

/// The vectors are the last operands.
inline void write_position_weights(const PositionPlan& plan, const Cuda& cuda, const KernelCall& call, float* weights) {
  const Batch batch = read_batch_with_room(cuda, call.scratch, PositionWeights::name, call.operands, plan.keys.size());
  const List<PositionVector> vectors =
      upload_vectors(cuda, call.scratch, plan, call.operands.last(plan.features.size()));
  const FaultReporter faults = fault_reporter(cuda, PositionWeights::name, plan.keys);
  for_each(cuda, vectors.size > 0 ? batch.value_count : 0, [=] __device__(Index i) {
    const Index bag = batch.bag_of_value(i);
    const Index key = batch.key_of_bag(bag);
    const Range values = batch.values_of(bag);
    const PositionVector& vector = vectors[key];
    const Index position = i - values.begin;
    weights[i] = position >= 0 && position < vector.size ? vector.elements[position] : 1;
    if (vector.size != dynamic && position == vector.size && i < values.end) {
      faults.report(i, Fault::unweighable_bag, key, bag - batch.first_bag(key), values.size(), vector.size);
    }
  });
}

}  // namespace device

inline void kernel(const PositionWeights& op, const Cuda& cuda, const KernelCall& call) {
  device::write_position_weights(op.plan, cuda, call, call.outputs[0].data<float>());
}

inline void kernel(const PositionWeightsGradient& op, const Cuda& cuda, const KernelCall& call) {
  const PositionPlan& plan = op.plan;
  const device::Batch batch =
      device::read_batch_with_room(cuda, call.scratch, PositionWeights::name, call.operands, plan.keys.size());
  const auto* const incoming = call.operands.back().data<const float>();
  for (const TensorRef& output : call.outputs) cuda.fill_zero(output.address, output.bytes());
  for (Index key = 0; key < plan.keys.size(); ++key) {
    if (!plan.features.contains(plan.keys[key])) continue;
    const TensorRef& output = call.outputs[plan.features.index_of(plan.keys[key], PositionWeights::name)];
    auto* const sums = output.data<float>();
    // A block for each position.
    device::for_each(cuda, output.shape[0] * device::block_threads, [=] __device__(Index thread) {
      const Index position = thread / device::block_threads;
      const device::Range bags = batch.bags_of(key);
      double sum = 0;
      for (Index bag = bags.begin + threadIdx.x; bag < bags.end; bag += device::block_threads) {
        const device::Range values = batch.values_of(bag);
        if (position < values.size()) sum += incoming[values.begin + position];
      }
      sum = device::block_sum(sum);
      if (threadIdx.x == 0) sums[position] += static_cast<float>(sum);
    });
  }
}

inline void kernel(const PositionWeightedLookup& op, const Cuda& cuda, const KernelCall& call) {
  float* const weights = call.scratch.take<float>(call.operands[JaggedSlot::values].shape[0], cuda);
  device::write_position_weights(op.positions(), cuda, call, weights);
  kernel(op.lookup(), cuda, op.lookup_call(call, weights));
}

}  // namespace jagrec::detail
