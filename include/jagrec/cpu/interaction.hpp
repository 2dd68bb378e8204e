#pragma once

#include <algorithm>
#include <concepts>
#include <span>

#include "jagrec/cpu/eigen.hpp"
#include "jagrec/cpu/elementwise.hpp"
#include "jagrec/cpu/linear.hpp"
#include "jagrec/ops/interaction.hpp"
#include "jagrec/ops/reshape.hpp"

namespace jagrec::detail {

inline void kernel(const Dot& /*op*/, const Cpu& cpu, const KernelCall& call) {
  const Index width = call.operands[0].shape[1];
  cpu.parallel_for(call.outputs[0].shape[0], grain_for(width), [&](Index begin, Index end, int /*worker*/) {
    for (Index row = begin; row < end; ++row) {
      call.outputs[0].data<float>()[row] = dot_product(call.operands[0].data<const float>() + row * width,
                                                       call.operands[1].data<const float>() + row * width, width);
    }
  });
}

/// One sample of an interaction, in a worker's scratch.
struct InteractionSample {
  Index row;
  ConstMatrixMap vectors;  // The dense vector, then the sparse ones.
  MatrixMap pairs;         // Zeros, with a row and a column for each vector.
  MatrixMap spare;         // Uninitialised, and shaped like `vectors`.
};

template <class Body>
void for_each_interaction_sample(const Cpu& cpu, const KernelCall& call, const Body& body) {
  const Index width = call.operands[0].shape[1];
  const Index sparse_width = call.operands[1].shape[1];
  const Index count = 1 + sparse_width / width;
  // Whole cache lines, so that every worker's arithmetic sees the same alignment.
  const Index per_worker = whole_lines(count * (2 * width + count));
  const std::span<float> scratch = call.scratch.take<float>(per_worker * cpu.threads());
  cpu.parallel_for(call.operands[0].shape[0], grain_for(per_worker), [&](Index begin, Index end, int worker) {
    float* const vectors = scratch.data() + worker * per_worker;
    InteractionSample sample{begin, map_matrix(vectors, count, width, width),
                             MatrixMap(vectors + 2 * count * width, count, count),
                             MatrixMap(vectors + count * width, count, width)};
    for (; sample.row < end; ++sample.row) {
      std::copy_n(call.operands[0].data<const float>() + sample.row * width, width, vectors);
      std::copy_n(call.operands[1].data<const float>() + sample.row * sparse_width, sparse_width, vectors + width);
      std::fill_n(sample.pairs.data(), count * count, 0.0F);
      body(sample);
    }
  });
}

inline void kernel(const Interaction& /*op*/, const Cpu& cpu, const KernelCall& call) {
  for_each_interaction_sample(cpu, call, [&](InteractionSample& sample) {
    auto& [row, vectors, pairs, spare] = sample;
    add_product(pairs, vectors, vectors.transpose());
    float* out = call.outputs[0].data<float>() + row * call.outputs[0].shape[1];
    out = std::copy_n(vectors.data(), vectors.cols(), out);
    for (Index i = 0; i + 1 < pairs.rows(); ++i) out = std::copy_n(&pairs(i, i + 1), pairs.rows() - i - 1, out);
  });
}

void kernel(const std::same_as<InteractionGradient> auto& /*op*/, const Cpu& cpu, const KernelCall& call) {
  for_each_interaction_sample(cpu, call, [&](InteractionSample& sample) {
    auto& [row, vectors, pairs, gradients] = sample;
    const Index count = vectors.rows();
    const Index width = vectors.cols();
    const float* incoming = call.operands[2].data<const float>() + row * call.operands[2].shape[1];
    gradients.setZero();
    std::copy_n(incoming, width, gradients.data());
    incoming += width;
    for (Index i = 0; i < count; ++i) {
      for (Index j = i + 1; j < count; ++j) pairs(i, j) = pairs(j, i) = *incoming++;
    }
    add_product(gradients, map_matrix(pairs.data(), count, count, count), vectors);
    const Index sparse_width = (count - 1) * width;
    std::copy_n(gradients.data(), width, call.outputs[0].data<float>() + row * width);
    std::copy_n(gradients.data() + width, sparse_width, call.outputs[1].data<float>() + row * sparse_width);
  });
}

}  // namespace jagrec::detail
