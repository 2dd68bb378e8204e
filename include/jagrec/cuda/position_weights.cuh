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

/// A key's share of the gradient of a feature's vector, whose positions the blocks from `start` on take, one each. The
/// shares of a key that repeats are listed together.
struct PositionShare {
  Index start;
  float* sums;
  Index key;  // Negative if the batch lacks the feature.
};

}  // namespace device

inline void kernel(const PositionWeights& op, const Cuda& cuda, const KernelCall& call) {
  device::write_position_weights(op.plan, cuda, call, call.outputs[0].data<float>());
}

inline void kernel(const PositionWeightsGradient& op, const Cuda& cuda, const KernelCall& call) {
  const PositionPlan& plan = op.plan;
  const device::Batch batch =
      device::read_batch_with_room(cuda, call.scratch, PositionWeights::name, call.operands, plan.keys.size());
  const auto* const incoming = call.operands.back().data<const float>();
  std::vector<std::vector<Index>> keys_of_feature(plan.features.size());
  for (Index key = 0; key < plan.keys.size(); ++key) {
    if (!plan.features.contains(plan.keys[key])) continue;
    keys_of_feature[plan.features.index_of(plan.keys[key], PositionWeights::name)].push_back(key);
  }
  std::vector<device::PositionShare> listed;
  Index blocks = 0;
  for (Index i = 0; i < plan.features.size(); ++i) {
    if (call.outputs[i].shape[0] == 0) continue;
    if (keys_of_feature[i].empty()) keys_of_feature[i].push_back(-1);
    for (const Index key : keys_of_feature[i]) listed.push_back({blocks, call.outputs[i].data<float>(), key});
    blocks += call.outputs[i].shape[0];
  }
  const device::List<device::PositionShare> shares = device::upload(cuda, call.scratch, listed);
  device::for_each(cuda, blocks * device::block_threads, [=] __device__(Index thread) {
    const device::PositionShare& last = device::item_at(thread / device::block_threads, shares);
    const Index position = thread / device::block_threads - last.start;
    double sum = 0;
    for (Index i = &last - shares.items; i >= 0 && shares[i].start == last.start && shares[i].key >= 0; --i) {
      const device::Range bags = batch.bags_of(shares[i].key);
      for (Index bag = bags.begin + threadIdx.x; bag < bags.end; bag += device::block_threads) {
        const device::Range values = batch.values_of(bag);
        if (position < values.size()) sum += incoming[values.begin + position];
      }
    }
    sum = device::block_sum(sum);
    if (threadIdx.x == 0) last.sums[position] = static_cast<float>(sum);
  });
}

inline void kernel(const PositionWeightedLookup& op, const Cuda& cuda, const KernelCall& call) {
  float* const weights = call.scratch.take<float>(call.operands[JaggedSlot::values].shape[0], cuda);
  device::write_position_weights(op.positions(), cuda, call, weights);
  kernel(op.lookup(), cuda, op.lookup_call(call, weights));
}

}  // namespace jagrec::detail
