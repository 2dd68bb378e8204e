#pragma once

#include <array>

#include "jagrec/cuda/threads.cuh"
#include "jagrec/ops/broadcast.hpp"
#include "jagrec/ops/reduce.hpp"

namespace jagrec::detail {
namespace device {

/// Finds an element in memory from its number in row-major order among some sizes.
struct Indexer {
  Index sizes[Shape::max_rank];  // From the innermost on, with neighbours merged where they can be.
  Index strides[Shape::max_rank];
  int rank;

  /// Adds an axis outside the others.
  void add_axis(Index size, Index stride) {
    if (size == 1) return;
    if (rank > 0 && stride == sizes[rank - 1] * strides[rank - 1]) {
      sizes[rank - 1] *= size;
    } else {
      sizes[rank] = size;
      strides[rank++] = stride;
    }
  }

  __device__ Index operator()(Index number) const {
    Index position = 0;
    for (int axis = 0; axis + 1 < rank; number /= sizes[axis++]) position += number % sizes[axis] * strides[axis];
    return rank > 0 ? position + number * strides[rank - 1] : 0;
  }
};

/// From the elements of `full` to those of an operand that is broadcast to it.
inline Indexer broadcast_indexer(const Shape& full, const Shape& operand) {
  const std::array all = padded_sizes(full);
  const std::array own = padded_sizes(operand);
  Indexer indexer{};
  for (Index axis = Shape::max_rank - 1, stride = 1; axis >= 0; stride *= own[axis--]) {
    indexer.add_axis(all[axis], own[axis] == 1 ? 0 : stride);
  }
  return indexer;
}

/// Sums `wide` down to `narrow`, and divides by `divisor`. It is a tree of sums in double, whose shape is fixed.
inline void sum_down(const Cuda& cuda, Scratch& scratch, const TensorRef& wide, const TensorRef& narrow,
                     Index divisor) {
  constexpr Index terms_per_thread = 32;
  if (wide.bytes() == 0) return cuda.fill_zero(narrow.address, narrow.bytes());
  const std::array all = padded_sizes(wide.shape);
  const std::array own = padded_sizes(narrow.shape);
  Indexer kept{};
  Indexer summed{};
  for (Index axis = Shape::max_rank - 1, stride = 1; axis >= 0; stride *= all[axis--]) {
    (own[axis] == 1 ? summed : kept).add_axis(all[axis], stride);
  }

  const auto* const elements = wide.data<const float>();
  auto* const totals = narrow.data<float>();
  const Index count = narrow.shape.numel();
  const double* earlier = nullptr;  // The last level's sums: a row for each term.
  for (Index terms = wide.shape.numel() / count;;) {
    const Index parts = divide_up(terms, terms_per_thread);
    double* const sums = parts > 1 ? scratch.take<double>(parts * count, cuda) : nullptr;
    for_each(cuda, parts * count, [=] __device__(Index i) {
      const Index first = earlier != nullptr ? i % count : kept(i % count);
      double sum = 0;
      for (Index term = i / count; term < terms; term += parts) {
        sum += earlier != nullptr ? earlier[term * count + first] : elements[first + summed(term)];
      }
      if (sums != nullptr) sums[i] = sum;
      if (sums == nullptr) totals[i] = static_cast<float>(sum / static_cast<double>(divisor));
    });
    if (sums == nullptr) return;
    earlier = sums;
    terms = parts;
  }
}

}  // namespace device

inline void kernel(const SumLike& /*op*/, const Cuda& cuda, const KernelCall& call) {
  device::sum_down(cuda, call.scratch, call.operands[0], call.outputs[0], 1);
}

template <bool Mean>
void kernel(const Reduce<Mean>& /*op*/, const Cuda& cuda, const KernelCall& call) {
  device::sum_down(cuda, call.scratch, call.operands[0], call.outputs[0], Mean ? call.operands[0].shape.numel() : 1);
}

inline void kernel(const Spread& op, const Cuda& cuda, const KernelCall& call) {
  const Index count = call.outputs[0].shape.numel();
  const float divisor = op.mean ? static_cast<float>(count) : 1;
  const auto* const gradient = call.operands[0].data<const float>();
  auto* const spread = call.outputs[0].data<float>();
  device::for_each(cuda, count, [=] __device__(Index i) { spread[i] = *gradient / divisor; });
}

}  // namespace jagrec::detail
