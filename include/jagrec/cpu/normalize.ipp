#pragma once

#include <algorithm>
#include <cmath>
#include <limits>

#include "jagrec/cpu/elementwise.ipp"
#include "jagrec/ops/normalize.hpp"

#define JAGREC_KERNELS "jagrec/cpu/normalize.inc"
#include "jagrec/cpu/simd/for_each_set.inc"

namespace jagrec::detail {

JAGREC_INLINE void softmax_lines(const Cpu& cpu, const SoftmaxLines& softmax, const KernelCall& call) {
  const auto of_row = JAGREC_KERNEL_FOR(cpu.instruction_set(), softmax_row);
  const Lines& lines = softmax.lines;
  const Index room = lines.step == 1 ? 0 : whole_lines(lines.length);
  float* const rows = call.scratch.take<float>(room * cpu.threads()).data();
  cpu.parallel_for(lines.count, grain_for(lines.length), [&](Index begin, Index end, int worker) {
    float* const row = rows + worker * room;
    for (Index line = begin; line < end; ++line) {
      const Index start = lines.step == 1 ? line * lines.length : lines.start(line);
      const float* const x = call.operands[0].data<const float>() + start;
      float* const y = call.outputs[0].data<float>() + start;
      if (lines.step == 1) {
        of_row(x, y, lines.length, softmax.takes_log);
        continue;
      }
      for (Index i = 0; i < lines.length; ++i) row[i] = x[i * lines.step];
      of_row(row, row, lines.length, softmax.takes_log);
      for (Index i = 0; i < lines.length; ++i) y[i * lines.step] = row[i];
    }
  });
}

JAGREC_INLINE void normalize_rows(const Cpu& cpu, const NormRows& norm) {
  const auto of_row = JAGREC_KERNEL_FOR(cpu.instruction_set(), normalize_row);
  for_each_item(cpu, norm.rows, norm.width, [&](Index row) { of_row(norm, row); });
}

}  // namespace jagrec::detail
