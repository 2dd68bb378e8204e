#pragma once

#include <algorithm>
#include <array>
#include <cstring>
#include <limits>
#include <span>

#include "jagrec/cpu/product/packed_kernels.hpp"

namespace jagrec::detail {

/// Rounds the product's sources to its format, as a matrix of `words` in each row, which becomes its one source.
inline void round_inputs(PackedProduct& product, std::span<const InputRun> inputs, Index words,
                         const PackedKernel& kernel, const Cpu& cpu, Scratch& scratch) {
  const bool is_int8 = product.layout.dtype == DType::int8;
  const Index stride = whole_lines(words * kernel.parts);
  const Index count = inputs.back().input + inputs.back().count;
  const bool is_in_place = inputs.size() == 1 && inputs.front().input == 0;
  float* const rounded = scratch.take<float>(checked_mul(product.rows, stride)).data();
  RowCoding* const codings = scratch.take<RowCoding>(product.rows).data();
  const Index at_a_time = std::clamp<Index>(2048 / count, 1, RowsToRound::most);
  const Index per_worker = at_a_time * whole_lines(count);
  float* const joined = scratch.take<float>(per_worker * cpu.threads()).data();
  const auto input_at = [&](const InputRun& run, Index row) {
    const WordMatrix& source = product.sources[run.source];
    return WordMatrix{source.data + row * source.row_stride + run.column, source.row_stride};
  };
  cpu.parallel_for(product.rows, grain_for(count), [&](Index begin, Index end, int worker) {
    float* const own = joined + worker * per_worker;
    if (!is_in_place) std::fill_n(own, per_worker, 0.0F);
    for (Index row = begin; row < end; row += at_a_time) {
      const RowsToRound rows{is_in_place ? input_at(inputs.front(), row) : WordMatrix{own, whole_lines(count)},
                             std::min(at_a_time, end - row), count, rounded + row * stride, stride};
      for (Index i = 0; !is_in_place && i < rows.count; ++i) {
        for (const InputRun& run : inputs)
          std::copy_n(input_at(run, row + i).data, run.count, own + i * whole_lines(count) + run.input);
      }
      if (is_int8) JAGREC_KERNEL_FOR(kernel.set, round_to_bytes)(rows, kernel.code_shift, codings + row);
      if (!is_int8) JAGREC_KERNEL_FOR(kernel.set, round_to_bfloat16)(rows, kernel.parts);
    }
  });
  const std::span<WordMatrix> source = scratch.take<WordMatrix>(1);
  source[0] = {rounded, stride};
  product.sources = source;
  product.codings = is_int8 ? codings : nullptr;
}

/// For a product of one row of floats. Its weights are finite, so a 0 adds nothing.
inline void list_non_zeros(PackedProduct& product, Scratch& scratch) {
  constexpr Index spare = 16;
  const Index words = product.layout.words();
  NonZero* const entries = scratch.take<NonZero>(words + spare + 1).data();
  Index* const starts = scratch.take<Index>(std::ssize(product.block_ends) + 1).data();
  Index count = starts[0] = 0;
  for (Index block = 0, i = 0; block < std::ssize(product.block_ends); starts[++block] = count) {
    for (; i < product.block_ends[block]; ++i) {
      const WordRun run = product.runs[i];
      const float* const row = product.sources[run.source].data + run.column;
      for (Index k = 0; k < run.count; ++k) {
        entries[count] = {row[k], static_cast<std::int32_t>(run.word + k)};
        count += row[k] != 0 ? 1 : 0;
      }
    }
  }
  // What is prefetched at the end of a panel is the start of the next.
  for (Index i = 0; i < spare; ++i) {
    entries[count + i] = {0, static_cast<std::int32_t>(words + (i < count ? entries[i].word : 0))};
  }
  product.non_zeros = entries;
  product.non_zero_starts = starts;
}

/// The terms of a layer without floors. Its scales and its biases may be null.
inline const float* plain_terms(const PackedLayout& layout, const float* scales, const float* biases,
                                Scratch& scratch) {
  const Index padded = layout.padded_columns();
  float* const terms = scratch.take<float>(3 * padded).data();
  std::fill_n(terms, padded, 1.0F);
  std::fill_n(terms + padded, padded, 0.0F);
  std::fill_n(terms + 2 * padded, padded, -std::numeric_limits<float>::infinity());
  if (scales != nullptr) std::copy_n(scales, layout.columns, terms);
  if (biases != nullptr) std::copy_n(biases, layout.columns, terms + padded);
  return terms;
}

/// Cuts the output into a part for each task.
inline void multiply_packed(const PackedProduct& product, const PackedKernel& kernel, const Cpu& cpu) {
  constexpr double words_per_task = 1 << 19;
  constexpr Index most_part_rows = 288;  // Which stay in cache from one panel to the next.
  const auto pieces = [](Index size, Index piece) { return (size + piece - 1) / piece; };
  Index words = 0;
  for (const WordRun& run : product.runs) words += run.count;
  // Reading a weight takes as long as multiplying about so many rows by it.
  const double work = static_cast<double>(std::max<Index>(product.rows, 8) * product.layout.padded_columns()) *
                      static_cast<double>(words);
  const double most_tasks = cpu.threads() == 1 ? 1 : 2.0 * cpu.threads();
  const auto wanted = static_cast<Index>(std::clamp(work / words_per_task, 1.0, most_tasks));
  const Index panels = pieces(product.layout.columns, PackedLayout::panel_columns);
  const Index across = std::min(panels, wanted);
  const Index tiles = pieces(product.rows, ProductTiles::most_rows);
  const Index down = std::min(tiles, std::max(pieces(wanted, across), pieces(product.rows, most_part_rows)));
  const auto multiply = JAGREC_KERNEL_FOR(kernel.set, multiply_packed_part);
  cpu.parallel_for(down * across, 1, [&](Index task, Index /*end*/, int /*worker*/) {
    const auto row_at = [&](Index part) {
      return std::min(tiles * part / down * ProductTiles::most_rows, product.rows);
    };
    const auto column_at = [&](Index part) { return panels * part / across * PackedLayout::panel_columns; };
    multiply(product, kernel, row_at(task / across), row_at(task / across + 1), column_at(task % across),
             column_at(task % across + 1));
  });
}

/// Which row of `extra` each row of `output` takes.
inline const Index* broadcast_rows(const Shape& output, const Shape& extra, Scratch& scratch) {
  const Shape rows = output.with_size(output.rank() - 1, 1);
  const Strides strides = broadcast_strides(rows, extra.with_size(extra.rank() - 1, 1));
  Index* const row_of = scratch.take<Index>(rows.numel()).data();
  strides.for_each_run(0, rows.numel(), [&](Index number, Index position, Index count) {
    for (Index i = 0; i < count; ++i) row_of[number + i] = position + i * strides.run_step();
  });
  return row_of;
}

inline void run_packed_linear(const PackedLinear& op, const PackedKernel& kernel, const Cpu& cpu,
                              const KernelCall& call) {
  const TensorRef& output = call.outputs[0];
  if (output.bytes() == 0) return;
  const ProductSchedule own = call.prepared == nullptr ? op.prepare(cpu, call.operands) : ProductSchedule();
  const ProductSchedule& schedule =
      call.prepared == nullptr ? own : *static_cast<const ProductSchedule*>(call.prepared);
  const std::span<WordMatrix> sources = call.scratch.take<WordMatrix>(std::ssize(call.operands) - op.first_source());
  for (Index i = 0; i < std::ssize(sources); ++i) {
    const TensorRef& source = call.operands[op.first_source() + i];
    sources[i] = {source.data<const float>(), source.shape.end()[-1]};
  }
  const std::span<ExtraRows> extras = call.scratch.take<ExtraRows>(std::ssize(op.combiners));
  for (Index i = 0; i < std::ssize(extras); ++i) {
    const TensorRef& extra = call.operands[PackedLinear::first_extra + i];
    extras[i] = {extra.data<const float>(), broadcast_rows(output.shape, extra.shape, call.scratch),
                 op.combiners[i] == static_cast<Index>(ElementwiseFunction::multiply)};
  }
  PackedProduct product{.layout = op.layout,
                        .weights = call.operands[0].data<const float>(),
                        .terms = call.operands[1].data<const float>(),
                        .sources = sources,
                        .runs = schedule.runs,
                        .block_ends = schedule.block_ends,
                        .weight_sums = schedule.weight_sums.data(),
                        .extras = extras,
                        .output = output.data<float>(),
                        .rows = output.shape.numel() / op.layout.columns};
  if (op.activation) product.activation = static_cast<ElementwiseFunction>(*op.activation);
  if (op.layout.dtype != DType::float32) {
    round_inputs(product, schedule.rounded_inputs, schedule.rounded_words, kernel, cpu, call.scratch);
  } else if (product.rows == 1) {
    list_non_zeros(product, call.scratch);
  }
  multiply_packed(product, kernel, cpu);
}

}  // namespace jagrec::detail
