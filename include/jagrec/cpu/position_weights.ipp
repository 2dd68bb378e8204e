#pragma once

#include <algorithm>
#include <span>

#include "jagrec/core/function_ref.hpp"
#include "jagrec/cpu/lookup.ipp"
#include "jagrec/ops/position_weights.hpp"

namespace jagrec::detail {

/// Calls `visit(vector, first, length)` for each bag whose key has a vector. `first` is its place among the values.
inline void for_each_weighted_bag(const PositionPlan& plan, const KernelCall& call, std::span<const TensorRef> vectors,
                                  FunctionRef<void(Index, Index, Index)> visit) {
  const JaggedView batch(PositionWeights::name, call.operands, plan.keys.size(), call.scratch);
  batch.check();
  for (Index key = 0; key < plan.keys.size(); ++key) {
    if (!plan.features.contains(plan.keys[key])) continue;
    const Index vector = plan.features.index_of(plan.keys[key], PositionWeights::name);
    const Integers offsets = batch.offsets(key);
    for (Index bag = 0; bag < batch.bag_count(key); ++bag) {
      const Index length = offsets[bag + 1] - offsets[bag];
      if (length > vectors[vector].shape[0]) {
        reject_unweighable_bag(PositionWeights::name, plan.keys[key], bag, length, vectors[vector].shape[0]);
      }
      visit(vector, offsets[bag], length);
    }
  }
}

/// The vectors are the last operands.
inline void write_position_weights(const PositionPlan& plan, const KernelCall& call, float* weights) {
  const std::span<const TensorRef> vectors = call.operands.last(plan.features.size());
  std::fill_n(weights, call.operands[JaggedSlot::values].shape[0], 1.0F);
  for_each_weighted_bag(plan, call, vectors, [&](Index vector, Index first, Index length) {
    std::copy_n(vectors[vector].data<const float>(), length, weights + first);
  });
}

JAGREC_INLINE void kernel(const PositionWeights& op, const Cpu& /*cpu*/, const KernelCall& call) {
  write_position_weights(op.plan, call, call.outputs[0].data<float>());
}

JAGREC_INLINE void kernel(const PositionWeightsGradient& op, const Cpu& /*cpu*/, const KernelCall& call) {
  const std::span<double*> sums = call.scratch.take<double*>(std::ssize(call.outputs));
  for (Index vector = 0; vector < std::ssize(sums); ++vector) {
    sums[vector] = call.scratch.take<double>(call.outputs[vector].shape[0]).data();
    std::fill_n(sums[vector], call.outputs[vector].shape[0], 0.0);
  }
  const auto* const incoming = call.operands.back().data<const float>();
  for_each_weighted_bag(op.plan, call, call.outputs, [&](Index vector, Index first, Index length) {
    for (Index i = 0; i < length; ++i) sums[vector][i] += incoming[first + i];
  });
  for (Index vector = 0; vector < std::ssize(sums); ++vector) {
    convert(DType::float64, sums[vector], DType::float32, call.outputs[vector].address, call.outputs[vector].shape[0]);
  }
}

JAGREC_INLINE void kernel(const PositionWeightedLookup& op, const Cpu& cpu, const KernelCall& call) {
  float* const weights = call.scratch.take<float>(call.operands[JaggedSlot::values].shape[0]).data();
  write_position_weights(op.positions(), call, weights);
  kernel(op.lookup(), cpu, op.lookup_call(call, weights));
}

}  // namespace jagrec::detail
