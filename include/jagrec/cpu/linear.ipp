#pragma once

#include <algorithm>

#include "jagrec/cpu/product/multiply.hpp"
#include "jagrec/ops/linear.hpp"

namespace jagrec::detail {

inline void run_linear(const Cpu& cpu, const KernelCall& call, bool applies_relu) {
  const TensorRef& output = call.outputs[0];
  if (output.bytes() == 0) return;
  const Index columns = call.operands[1].shape[0];
  const Index depth = call.operands[1].shape[1];
  const Index rows = output.shape.numel() / columns;
  const MatrixView x{call.operands[0].data<const float>(), depth};
  const MatrixView weight{call.operands[1].data<const float>(), depth};
  // Packing the weight costs more than it saves with few rows to share that, or few columns to fill a panel.
  const bool by_dots = rows <= 64 || columns <= 4;
  Product product{
      x,    weight.transposed(), call.operands[2].data<const float>(), output.data<float>(), columns, rows, columns,
      depth};
  product.applies_relu = applies_relu;
  multiply(product, by_dots, cpu, call.scratch);
}

/// A `gate` is only for one product.
inline void run_matmul(const MatMul& op, const Cpu& cpu, const KernelCall& call, const float* gate) {
  const TensorRef& output = call.outputs[0];
  if (output.bytes() == 0) return;
  const MatMulLayout layout(op, call);
  const Index rows = layout.rows;
  const Index columns = layout.columns;
  const Index depth = layout.depth;
  if (depth == 0) return cpu.fill_zero(output.address, output.bytes());
  const auto product = [&](Index i) {
    const float* const a = call.operands[0].data<const float>() + layout.left(i) * rows * depth;
    const float* const b = call.operands[1].data<const float>() + layout.right(i) * depth * columns;
    return Product{.a = op.transpose_left ? MatrixView{a, rows}.transposed() : MatrixView{a, depth},
                   .b = op.transpose_right ? MatrixView{b, depth}.transposed() : MatrixView{b, columns},
                   .c = output.data<float>() + i * rows * columns,
                   .c_stride = columns,
                   .rows = rows,
                   .columns = columns,
                   .depth = depth,
                   .gate = gate};
  };
  // This does not depend on `transpose_right`, so a plan can fold a transpose into the product and change no bit.
  const bool by_dots = columns == 1 && !op.transpose_left;
  if (layout.count == 1) return multiply(product(0), by_dots, cpu, call.scratch);

  const Index room = by_dots ? 0 : product(0).packed_floats();
  float* const packed = call.scratch.take<float>(room * cpu.threads()).data();
  const InstructionSet set = cpu.instruction_set();
  cpu.parallel_for(layout.count, grain_for((rows + columns) * depth), [&](Index begin, Index end, int worker) {
    for (Index i = begin; i < end; ++i) {
      if (by_dots) {
        JAGREC_KERNEL_FOR(set, multiply_by_dots)(product(i));
      } else {
        JAGREC_KERNEL_FOR(set, multiply_by_panels)(product(i), packed + worker * room, nullptr);
      }
    }
  });
}

JAGREC_INLINE void kernel(const LinearOp& /*op*/, const Cpu& cpu, const KernelCall& call) {
  run_linear(cpu, call, false);
}
JAGREC_INLINE void kernel(const LinearRelu& /*op*/, const Cpu& cpu, const KernelCall& call) {
  run_linear(cpu, call, true);
}
JAGREC_INLINE void kernel(const MatMul& op, const Cpu& cpu, const KernelCall& call) {
  run_matmul(op, cpu, call, nullptr);
}

JAGREC_INLINE void kernel(const GatedMatMul& op, const Cpu& cpu, const KernelCall& call) {
  run_matmul(op.product, cpu, call, call.operands[2].data<const float>());
}

}  // namespace jagrec::detail
