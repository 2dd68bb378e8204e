#pragma once

#include "jagrec/cuda/threads.cuh"
#include "jagrec/ops/interaction.hpp"

namespace jagrec::detail {
namespace device {

/// Each sample's vectors: the dense one, and then the sparse ones.
struct InteractionVectors {
  float* dense;
  float* sparse;
  Index width;
  Index count;

  InteractionVectors(const TensorRef& dense_features, const TensorRef& sparse_features)
      : dense(dense_features.data<float>()),
        sparse(sparse_features.data<float>()),
        width(dense_features.shape[1]),
        count(1 + sparse_features.shape[1] / width) {}

  __device__ float* operator()(Index sample, Index vector) const {
    return vector == 0 ? dense + sample * width : sparse + (sample * (count - 1) + vector - 1) * width;
  }

  /// The output's column for vectors i < j.
  __device__ Index column_of(Index i, Index j) const { return width + i * (2 * count - i - 1) / 2 + j - i - 1; }
};

}  // namespace device

inline void kernel(const Dot& /*op*/, const Cuda& cuda, const KernelCall& call) {
  const auto* const a = call.operands[0].data<const float>();
  const auto* const b = call.operands[1].data<const float>();
  auto* const dots = call.outputs[0].data<float>();
  const Index width = call.operands[0].shape[1];
  const int lanes = device::lanes_for(width);
  device::for_each(cuda, call.outputs[0].shape[0] * lanes, [=] __device__(Index thread) {
    const Index row = thread / lanes;
    float sum = 0;
    for (Index i = row * width + thread % lanes; i < (row + 1) * width; i += lanes) sum += a[i] * b[i];
    sum = device::group_sum(sum, lanes);
    if (thread % lanes == 0) dots[row] = sum;
  });
}

inline void kernel(const Interaction& /*op*/, const Cuda& cuda, const KernelCall& call) {
  const device::InteractionVectors vectors(call.operands[0], call.operands[1]);
  auto* const out = call.outputs[0].data<float>();
  const Index columns = call.outputs[0].shape[1];
  device::for_each(cuda, call.outputs[0].shape.numel(), [=] __device__(Index at) {
    const Index sample = at / columns;
    const Index column = at % columns;
    if (column < vectors.width) {
      out[at] = vectors(sample, 0)[column];
      return;
    }
    const Index i =
        device::last_starting_by(column, vectors.count - 1, [&](Index k) { return vectors.column_of(k, k + 1); });
    const float* const a = vectors(sample, i);
    const float* const b = vectors(sample, i + 1 + column - vectors.column_of(i, i + 1));
    float sum = 0;
    for (Index k = 0; k < vectors.width; ++k) sum += a[k] * b[k];
    out[at] = sum;
  });
}

inline void kernel(const InteractionGradient& /*op*/, const Cuda& cuda, const KernelCall& call) {
  const device::InteractionVectors vectors(call.operands[0], call.operands[1]);
  const device::InteractionVectors gradients(call.outputs[0], call.outputs[1]);
  const auto* const incoming = call.operands[2].data<const float>();
  const Index columns = call.operands[2].shape[1];
  device::for_each(cuda, call.operands[0].shape.numel() * vectors.count, [=] __device__(Index at) {
    const Index column = at % vectors.width;
    const Index i = at / vectors.width % vectors.count;
    const Index sample = at / vectors.width / vectors.count;
    const float* const own = incoming + sample * columns;
    float sum = i == 0 ? own[column] : 0;
    for (Index j = 0; j < vectors.count; ++j) {
      if (j != i) sum += own[i < j ? vectors.column_of(i, j) : vectors.column_of(j, i)] * vectors(sample, j)[column];
    }
    gradients(sample, i)[column] = sum;
  });
}

}  // namespace jagrec::detail
