#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstring>

#include "jagrec/cpu/simd/sets.hpp"
#include "jagrec/formats/elements.hpp"
#include "jagrec/ops/primitives.hpp"
#include "jagrec/ops/rejections.hpp"

#define JAGREC_KERNELS "jagrec/cpu/sum_rows.inc"
#include "jagrec/cpu/simd/for_each_set.inc"

namespace jagrec::detail {

template <std::size_t Bytes>
void copy_spaced(const std::byte* from, Index from_step, std::byte* to, Index to_step, Index count) {
  for (Index i = 0; i < count; ++i) std::memcpy(to + i * to_step * Bytes, from + i * from_step * Bytes, Bytes);
}

JAGREC_INLINE void copy_strided(const Cpu& cpu, const StridedCopy& copy) {
  const Index bytes = copy.element_bytes;
  const Index step = copy.strides.run_step();
  const auto spaced = bytes == 8   ? &copy_spaced<8>
                      : bytes == 4 ? &copy_spaced<4>
                      : bytes == 2 ? &copy_spaced<2>
                                   : &copy_spaced<1>;
  cpu.parallel_for(copy.count, elements_per_task, [&](Index begin, Index end, int /*worker*/) {
    copy.strides.for_each_run(begin, end, [&](Index number, Index position, Index count) {
      const auto* const from =
          static_cast<const std::byte*>(copy.from) + (copy.writes_strided ? number : position) * bytes;
      auto* const to = static_cast<std::byte*>(copy.to) + (copy.writes_strided ? position : number) * bytes;
      if (step == 1) {
        std::memcpy(to, from, count * bytes);
      } else {
        spaced(from, copy.writes_strided ? 1 : step, to, copy.writes_strided ? step : 1, count);
      }
    });
  });
}

/// In an order that does not depend on where the elements lie in memory. Several sums keep the adder busy.
inline double sum_of(const float* elements, Index count) {
  std::array<double, 4> sums{};
  Index i = 0;
  for (; i + 4 <= count; i += 4) {
    for (Index j = 0; j < 4; ++j) sums[j] += elements[i + j];
  }
  for (; i < count; ++i) sums[0] += elements[i];
  return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

inline constexpr Index most_summed_columns = 256;

/// `width` neighbouring outputs, whose terms are rows. A few rows at a time are summed as floats, which is faster.
inline void sum_rows(InstructionSet set, const float* first, const ReducedAxes& axes, Index width, double divisor,
                     float* outputs) {
  constexpr Index rows_at_a_time = 64;
  const auto add = JAGREC_KERNEL_FOR(set, add_rows);
  std::array<double, most_summed_columns> totals;
  std::fill_n(totals.begin(), width, 0);
  std::array<Index, rows_at_a_time> places;
  for (Index row = 0; row < axes.terms; row += rows_at_a_time) {
    const Index count = std::min(rows_at_a_time, axes.terms - row);
    for (Index i = 0; i < count; ++i) places[i] = axes.reduced(row + i);
    add(first, places.data(), count, width, outputs);
    for (Index i = 0; i < width; ++i) totals[i] += outputs[i];
  }
  for (Index i = 0; i < width; ++i) outputs[i] = static_cast<float>(totals[i] / divisor);
}

JAGREC_INLINE void sum_down(const Cpu& cpu, Scratch& /*scratch*/, const TensorRef& wide, const TensorRef& narrow,
                            Index divisor) {
  if (wide.bytes() == 0) return cpu.fill_zero(narrow.address, narrow.bytes());
  const ReducedAxes axes(wide.shape, narrow.shape);
  const auto* const elements = wide.data<const float>();
  auto* const outputs = narrow.data<float>();
  if (axes.reduced.rank > 0 && axes.reduced.run_step() == 1) {
    return for_each_item(cpu, axes.outputs, axes.terms, [&](Index i) {
      const float* const first = elements + axes.kept(i);
      const Index run = axes.reduced.run_length();
      double total = 0;
      for (Index term = 0; term < axes.terms; term += run) total += sum_of(first + axes.reduced(term), run);
      outputs[i] = static_cast<float>(total / static_cast<double>(divisor));
    });
  }
  const Index width = axes.kept.run_length();
  const Index pieces = (width + most_summed_columns - 1) / most_summed_columns;
  for_each_item(cpu, axes.outputs / width * pieces, axes.terms * (width / pieces), [&](Index piece) {
    const Index column = piece % pieces * most_summed_columns;
    const Index i = piece / pieces * width + column;
    sum_rows(cpu.instruction_set(), elements + axes.kept(i), axes, std::min(most_summed_columns, width - column),
             static_cast<double>(divisor), outputs + i);
  });
}

JAGREC_INLINE void check_indices(const Cpu& /*cpu*/, std::string_view operation, const TensorRef& indices, Index size) {
  for (Index i = 0, count = indices.shape.numel(); i < count; ++i) {
    const Index index = load_integer(indices.address, i, indices.dtype);
    if (!is_row(index, size)) reject_index(operation, index, size, i);
  }
}

}  // namespace jagrec::detail
