#pragma once

#include <algorithm>

#include "jagrec/cpu/normalize_kernels.hpp"

namespace jagrec::detail {

JAGREC_INLINE void softmax_lines(const Cpu& cpu, const SoftmaxLines& softmax, const KernelCall& call) {
  const Lines& lines = softmax.lines;
  const auto* const x = call.operands[0].data<const float>();
  auto* const y = call.outputs[0].data<float>();
  if (call.outputs[0].bytes() == 0) return;
  if (lines.step == 1) {
    const auto of_row = JAGREC_KERNEL_FOR(cpu.instruction_set(), softmax_row);
    return for_each_item(cpu, lines.count, lines.length, [&](Index line) {
      of_row(x + line * lines.length, y + line * lines.length, lines.length, softmax.takes_log);
    });
  }
  constexpr Index most_columns = 64;
  const auto of_columns = JAGREC_KERNEL_FOR(cpu.instruction_set(), softmax_columns);
  const Index pieces = (lines.step + most_columns - 1) / most_columns;
  for_each_item(cpu, lines.count / lines.step * pieces, lines.length * (lines.step / pieces), [&](Index piece) {
    const Index column = piece % pieces * most_columns;
    const Index start = piece / pieces * lines.length * lines.step + column;
    of_columns(x + start, y + start, std::min(most_columns, lines.step - column), lines.length, lines.step,
               softmax.takes_log);
  });
}

template <class Visit>
void for_each_norm_group(const Cpu& cpu, const NormRows& norm, const Visit& visit) {
  constexpr Index rows = portable::norm_group_rows;
  for_each_item(cpu, (norm.rows + rows - 1) / rows, rows * norm.width, visit);
}

JAGREC_INLINE void normalize_rows(const Cpu& cpu, const NormRows& norm) {
  const auto of_group = JAGREC_KERNEL_FOR(cpu.instruction_set(), normalize_group);
  for_each_norm_group(cpu, norm, [&](Index group) { of_group(norm, group); });
}

JAGREC_INLINE void differentiate_rows(const Cpu& cpu, const NormRows& norm, const float* incoming,
                                      float* weight_terms) {
  const auto of_group = JAGREC_KERNEL_FOR(cpu.instruction_set(), differentiate_group);
  for_each_norm_group(cpu, norm, [&](Index group) { of_group(norm, incoming, weight_terms, group); });
}

}  // namespace jagrec::detail
