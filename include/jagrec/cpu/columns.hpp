#pragma once

#include <cstddef>
#include <cstring>
#include <numeric>

#include "jagrec/ops/columns.hpp"

namespace jagrec::detail {

inline Index row_grain(const ColumnPlan& plan) {
  return grain_for(std::accumulate(plan.output_widths.begin(), plan.output_widths.end(), Index{0}));
}

inline void kernel(const GatherColumns& op, const Cpu& cpu, const KernelCall& call) {
  const ColumnPlan& plan = op.plan();
  const Index element = size_of(call.operands[0].dtype);
  cpu.parallel_for(call.operands[0].shape[0], row_grain(plan), [&](Index begin, Index end, int /*worker*/) {
    for (Index row = begin; row < end; ++row) {
      for (const ColumnBlock& block : plan.blocks) {
        if (block.width == 0) continue;
        const Index from = row * plan.input_widths[block.input] + block.input_column;
        const Index to = row * plan.output_widths[block.output] + block.output_column;
        std::memcpy(call.outputs[block.output].data<std::byte>() + to * element,
                    call.operands[block.input].data<const std::byte>() + from * element, block.width * element);
      }
    }
  });
}

inline void kernel(const ScatterColumns& op, const Cpu& cpu, const KernelCall& call) {
  const ColumnPlan& plan = op.plan;
  for (const TensorRef& output : call.outputs) cpu.fill_zero(output.address, output.bytes());
  cpu.parallel_for(call.outputs[0].shape[0], row_grain(plan), [&](Index begin, Index end, int /*worker*/) {
    for (Index row = begin; row < end; ++row) {
      for (const ColumnBlock& block : plan.blocks) {
        if (!call.operands[block.output].present()) continue;
        const float* from = call.operands[block.output].data<const float>() + row * plan.output_widths[block.output] +
                            block.output_column;
        float* to = call.outputs[block.input].data<float>() + row * plan.input_widths[block.input] + block.input_column;
        for (Index column = 0; column < block.width; ++column) to[column] += from[column];
      }
    }
  });
}

}  // namespace jagrec::detail
