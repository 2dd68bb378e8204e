#pragma once

// A product of floats on the kernels of a packed layer of bfloat16. It rounds and packs both operands in each call.

#include <algorithm>
#include <array>
#include <span>

#include "jagrec/cpu/product/packed_run.hpp"

namespace jagrec::detail {

/// Whether the backend allows it, the processor has the instructions, and the product repays the rounding.
inline bool gains_from_bfloat16(const Product& product, const Cpu& cpu) {
  constexpr Index least_size = 128;
  return cpu.allows_bfloat16_products() && std::min({product.rows, product.columns, product.depth}) >= least_size &&
         packed_kernel(cpu.instruction_set(), DType::bfloat16).parts == 1;
}

/// The rows of a matrix, rounded to words of so many `parts`.
inline WordMatrix rounded_rows(const MatrixView& matrix, Index rows, Index depth, int parts, const Cpu& cpu,
                               Scratch& scratch) {
  constexpr Index at_a_time = RowsToRound::most;
  constexpr Index most_depth = Product::block_depth;
  const Index stride = whole_lines(depth) * parts / 2;
  float* const rounded = scratch.take<float>(checked_mul(rows, stride)).data();
  const InstructionSet set = cpu.instruction_set();
  cpu.parallel_for(rows, at_a_time, [&](Index begin, Index end, int /*worker*/) {
    alignas(cache_line_bytes) float copy[at_a_time * most_depth];
    for (Index k = 0; k < depth; k += most_depth) {
      const Index count = std::min(most_depth, depth - k);
      WordMatrix from{matrix.at(begin, k), matrix.row_stride};
      if (matrix.column_stride != 1) {
        from = {copy, whole_lines(count)};
        JAGREC_KERNEL_FOR(set, pack_panel)(matrix.from(begin, k), end - begin, count, from.row_stride, copy);
      }
      JAGREC_KERNEL_FOR(set, round_to_bfloat16)(
          {from, end - begin, count, rounded + begin * stride + k * parts / 2, stride}, parts);
    }
  });
  return {rounded, stride};
}

/// It adds the bias, and does no more. The rows of `c` must be contiguous.
inline void multiply_in_bfloat16(const Product& product, const PackedKernel& kernel, const Cpu& cpu, Scratch& scratch) {
  const PackedLayout layout{DType::bfloat16, product.columns, product.depth};
  const WordMatrix columns = rounded_rows(product.b.transposed(), product.columns, product.depth, 1, cpu, scratch);
  float* const packed = scratch.take<float>(layout.packed_type().shape.numel()).data();
  cpu.parallel_for(product.columns, PackedLayout::panel_columns, [&](Index begin, Index end, int /*worker*/) {
    const auto numbers_of = [&](Index column) -> const void* {
      return columns.data + (begin + column) * columns.row_stride;
    };
    pack_weight({layout.dtype, end - begin, layout.depth}, numbers_of, packed + begin * layout.words());
  });

  constexpr Index block_words = 1024;
  const Index blocks = (layout.words() + block_words - 1) / block_words;
  const std::span<WordRun> runs = scratch.take<WordRun>(blocks);
  const std::span<Index> block_ends = scratch.take<Index>(blocks);
  for (Index i = 0; i < blocks; ++i) {
    runs[i] = {0, i * block_words, i * block_words, std::min(block_words, layout.words() - i * block_words)};
    block_ends[i] = i + 1;
  }
  const std::array sources{rounded_rows(product.a, product.rows, product.depth, kernel.parts, cpu, scratch)};
  multiply_packed({.layout = layout,
                   .weights = packed,
                   .terms = plain_terms(layout, nullptr, product.bias, scratch),
                   .sources = sources,
                   .runs = runs,
                   .block_ends = block_ends,
                   .output = product.c,
                   .rows = product.rows},
                  kernel, cpu);
}

}  // namespace jagrec::detail
