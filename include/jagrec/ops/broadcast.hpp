#pragma once

#include <algorithm>
#include <array>
#include <span>
#include <string_view>

#include "jagrec/graph/backward.hpp"
#include "jagrec/graph/call.hpp"

namespace jagrec::detail {

/// `shape` with leading ones, up to the highest rank.
inline std::array<Index, Shape::max_rank> padded_sizes(const Shape& shape) {
  std::array<Index, Shape::max_rank> sizes{1, 1, 1, 1};
  std::copy_backward(shape.begin(), shape.end(), sizes.end());
  return sizes;
}

/// NumPy's rule: shapes align at their last axes, and a size of 1 stretches.
inline Shape broadcast_shapes(const Signature& types, const Shape& a, const Shape& b) {
  std::array sizes = padded_sizes(a);
  const std::array others = padded_sizes(b);
  for (int axis = 0; axis < Shape::max_rank; ++axis) {
    if (others[axis] == 1) continue;
    if (sizes[axis] != 1 && !may_equal(sizes[axis], others[axis])) {
      types.fail("expected shapes that broadcast, got ", a, " and ", b);
    }
    if (sizes[axis] == 1 || sizes[axis] == dynamic) sizes[axis] = others[axis];
  }
  return Shape(std::span<const Index>(sizes).last(std::max(a.rank(), b.rank())));
}

/// Undoes a broadcast: sums the first operand down to the shape of the second.
struct SumLike {
  static constexpr std::string_view name = "sum_like";

  static void infer(const Signature& types) {
    types.expect_operands(2);
    const Shape& wide = types.expect(0, "a gradient", DType::float32);
    if (!may_equal(broadcast_shapes(types, wide, types[1].shape), wide)) {
      types.fail("cannot sum ", wide, " down to ", types[1].shape);
    }
    types.add_output({DType::float32, types[1].shape});
  }
};

/// The gradient of an operand that may have been broadcast. Whether a dynamic size was 1 is only known at run time.
template <Backend B>
Tensor<float, B> sum_like(const Tensor<float, B>& gradient, const Tensor<float, B>& operand) {
  const bool same = gradient.type() == operand.type() && operand.type().shape.numel() != dynamic;
  return same ? gradient : call_float(SumLike{}, gradient, operand);
}

}  // namespace jagrec::detail
