#pragma once

#include <algorithm>
#include <array>
#include <concepts>
#include <numeric>
#include <span>

#include "jagrec/cpu/cast.hpp"
#include "jagrec/cpu/eigen.hpp"
#include "jagrec/ops/broadcast.hpp"

namespace jagrec::detail {

/// Sees a shape as rows, and finds each row in the operands that were broadcast to it. A row is as many of the last
/// axes as every operand either has in full or stretches from one element.
class BroadcastRows {
 public:
  BroadcastRows(const Shape& full, const Shape& a, const Shape& b)
      : full_(padded_sizes(full)), operands_{padded_sizes(a), padded_sizes(b)} {
    for (; row_axis_ > 0; --row_axis_) {
      const int axis = row_axis_ - 1;
      if (full_[axis] == 1) continue;
      const std::array stretched{operands_[0][axis] == 1, operands_[1][axis] == 1};
      if (width_ != 1 && stretched != stretched_) break;
      stretched_ = stretched;
      width_ *= full_[axis];
    }
  }

  Index width() const { return width_; }

  /// Whether one element of the operand stands for a whole row.
  bool is_stretched(int operand) const { return stretched_[operand]; }

  /// Where `row` starts in the operand.
  Index start(int operand, Index row) const {
    Index position = 0;
    Index stride = stretched_[operand] ? 1 : width_;
    for (int axis = row_axis_ - 1; axis >= 0 && row > 0; row /= full_[axis--]) {
      if (operands_[operand][axis] != 1) position += row % full_[axis] * stride;
      stride *= operands_[operand][axis];
    }
    return position;
  }

 private:
  std::array<Index, Shape::max_rank> full_;
  std::array<std::array<Index, Shape::max_rank>, 2> operands_;
  std::array<bool, 2> stretched_{};
  int row_axis_ = Shape::max_rank;
  Index width_ = 1;
};

/// Accumulated in double, and in an order that does not depend on where the elements lie in memory.
inline double sum_of(const float* elements, Index count) { return std::accumulate(elements, elements + count, 0.0); }

/// Sums in double, but for a few consecutive rows at a time, which vectors of floats add faster.
void kernel(const std::same_as<SumLike> auto& /*op*/, const Cpu& /*cpu*/, const KernelCall& call) {
  constexpr Index rows_at_a_time = 64;
  const auto* const wide = call.operands[0].data<const float>();
  const Shape& shape = call.operands[0].shape;
  const TensorRef& narrow = call.outputs[0];
  if (narrow.shape.numel() == shape.numel()) {
    std::copy_n(wide, shape.numel(), narrow.data<float>());
    return;
  }
  const BroadcastRows rows(shape, shape, narrow.shape);
  const Index width = rows.width();
  const Index count = width > 0 ? shape.numel() / width : 0;
  const std::span<double> totals = call.scratch.take<double>(narrow.shape.numel());
  std::ranges::fill(totals, 0);
  for (Index row = 0; row < count;) {
    const Index start = rows.start(1, row);
    if (rows.is_stretched(1)) {
      totals[start] += sum_of(wide + row++ * width, width);
      continue;
    }
    ArrayMap sums(narrow.data<float>() + start, width);
    sums = ConstArrayMap(wide + row * width, width);
    const Index end = std::min(row + rows_at_a_time, count);
    for (++row; row < end && rows.start(1, row) == start; ++row) sums += ConstArrayMap(wide + row * width, width);
    for (Index i = 0; i < width; ++i) totals[start + i] += sums[i];
  }
  convert(DType::float64, totals.data(), DType::float32, narrow.address, std::ssize(totals));
}

}  // namespace jagrec::detail
