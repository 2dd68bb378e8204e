#pragma once

#include <algorithm>

#include "jagrec/cpu/broadcast.hpp"
#include "jagrec/cpu/product/kernels.hpp"
#include "jagrec/ops/linear.hpp"

namespace jagrec::detail {

/// Whether packing `b` would cost more than it saves: there are few rows to share that, or few columns to fill a panel.
inline bool suits_dots(const Product& product) {
  const bool is_contiguous = product.a.column_stride == 1 && product.b.row_stride == 1;
  return is_contiguous && (product.rows <= 64 || product.columns <= 4);
}

/// Cuts `c` into a part for each task.
inline void multiply(const Product& product, const Cpu& cpu, Scratch& scratch) {
  // Rows without columns take no memory, so there may be any number.
  if (product.rows == 0 || product.columns == 0) return;
  if (product.depth == 0) {
    for (Index i = 0; i < product.rows * product.columns; ++i)
      product.c[i] = product.bias != nullptr ? product.bias[i % product.columns] : 0;
    return;
  }
  // Each part packs its columns of `b` again, so rows are cut only as far as the threads need.
  constexpr double multiplies_per_task = 1 << 20;
  const bool by_dots = suits_dots(product);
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
    by_dots ? JAGREC_KERNEL_FOR(set, multiply_by_dots)(part)
            : JAGREC_KERNEL_FOR(set, multiply_by_panels)(part, packed + worker * room);
  });
}

inline MatrixView view_matrix(const TensorRef& matrix) { return {matrix.data<const float>(), matrix.shape[1]}; }

inline void multiply_into(const KernelCall& call, const MatrixView& a, const MatrixView& b, Index depth,
                          const float* bias, const Cpu& cpu) {
  const TensorRef& c = call.outputs[0];
  multiply({a, b, bias, c.data<float>(), c.shape[1], c.shape[0], c.shape[1], depth}, cpu, call.scratch);
}

inline void kernel(const LinearOp& /*op*/, const Cpu& cpu, const KernelCall& call) {
  const TensorRef& weight = call.operands[1];
  multiply_into(call, view_matrix(call.operands[0]), view_matrix(weight).transposed(), weight.shape[1],
                call.operands[2].data<const float>(), cpu);
}

inline void kernel(const MatMul& op, const Cpu& cpu, const KernelCall& call) {
  const MatrixView a = view_matrix(call.operands[0]);
  const TensorRef& b = call.operands[1];
  multiply_into(call, op.transpose_left ? a.transposed() : a, view_matrix(b), b.shape[0], nullptr, cpu);
}

}  // namespace jagrec::detail
