#pragma once

#include <algorithm>
#include <concepts>

#include "jagrec/cpu/broadcast.hpp"
#include "jagrec/cpu/eigen.hpp"
#include "jagrec/ops/linear.hpp"

namespace jagrec::detail {

/// c += a·b, where each of `a` and `b` is a ConstMatrixMap or its transpose. Every product goes through here, since
/// each kind of operand costs a second to compile. Eigen packs an operand on the stack if that takes at most 128 KiB,
/// and otherwise calls malloc, so it is handed tiles of that size. They run as fast as the whole.
template <class Left, class Right>
void add_product(MatrixMap c, const Left& a, const Right& b) {
  constexpr Index most_packed = (128 << 10) / sizeof(float);
  constexpr Index side = 128;
  const Index depth = c.rows() == 1 ? most_packed : most_packed / side;  // A product of one row packs nothing.
  for (Index row = 0; row < c.rows(); row += side) {
    for (Index column = 0; column < c.cols(); column += side) {
      auto tile = c.block(row, column, std::min(side, c.rows() - row), std::min(side, c.cols() - column));
      for (Index first = 0; first < a.cols(); first += depth) {
        const Index count = std::min(depth, a.cols() - first);
        tile.noalias() += a.block(row, first, tile.rows(), count) * b.block(first, column, count, tile.cols());
      }
    }
  }
}

/// Calls `body(first_row, block)` for blocks of the rows of a product whose inner size is `depth`.
template <class Body>
void for_each_row_block(const Cpu& cpu, const TensorRef& product, Index depth, const Body& body) {
  // Each block packs the right operand again, which takes a few percent of the time at this height.
  constexpr Index least_rows = 128;
  constexpr Index multiplies_per_element = 32;  // As many as take the time of touching one element in memory.
  const Index columns = product.shape[1];
  if (columns == 0) return;  // Rows without columns take no memory, so there may be any number.
  const Index grain = std::max(least_rows, grain_for(columns * depth / multiplies_per_element));
  cpu.parallel_for(product.shape[0], grain, [&](Index begin, Index end, int /*worker*/) {
    body(begin, MatrixMap(product.data<float>() + begin * columns, end - begin, columns));
  });
}

inline void kernel(const LinearOp& /*op*/, const Cpu& cpu, const KernelCall& call) {
  const float* x = call.operands[0].data<const float>();
  const ConstMatrixMap weight = map_matrix(call.operands[1]);
  const TensorRef& bias = call.operands[2];
  const Index depth = weight.cols();
  for_each_row_block(cpu, call.outputs[0], depth, [&](Index first, MatrixMap y) {
    for (Index row = 0; row < y.rows(); ++row) {
      float* const start = y.data() + row * y.cols();
      bias.present() ? std::copy_n(bias.data<const float>(), y.cols(), start) : std::fill_n(start, y.cols(), 0.0F);
    }
    add_product(y, map_matrix(x + first * depth, y.rows(), depth, depth), weight.transpose());
  });
}

void kernel(const std::same_as<MatMul> auto& op, const Cpu& cpu, const KernelCall& call) {
  const ConstMatrixMap a = map_matrix(call.operands[0]);
  const ConstMatrixMap b = map_matrix(call.operands[1]);
  for_each_row_block(cpu, call.outputs[0], b.rows(), [&](Index first, MatrixMap c) {
    c.setZero();
    if (b.rows() == 0) return;
    if (op.transpose_left) {
      const ConstMatrixMap columns = map_matrix(a.data() + first, a.rows(), c.rows(), a.cols());
      add_product(c, columns.transpose(), b);
    } else {
      add_product(c, map_matrix(a.data() + first * a.cols(), c.rows(), a.cols(), a.cols()), b);
    }
  });
}

}  // namespace jagrec::detail
