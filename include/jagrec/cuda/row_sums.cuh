#pragma once

#include <cstdint>
#include <vector>

#include "jagrec/cuda/sort.cuh"
#include "jagrec/cuda/update_rules.cuh"

// Sums each row's uses and updates it, with the same work for every group of threads however the uses fall.
//
// The sorted uses are cut into equal chunks. A row whose uses lie inside one is updated there. For a row that crosses
// an edge, each chunk passes on a partial sum, and those are the uses of the next level, which is 16 times shorter:
//
//     level 0    a b b b | b b b b | b c d d | d e        a, c and e are updated
//     level 1        - b |   b 0   |   b d   | d -        0 is a use that adds nothing, and - is none
//
// So a row with a million uses is summed by a tree, whose shape follows from the batch alone.
namespace jagrec::detail::device {

inline constexpr Index uses_per_chunk = 32;

/// Adds `scale` times `gradient` to a row's gradient.
struct Use {
  const float* gradient;
  float scale;
};

/// Uses, with those of each row together.
struct UseList {
  const Word* rows;              // Numbered across the tables, or `no_key`.
  const std::uint32_t* origins;  // Where each is in `uses`, or null if they are in order.
  const Use* uses;
  Index count;
};

/// One launch. Each chunk has two places in the next level: for a row that it continues, and for one that it leaves
/// unfinished. The last level has no next.
struct SumLevel {
  UseList list;
  List<Parameter> tables;
  int lanes;
  Word* next_rows;
  Use* next_uses;
  float* partial_sums;
  Index partial_stride;
};

template <bool IsWhole>
__device__ Quad sum_uses(const UseList& list, Index begin, Index end, QuadAccess<IsWhole> quads, Index column) {
  Quad sum{};
#pragma unroll 4
  for (Index at = begin; at < end; ++at) {
    const Use use = list.uses[list.origins != nullptr ? list.origins[at] : at];
    const Quad term = quads.load(use.gradient, column);
#pragma unroll
    for (int i = 0; i < quad_size; ++i) sum.numbers[i] += use.scale * term.numbers[i];
  }
  return sum;
}

/// Updates the row of uses [begin, end), or if `partial_sum` is not null, writes their sum there.
template <bool IsWhole>
__device__ void finish_uses(const SumLevel& level, const Parameter& table, Index begin, Index end, int lane,
                            float* partial_sum) {
  const QuadAccess<IsWhole> quads{table.width};
  const auto gradient = [&](Index column) { return sum_uses(level.list, begin, end, quads, column); };
  if (partial_sum == nullptr) {
    const Index row = static_cast<Index>(level.list.rows[begin]) - table.start;
    return RowUpdate<IsWhole>(table, row, lane, level.lanes).run(gradient);
  }
#pragma unroll 1
  for (Index column = lane * quad_size; column < table.width; column += level.lanes * quad_size) {
    quads.store(partial_sum, column, gradient(column));
  }
}

template <int Threads = block_threads>
__global__ void __launch_bounds__(Threads, 3) sparse_update_kernel(const __grid_constant__ SumLevel level) {
  const UseList& list = level.list;
  const Index chunk = thread_number() / level.lanes;
  const int lane = static_cast<int>(threadIdx.x) % level.lanes;
  const Index first = chunk * uses_per_chunk;
  const Index last = first + uses_per_chunk < list.count ? first + uses_per_chunk : list.count;
  if (first >= last) return;
  if (lane == 0 && level.next_rows != nullptr) level.next_rows[2 * chunk] = level.next_rows[2 * chunk + 1] = no_key;

  const Parameter* table = &level.tables[0];
#pragma unroll 1
  for (Index begin = first, end = first; begin < last; begin = end) {
    const Word row = list.rows[begin];
    while (end < last && list.rows[end] == row) ++end;
    if (row == no_key) continue;
    if (static_cast<Index>(row) >= table->start + table->rows) table = &item_at(static_cast<Index>(row), level.tables);

    const bool continues = begin == first && first > 0 && list.rows[first - 1] == row;
    const bool is_unfinished = end == last && last < list.count && list.rows[last] == row;
    float* partial_sum = nullptr;
    if (continues || is_unfinished) {
      const Index place = 2 * chunk + (continues ? 0 : 1);
      partial_sum = level.partial_sums + place * level.partial_stride;
      for (Index at = place; lane == 0 && at < 2 * chunk + (is_unfinished ? 2 : 1); ++at) {
        level.next_rows[at] = row;
        level.next_uses[at] = {partial_sum, at == place ? 1.0F : 0.0F};
      }
    }
    table->has_whole_quads ? finish_uses<true>(level, *table, begin, end, lane, partial_sum)
                           : finish_uses<false>(level, *table, begin, end, lane, partial_sum);
  }
}

/// Takes the memory of every level. `widest` is the greatest width among the tables.
inline std::vector<SumLevel> plan_levels(const Cuda& cuda, Scratch& scratch, UseList list, List<Parameter> tables,
                                         Index widest) {
  const Index quads = divide_up(widest, quad_size);
  std::vector<SumLevel> levels;
  while (list.count > uses_per_chunk) {
    const Index places = 2 * divide_up(list.count, uses_per_chunk);
    const SumLevel& level = levels.emplace_back(
        SumLevel{list, tables, lanes_for(quads), scratch.take<Word>(places, cuda), scratch.take<Use>(places, cuda),
                 scratch.take<float>(places * quads * quad_size, cuda), quads * quad_size});
    list = {level.next_rows, nullptr, level.next_uses, places};
  }
  levels.push_back({list, tables, lanes_for(quads), nullptr, nullptr, nullptr, 0});
  return levels;
}

inline void run_level(const Cuda& cuda, const SumLevel& level) {
  launch(cuda, &sparse_update_kernel<>, blocks_for(divide_up(level.list.count, uses_per_chunk) * level.lanes), level);
}

}  // namespace jagrec::detail::device
