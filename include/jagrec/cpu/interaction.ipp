#pragma once

#include <algorithm>
#include <span>

#include "jagrec/cpu/eigen.hpp"
#include "jagrec/cpu/product/kernels.hpp"
#include "jagrec/ops/interaction.hpp"
#include "jagrec/ops/pair_dots.hpp"
#include "jagrec/ops/reshape.hpp"

namespace jagrec::detail {

JAGREC_INLINE void kernel(const Dot& /*op*/, const Cpu& cpu, const KernelCall& call) {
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
  Index count;
  Index width;
  float* vectors;  // The dense vector, then the sparse ones.
  float* pairs;    // Uninitialised, with a row and a column for each vector.
  float* spare;    // Uninitialised, and shaped like `vectors`.
};

/// Calls `body(row, sample, packed)`, where `packed` has room for the sample's product.
template <class Body>
void for_each_interaction_sample(const Cpu& cpu, const KernelCall& call, const Body& body) {
  const Index rows = call.operands[0].shape[0];
  if (rows == 0) return;
  const Index width = call.operands[0].shape[1];
  const Index sparse_width = call.operands[1].shape[1];
  const Index count = 1 + sparse_width / width;
  const Index matrix = whole_lines(count * width);
  const Index sample_floats = 2 * matrix + whole_lines(count * count);
  const Index per_worker = sample_floats + Product{.columns = width, .depth = count}.packed_floats();
  const std::span<float> scratch = call.scratch.take<float>(per_worker * cpu.threads());
  cpu.parallel_for(rows, grain_for(sample_floats), [&](Index begin, Index end, int worker) {
    float* const own = scratch.data() + worker * per_worker;
    const InteractionSample sample{count, width, own, own + 2 * matrix, own + matrix};
    for (Index row = begin; row < end; ++row) {
      std::copy_n(call.operands[0].data<const float>() + row * width, width, own);
      std::copy_n(call.operands[1].data<const float>() + row * sparse_width, sparse_width, own + width);
      body(row, sample, own + sample_floats);
    }
  });
}

JAGREC_INLINE void kernel(const Interaction& /*op*/, const Cpu& cpu, const KernelCall& call) {
  const InstructionSet set = cpu.instruction_set();
  for_each_interaction_sample(cpu, call, [&](Index row, const InteractionSample& sample, float* /*packed*/) {
    const auto [count, width, vectors, pairs, spare] = sample;
    const MatrixView all{vectors, width};
    const Product products{all, all.transposed(), nullptr, pairs, count, count, count, width};
    // Four columns at a time, from the top down to the diagonal.
    for (Index column = 1; column < count; column += 4)
      JAGREC_KERNEL_FOR(set, multiply_by_dots)(products.part(0, column, column + 3, 4));
    float* out = std::copy_n(vectors, width, call.outputs[0].data<float>() + row * call.outputs[0].shape[1]);
    for (Index i = 0; i + 1 < count; ++i) out = std::copy(pairs + i * count + i + 1, pairs + (i + 1) * count, out);
  });
}

JAGREC_INLINE void kernel(const PairDots& op, const Cpu& cpu, const KernelCall& call) {
  const Index width = op.attributes().width;
  const Index product_count = std::ssize(op.blocks()) * PairDots::block_size * PairDots::block_size;
  const Index vector_count = whole_lines(std::ssize(op.vectors()));
  float* const all_products = call.scratch.take<float>(product_count * cpu.threads()).data();
  const float** const all_vectors = call.scratch.take<const float*>(vector_count * cpu.threads()).data();
  const auto multiply = JAGREC_KERNEL_FOR(cpu.instruction_set(), dot_blocks);
  const TensorRef& output = call.outputs[0];
  const Index columns = output.shape[1];
  cpu.parallel_for(output.shape[0], grain_for(product_count * width / 16), [&](Index begin, Index end, int worker) {
    float* const products = all_products + worker * product_count;
    const float** const vectors = all_vectors + worker * vector_count;
    for (Index row = begin; row < end; ++row) {
      for (const float** vector = vectors; const VectorPlace& place : op.vectors()) {
        const TensorRef& matrix = call.operands[place.operand];
        const Index* const sizes = matrix.shape.begin();
        *vector++ = matrix.data<const float>() + (sizes[0] > 1 ? row * sizes[1] : 0) + place.column;
      }
      multiply(vectors, op.blocks(), width, products);
      for (float* to = output.data<float>() + row * columns; const Index place : op.places()) *to++ = products[place];
    }
  });
}

JAGREC_INLINE void kernel(const InteractionGradient& /*op*/, const Cpu& cpu, const KernelCall& call) {
  const InstructionSet set = cpu.instruction_set();
  for_each_interaction_sample(cpu, call, [&](Index row, const InteractionSample& sample, float* packed) {
    const auto [count, width, vectors, pairs, gradients] = sample;
    const float* const of_dense = call.operands[2].data<const float>() + row * call.operands[2].shape[1];
    const float* of_pair = of_dense + width;
    for (Index i = 0; i < count; ++i) {
      pairs[i * count + i] = 0;
      for (Index j = i + 1; j < count; ++j) pairs[i * count + j] = pairs[j * count + i] = *of_pair++;
    }
    const Product product{{pairs, count}, {vectors, width}, nullptr, gradients, width, count, width, count};
    JAGREC_KERNEL_FOR(set, multiply_by_panels)(product, packed, nullptr);
    const Index sparse_width = (count - 1) * width;
    ArrayMap(call.outputs[0].data<float>() + row * width, width) =
        ConstArrayMap(gradients, width) + ConstArrayMap(of_dense, width);
    std::copy_n(gradients + width, sparse_width, call.outputs[1].data<float>() + row * sparse_width);
  });
}

}  // namespace jagrec::detail
