#pragma once

#include <algorithm>
#include <array>

#include "jagrec/cpu/broadcast.hpp"
#include "jagrec/cpu/eigen.hpp"
#include "jagrec/ops/elementwise.hpp"

namespace jagrec::detail {

inline void kernel(const Constant& op, const Cpu& /*cpu*/, const KernelCall& call) {
  *call.outputs[0].data<float>() = op.value;
}

template <UnaryFunction F>
void kernel(const Unary<F>& /*op*/, const Cpu& cpu, const KernelCall& call) {
  cpu.parallel_for(call.outputs[0].shape.numel(), elements_per_task, [&](Index begin, Index end, int /*worker*/) {
    const ConstArrayMap x(call.operands[0].data<const float>() + begin, end - begin);
    ArrayMap y(call.outputs[0].data<float>() + begin, end - begin);
    if constexpr (F == UnaryFunction::negate) y = -x;
    if constexpr (F == UnaryFunction::abs) y = x.abs();
    if constexpr (F == UnaryFunction::relu) y = (x < 0.0F).select(0.0F, x);
    if constexpr (F == UnaryFunction::sigmoid) y = x.logistic();
    if constexpr (F == UnaryFunction::tanh) y = x.tanh();
    if constexpr (F == UnaryFunction::exp) y = x.exp();
    if constexpr (F == UnaryFunction::log) y = x.log();
    if constexpr (F == UnaryFunction::sqrt) y = x.sqrt();
  });
}

template <BinaryFunction F>
void apply_binary(const float* left, const float* right, float* result, Index count) {
  const ConstArrayMap a(left, count);
  const ConstArrayMap b(right, count);
  ArrayMap y(result, count);
  if constexpr (F == BinaryFunction::add) y = a + b;
  if constexpr (F == BinaryFunction::subtract) y = a - b;
  if constexpr (F == BinaryFunction::multiply) y = a * b;
  if constexpr (F == BinaryFunction::divide) y = a / b;
  // Where neither comparison holds, one side is NaN and so is the sum.
  if constexpr (F == BinaryFunction::maximum) y = (a < b).select(b, (b <= a).select(a, a + b));
  if constexpr (F == BinaryFunction::minimum) y = (b < a).select(b, (a <= b).select(a, a + b));
  if constexpr (F == BinaryFunction::gate) y = (b > 0.0F).select(a, 0.0F);
  if constexpr (F == BinaryFunction::squared_error) y = (a - b).square();
  if constexpr (F == BinaryFunction::logistic_loss) y = a.max(0.0F) - a * b + (-a.abs()).exp().log1p();
}

/// Applies `function` over broadcast operands. A stretched element is first repeated into a small buffer, so that each
/// function needs only the one loop, over two arrays.
inline void broadcast_binary(void (*function)(const float*, const float*, float*, Index), const Cpu& cpu,
                             const KernelCall& call) {
  constexpr Index buffer_size = 256;
  const TensorRef& result = call.outputs[0];
  const BroadcastRows rows(result.shape, call.operands[0].shape, call.operands[1].shape);
  cpu.parallel_for(result.shape.numel(), elements_per_task, [&](Index begin, Index end, int /*worker*/) {
    std::array<float, buffer_size> buffer;  // At most one operand is stretched.
    for (Index count = 0; begin < end; begin += count) {
      const Index row = begin / rows.width();
      const Index column = begin % rows.width();
      count = std::min(end - begin, rows.width() - column);
      if (rows.is_stretched(0) || rows.is_stretched(1)) count = std::min(count, buffer_size);
      const auto elements = [&](int operand) -> const float* {
        const float* start = call.operands[operand].data<const float>() + rows.start(operand, row);
        if (!rows.is_stretched(operand)) return start + column;
        std::fill_n(buffer.begin(), count, *start);
        return buffer.data();
      };
      function(elements(0), elements(1), result.data<float>() + begin, count);
    }
  });
}

template <BinaryFunction F>
void kernel(const Binary<F>& /*op*/, const Cpu& cpu, const KernelCall& call) {
  broadcast_binary(&apply_binary<F>, cpu, call);
}

}  // namespace jagrec::detail
