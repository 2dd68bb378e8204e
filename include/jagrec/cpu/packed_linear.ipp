#pragma once

#include <algorithm>
#include <array>
#include <cstring>
#include <span>

#include "jagrec/cpu/product/packed_run.hpp"

namespace jagrec::detail {

/// Copies the words [begin, end) of each column into those rows of a panel, in squares of four where it can.
inline void transpose_words(std::span<const std::byte* const> columns, Index begin, Index end, Index width,
                            std::byte* panel) {
  constexpr Index word = PackedLayout::word_bytes;
  const auto place = [&](Index k, Index j) { return panel + (k * width + j) * word; };
  for (Index j = 0; j < std::ssize(columns); j += 4) {
    const Index count = std::min<Index>(4, std::ssize(columns) - j);
    Index k = begin;
    for (; count == 4 && k + 4 <= end; k += 4) {
      Quad square[4];
      JAGREC_UNROLL for (int i = 0; i < 4; ++i) std::memcpy(&square[i], columns[j + i] + k * word, sizeof(Quad));
      transpose(square);
      JAGREC_UNROLL for (int i = 0; i < 4; ++i) std::memcpy(place(k + i, j), &square[i], sizeof(Quad));
    }
    for (; k < end; ++k) {
      for (Index i = j; i < j + count; ++i) std::memcpy(place(k, i), columns[i] + k * word, word);
    }
  }
}

JAGREC_INLINE void pack_weight(const PackedLayout& layout, FunctionRef<const void*(Index)> weight_of, void* packed) {
  constexpr Index word = PackedLayout::word_bytes;
  constexpr Index words_in_cache = 1024;  // That part of a panel stays in L2 until it is complete.
  const Index whole_words = layout.depth / layout.numbers_per_word();
  const Index rest = layout.depth * size_of(layout.dtype) - whole_words * word;
  std::array<const std::byte*, PackedLayout::panel_columns> from{};
  auto* to = static_cast<std::byte*>(packed);
  for (Index first = 0; first < layout.columns; first += PackedLayout::panel_columns) {
    const Index width = layout.panel_width(first);
    const Index columns = std::min(width, layout.columns - first);
    for (Index j = 0; j < columns; ++j) from[j] = static_cast<const std::byte*>(weight_of(first + j));
    if (columns < width || rest > 0) std::memset(to, 0, layout.words() * width * word);
    for (Index begin = 0; begin < whole_words; begin += words_in_cache) {
      transpose_words(std::span(from).first(columns), begin, std::min(begin + words_in_cache, whole_words), width, to);
    }
    for (Index j = 0; rest > 0 && j < columns; ++j) {
      std::memcpy(to + (whole_words * width + j) * word, from[j] + whole_words * word, rest);
    }
    to += layout.words() * width * word;
  }
}

/// Each padded column's sum of int8 weights over the runs.
inline void sum_weights(const PackedLayout& layout, const void* packed, std::span<const WordRun> runs,
                        std::int32_t* sums) {
  std::fill_n(sums, layout.padded_columns(), 0);
  for (Index first = 0; first < layout.columns; first += PackedLayout::panel_columns) {
    const Index width = layout.panel_width(first);
    for (const WordRun& run : runs) {
      const auto* bytes = static_cast<const std::int8_t*>(packed) +
                          (first * layout.words() + run.word * width) * PackedLayout::word_bytes;
      for (Index k = 0; k < run.count; ++k) {
        for (Index j = 0; j < width; ++j, bytes += 4) sums[first + j] += bytes[0] + bytes[1] + bytes[2] + bytes[3];
      }
    }
  }
}

[[gnu::cold]] JAGREC_INLINE ProductSchedule PackedLinear::prepare(const Cpu& /*cpu*/,
                                                                  std::span<const TensorRef> operands) const {
  ProductSchedule schedule;
  const Index per_word = layout.numbers_per_word();
  std::vector<WordRun> whole;
  Index words = 0;
  for (const InputRun& run : runs) {
    if (per_word == 1) {
      whole.push_back({run.source, run.column, run.input, run.count});
      words += run.count;
      continue;
    }
    // Runs that touch share their words, and the rest of a word is 0.
    const Index first = run.input / per_word;
    if (whole.empty() || first > whole.back().word + whole.back().count) whole.push_back({0, words, first, 0});
    WordRun& last = whole.back();
    last.count = (run.input + run.count + per_word - 1) / per_word - last.word;
    schedule.rounded_words = words = last.column + last.count;
    schedule.rounded_inputs.push_back(
        {run.source, run.column, run.input + (last.column - last.word) * per_word, run.count});
  }

  // 256 KiB of a panel, tuned with benchmarks/compare. Sums of int8 are not floats until they are whole.
  constexpr Index most_block_words = 1024;
  const Index blocks = layout.dtype == DType::int8 ? 1 : (words + most_block_words - 1) / most_block_words;
  const Index block_words = (words + blocks - 1) / blocks;
  for (Index done = 0; const WordRun& run : whole) {
    for (Index taken = 0; taken < run.count;) {
      const Index count = std::min(run.count - taken, block_words - done % block_words);
      schedule.runs.push_back({run.source, run.column + taken, run.word + taken, count});
      taken += count;
      done += count;
      if (done % block_words == 0 || done == words) schedule.block_ends.push_back(std::ssize(schedule.runs));
    }
  }
  if (layout.dtype == DType::int8) {
    schedule.weight_sums.resize(layout.padded_columns());
    sum_weights(layout, operands[0].address, whole, schedule.weight_sums.data());
  }
  return schedule;
}

JAGREC_INLINE void kernel(const PackedLinear& op, const Cpu& cpu, const KernelCall& call) {
  run_packed_linear(op, packed_kernel(cpu.instruction_set(), op.layout.dtype), cpu, call);
}

/// It packs the weight in each call. A program that is compiled for serving has a PackedLinear in its place.
JAGREC_INLINE void kernel(const QuantizedLinear& /*op*/, const Cpu& cpu, const KernelCall& call) {
  const TensorRef& weight = call.operands[1];
  const TensorRef& output = call.outputs[0];
  if (output.bytes() == 0) return;
  const PackedLayout layout{weight.dtype, weight.shape[0], weight.shape[1]};
  const Index padded = layout.padded_columns();
  float* const packed = call.scratch.take<float>(layout.packed_type().shape.numel()).data();
  pack_weight(layout, [&](Index column) -> const void* { return element_at(weight, column * layout.depth); }, packed);
  const float* const terms =
      plain_terms(layout, call.operands[2].data<const float>(), call.operands[3].data<const float>(), call.scratch);

  const std::array sources{WordMatrix{call.operands[0].data<const float>(), layout.depth}};
  const std::array inputs{InputRun{.count = layout.depth}};
  const std::array runs{WordRun{0, 0, 0, layout.words()}};
  const std::array block_ends{Index{1}};
  std::int32_t* const weight_sums = call.scratch.take<std::int32_t>(padded).data();
  if (layout.dtype == DType::int8) sum_weights(layout, packed, runs, weight_sums);
  PackedProduct product{.layout = layout,
                        .weights = packed,
                        .terms = terms,
                        .sources = sources,
                        .runs = runs,
                        .block_ends = block_ends,
                        .weight_sums = weight_sums,
                        .output = output.data<float>(),
                        .rows = output.shape.numel() / layout.columns};
  const PackedKernel chosen = packed_kernel(cpu.instruction_set(), layout.dtype);
  round_inputs(product, inputs, layout.words(), chosen, cpu, call.scratch);
  multiply_packed(product, chosen, cpu);
}

}  // namespace jagrec::detail
