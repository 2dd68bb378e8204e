#pragma once

#include <numeric>

#include "jagrec/cpu/cast.hpp"
#include "jagrec/ops/columns.hpp"

namespace jagrec::detail {

/// Calls `visit(block, input_at, output_at, count)` for each run of elements that a plan moves. `matrix` is any of its
/// inputs.
template <class Visit>
void for_each_run(const ColumnPlan& plan, const Shape& matrix, const Cpu& cpu, const Visit& visit) {
  const Index rows = plan.axis == 1 ? matrix[0] : 1;
  const Index depth = plan.axis == 1 ? 1 : matrix[1];
  const Index width = std::accumulate(plan.output_widths.begin(), plan.output_widths.end(), Index{0});
  if (width == 0) return;  // Rows without columns take no memory, so there may be any number.
  cpu.parallel_for(rows, grain_for(width), [&](Index begin, Index end, int /*worker*/) {
    for (Index row = begin; row < end; ++row) {
      for (const ColumnBlock& block : plan.blocks) {
        visit(block, (row * plan.input_widths[block.input] + block.input_column) * depth,
              (row * plan.output_widths[block.output] + block.output_column) * depth, block.width * depth);
      }
    }
  });
}

inline void kernel(const GatherColumns& op, const Cpu& cpu, const KernelCall& call) {
  for_each_run(op.plan(), call.operands[0].shape, cpu,
               [&](const ColumnBlock& block, Index from, Index to, Index count) {
                 const TensorRef& input = call.operands[block.input];
                 const TensorRef& output = call.outputs[block.output];
                 convert(input.dtype, element_at(input, from), output.dtype, element_at(output, to), count);
               });
}

inline void kernel(const ScatterColumns& op, const Cpu& cpu, const KernelCall& call) {
  for (const TensorRef& output : call.outputs) cpu.fill_zero(output.address, output.bytes());
  for_each_run(op.plan, call.outputs[0].shape, cpu, [&](const ColumnBlock& block, Index to, Index from, Index count) {
    if (!call.operands[block.output].present()) return;
    const float* const terms = call.operands[block.output].data<const float>() + from;
    float* const sums = call.outputs[block.input].data<float>() + to;
    for (Index i = 0; i < count; ++i) sums[i] += terms[i];
  });
}

}  // namespace jagrec::detail
