#pragma once

#include <algorithm>

#include "jagrec/cpu/product/kernels.hpp"
#include "jagrec/ops/linear.hpp"

namespace jagrec::detail {

/// Cuts `c` into a part for each task.
inline void multiply(const Product& product, bool by_dots, const Cpu& cpu, Scratch& scratch) {
  // Rows without columns take no memory, so there may be any number.
  if (product.rows == 0 || product.columns == 0) return;
  if (product.depth == 0) {
    for (Index i = 0; i < product.rows * product.columns; ++i)
      product.c[i] = product.bias != nullptr ? product.bias[i % product.columns] : 0;
    return;
  }
  // Each part packs its columns of `b` again, so rows are cut only as far as the threads need.
  constexpr double multiplies_per_task = 1 << 20;
  const double work =
      static_cast<double>(std::max<Index>(product.rows, 8) * product.columns) * static_cast<double>(product.depth);
  const auto wanted = static_cast<Index>(std::clamp(work / multiplies_per_task, 1.0, 4.0 * (cpu.threads() - 1) + 1));
  const auto pieces = [](Index size, Index piece) { return (size + piece - 1) / piece; };
  const Index part_columns = by_dots ? 4 * pieces(product.columns, 4 * wanted) : Product::block_columns;
  const Index across = pieces(product.columns, part_columns);
  const Index part_rows = Product::block_rows * pieces(product.rows, Product::block_rows * pieces(wanted, across));

  const Index room = by_dots ? 0 : product.packed_floats();
  float* const packed = scratch.take<float>(room * cpu.threads()).data();
  const InstructionSet set = cpu.instruction_set();
  cpu.parallel_for(pieces(product.rows, part_rows) * across, 1, [&](Index task, Index /*end*/, int worker) {
    const Product part = product.part(task / across * part_rows, task % across * part_columns, part_rows, part_columns);
    if (by_dots) {
      JAGREC_KERNEL_FOR(set, multiply_by_dots)(part);
    } else {
      JAGREC_KERNEL_FOR(set, multiply_by_panels)(part, packed + worker * room);
    }
  });
}

JAGREC_INLINE void kernel(const LinearOp& /*op*/, const Cpu& cpu, const KernelCall& call) {
  const TensorRef& output = call.outputs[0];
  if (output.bytes() == 0) return;
  const Index columns = call.operands[1].shape[0];
  const Index depth = call.operands[1].shape[1];
  const Index rows = output.shape.numel() / columns;
  const MatrixView x{call.operands[0].data<const float>(), depth};
  const MatrixView weight{call.operands[1].data<const float>(), depth};
  // Packing the weight costs more than it saves with few rows to share that, or few columns to fill a panel.
  const bool by_dots = rows <= 64 || columns <= 4;
  multiply({x, weight.transposed(), call.operands[2].data<const float>(), output.data<float>(), columns, rows, columns,
            depth},
           by_dots, cpu, call.scratch);
}

JAGREC_INLINE void kernel(const MatMul& op, const Cpu& cpu, const KernelCall& call) {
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
    return Product{op.transpose_left ? MatrixView{a, rows}.transposed() : MatrixView{a, depth},
                   op.transpose_right ? MatrixView{b, depth}.transposed() : MatrixView{b, columns},
                   nullptr,
                   output.data<float>() + i * rows * columns,
                   columns,
                   rows,
                   columns,
                   depth};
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
        JAGREC_KERNEL_FOR(set, multiply_by_panels)(product(i), packed + worker * room);
      }
    }
  });
}

}  // namespace jagrec::detail
