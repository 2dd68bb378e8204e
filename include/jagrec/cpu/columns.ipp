#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <numeric>
#include <span>

#include "jagrec/cpu/simd/sets.hpp"
#include "jagrec/formats/convert.hpp"
#include "jagrec/ops/columns.hpp"
#include "jagrec/ops/rejections.hpp"

namespace jagrec::detail {

/// A ColumnBlock of one call, in bytes.
struct ColumnRun {
  const std::byte* from;
  std::byte* to;
  Index from_stride;
  Index to_stride;
  Index bytes;
};

}  // namespace jagrec::detail

#define JAGREC_KERNELS "jagrec/cpu/copy_columns.inc"
#include "jagrec/cpu/simd/for_each_set.inc"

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

/// Runs a plan along axis 1 that converts nothing.
inline void copy_blocks(const ColumnPlan& plan, const Cpu& cpu, const KernelCall& call) {
  const Index element = size_of(call.operands[0].dtype);
  const std::span<ColumnRun> runs = call.scratch.take<ColumnRun>(std::ssize(plan.blocks));
  Index row_bytes = 0;
  bool has_whole_lines = true;
  for (ColumnRun* run = runs.data(); const ColumnBlock& block : plan.blocks) {
    *run = {element_at(call.operands[block.input], block.input_column),
            element_at(call.outputs[block.output], block.output_column), plan.input_widths[block.input] * element,
            plan.output_widths[block.output] * element, block.width * element};
    has_whole_lines = has_whole_lines && run->bytes % cache_line_bytes == 0;
    row_bytes += run++->bytes;
  }
  const Index rows = call.operands[0].shape[0];
  const bool stream = has_whole_lines && rows * row_bytes >= streamed_output_bytes;
  const auto copy = JAGREC_KERNEL_FOR(cpu.instruction_set(), copy_columns);
  // A task's first row is not prefetched, so it has several.
  const Index grain = std::max<Index>(grain_for(row_bytes / element), rows / (8 * cpu.threads()));
  cpu.parallel_for(rows, grain, [&](Index begin, Index end, int /*worker*/) {
    copy(runs, begin, end, stream);
    finish_streaming();
  });
}

/// Throws for the first element that a regroup would make infinite, whichever thread has met one.
[[gnu::cold]] inline void check_regrouped(const GatherColumns& op, const KernelCall& call) {
  for_each_run(op.plan(), call.operands[0].shape, Cpu{},
               [&](const ColumnBlock& block, Index from, Index to, Index count) {
                 const TensorRef& input = call.operands[block.input];
                 const DType dtype = call.outputs[block.output].dtype;
                 if (const auto found = find_overflow(input.dtype, element_at(input, from), dtype, count)) {
                   reject_overflow_in_group(op.group_names()[block.output], dtype, found->value, to + found->position);
                 }
               });
}

JAGREC_INLINE void kernel(const GatherColumns& op, const Cpu& cpu, const KernelCall& call) {
  if (std::ranges::all_of(call.outputs, [](const TensorRef& output) { return output.bytes() == 0; })) return;
  if (op.plan().axis == 1 && call.outputs[0].dtype == call.operands[0].dtype) return copy_blocks(op.plan(), cpu, call);
  for_each_run(op.plan(), call.operands[0].shape, cpu,
               [&](const ColumnBlock& block, Index from, Index to, Index count) {
                 const TensorRef& input = call.operands[block.input];
                 const TensorRef& output = call.outputs[block.output];
                 if (find_overflow(input.dtype, element_at(input, from), output.dtype, count))
                   check_regrouped(op, call);
                 convert(input.dtype, element_at(input, from), output.dtype, element_at(output, to), count);
               });
}

JAGREC_INLINE void kernel(const ScatterColumns& op, const Cpu& cpu, const KernelCall& call) {
  for (const TensorRef& output : call.outputs) cpu.fill_zero(output.address, output.bytes());
  for_each_run(op.plan, call.outputs[0].shape, cpu, [&](const ColumnBlock& block, Index to, Index from, Index count) {
    if (!call.operands[block.output].present()) return;
    const float* const terms = call.operands[block.output].data<const float>() + from;
    float* const sums = call.outputs[block.input].data<float>() + to;
    for (Index i = 0; i < count; ++i) sums[i] += terms[i];
  });
}

}  // namespace jagrec::detail
