#pragma once

#include <algorithm>

#include "jagrec/cpu/broadcast.hpp"
#include "jagrec/ops/reduce.hpp"

namespace jagrec::detail {

template <bool Mean>
void kernel(const Reduce<Mean>& /*op*/, const Cpu& /*cpu*/, const KernelCall& call) {
  const Index count = call.operands[0].shape.numel();
  const double total = sum_of(call.operands[0].data<const float>(), count);
  *call.outputs[0].data<float>() = static_cast<float>(Mean && count > 0 ? total / static_cast<double>(count) : total);
}

inline void kernel(const Spread& op, const Cpu& /*cpu*/, const KernelCall& call) {
  const Index count = call.outputs[0].shape.numel();
  const float gradient = *call.operands[0].data<const float>();
  std::fill_n(call.outputs[0].data<float>(), count,
              op.mean && count > 0 ? gradient / static_cast<float>(count) : gradient);
}

}  // namespace jagrec::detail
