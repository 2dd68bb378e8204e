#pragma once

#include <algorithm>
#include <cstdint>
#include <numeric>
#include <vector>

#include "jagrec/cuda/sort.cuh"
#include "jagrec/cuda/update_rules.cuh"

// Sums each row's uses and updates it, with the same work for every group of threads however the uses fall.
//
// The sorted uses are cut into equal chunks. A row whose uses lie inside one is updated there. For a row that crosses
// an edge, each chunk passes on a partial sum, and those are the uses of the next level, which is 2 to 16 times
// shorter:
//
//     level 0    a b b b | b b b b | b c d d | d e        a, c and e are updated
//     level 1        - b |   b 0   |   b d   | d -        0 is a use that adds nothing, and - is none
//
// So a row with a million uses is summed by a tree, whose shape follows from the batch alone. The first level of a
// short list has short chunks, so that it still fills the device.
namespace jagrec::detail::device {

inline constexpr int most_uses_per_lane = 4;
/// With fewer, a chunk would be so short that the levels would hardly shrink.
inline constexpr int least_lanes_per_chunk = 4;
inline constexpr int least_uses_per_chunk = 4;
/// Enough to fill a large card. It is not asked of the card, so that every card sums in the same order.
inline constexpr Index threads_of_first_level = 512 * block_threads;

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
  int uses_per_chunk;
  Index chunks;  // The last few may be empty.
  Word* next_rows;
  Use* next_uses;
  float* partial_sums;
  Index partial_stride;
};

/// A block's part of a UseList. Its threads fetch that at once, so that a group's rows then wait for memory once each.
struct StagedUses {
  static constexpr int capacity = block_threads * most_uses_per_lane;

  Word rows[capacity];
  const float* gradients[capacity];
  float scales[capacity];

  /// All the block's threads must call it.
  __device__ void fill(const UseList& list, Index first, int count) {
#pragma unroll
    for (int step = 0; step < most_uses_per_lane; ++step) {
      const int i = step * block_threads + static_cast<int>(threadIdx.x);
      if (i >= count) break;
      const Index origin = list.origins != nullptr ? __ldg(list.origins + first + i) : first + i;
      rows[i] = __ldg(list.rows + first + i);
      if (rows[i] == no_key) continue;
      gradients[i] = list.uses[origin].gradient;
      scales[i] = list.uses[origin].scale;
    }
    __syncthreads();
  }

  template <bool IsWhole>
  __device__ Quad sum(int begin, int end, QuadAccess<IsWhole> quads, Index column) const {
    constexpr int in_flight = IsWhole ? 4 : 1;
    Quad sum{};
#pragma unroll 1
    for (int at = begin; at < end; at += in_flight) {
      Quad terms[in_flight];
#pragma unroll
      for (int i = 0; i < in_flight; ++i) terms[i] = at + i < end ? quads.load(gradients[at + i], column) : Quad{};
#pragma unroll
      for (int i = 0; i < in_flight; ++i) {
        if (at + i < end) sum.add(scales[at + i], terms[i]);
      }
    }
    return sum;
  }
};

/// Updates the row of uses [begin, end), or if `partial_sum` is not null, writes their sum there.
template <bool IsWhole>
__device__ void finish_uses(const StagedUses& uses, int begin, int end, const Parameter& table, int lanes,
                            float* partial_sum) {
  const int lane = static_cast<int>(threadIdx.x) & (lanes - 1);
  const QuadAccess<IsWhole> quads{table.width};
  const auto gradient = [&](Index column) { return uses.sum(begin, end, quads, column); };
  if (partial_sum == nullptr) {
    return RowUpdate<IsWhole>(table, static_cast<Index>(uses.rows[begin]) - table.start, lane, lanes).run(gradient);
  }
#pragma unroll 1
  for (Index column = lane * quad_size; column < table.width; column += lanes * quad_size) {
    quads.store(partial_sum, column, gradient(column));
  }
}

template <int Threads = block_threads>
__global__ void __launch_bounds__(Threads, 3) sparse_update_kernel(const __grid_constant__ SumLevel level) {
  __shared__ StagedUses uses;
  const UseList& list = level.list;
  const int groups = Threads / level.lanes;
  const int group = static_cast<int>(threadIdx.x) / level.lanes;
  const Index start = Index{blockIdx.x} * groups * level.uses_per_chunk;
  const int count = static_cast<int>(within(list.count - start, 0, groups * level.uses_per_chunk));
  uses.fill(list, start, count);

  const int first = group * level.uses_per_chunk;
  const int last = first + level.uses_per_chunk < count ? first + level.uses_per_chunk : count;
  const Index chunk = Index{blockIdx.x} * groups + group;
  const Index first_place = 2 * chunk;
  const bool leads = static_cast<int>(threadIdx.x) == group * level.lanes;
  if (leads && level.next_rows != nullptr && chunk < level.chunks) {
    level.next_rows[first_place] = level.next_rows[first_place + 1] = no_key;
  }
  if (first >= last) return;
  const bool continues_first = start + first > 0 && __ldg(list.rows + start + first - 1) == uses.rows[first];
  const bool leaves_last = start + last < list.count && __ldg(list.rows + start + last) == uses.rows[last - 1];

  const Parameter* table = &level.tables[0];
#pragma unroll 1
  for (int begin = first, end = first; begin < last; begin = end) {
    const Word row = uses.rows[begin];
    while (end < last && uses.rows[end] == row) ++end;
    if (row == no_key) continue;
    if (static_cast<Index>(row) >= table->start + table->rows) table = &item_at(static_cast<Index>(row), level.tables);

    const bool continues = begin == first && continues_first;
    const bool is_unfinished = end == last && leaves_last;
    float* partial_sum = nullptr;
    if (continues || is_unfinished) {
      const Index place = first_place + (continues ? 0 : 1);
      partial_sum = level.partial_sums + place * level.partial_stride;
      for (Index at = place; leads && at < first_place + (is_unfinished ? 2 : 1); ++at) {
        level.next_rows[at] = row;
        level.next_uses[at] = {partial_sum, at == place ? 1.0F : 0.0F};
      }
    }
    if (table->has_whole_quads) {
      finish_uses<true>(uses, begin, end, *table, level.lanes, partial_sum);
    } else {
      finish_uses<false>(uses, begin, end, *table, level.lanes, partial_sum);
    }
  }
}

/// How many chunks each level but the last has. A shorter list never has more, and so needs no more memory.
inline std::vector<Index> chunks_of_levels(Index uses, int lanes, int longest_chunk) {
  std::vector<Index> chunks;
  for (; uses > longest_chunk; uses = 2 * chunks.back()) {
    const Index to_fill_device = std::min(divide_up(uses, least_uses_per_chunk), threads_of_first_level / lanes);
    chunks.push_back(std::max(divide_up(uses, longest_chunk), chunks.empty() ? to_fill_device : 0));
  }
  return chunks;
}

/// Takes the memory of every level, in the same blocks however many there are. `widest` is the greatest width among the
/// tables.
inline std::vector<SumLevel> plan_levels(const Cuda& cuda, Scratch& scratch, UseList list, List<Parameter> tables,
                                         Index widest) {
  const Index quads = divide_up(widest, quad_size);
  const Index stride = quads * quad_size;
  const int lanes = std::max(lanes_for(quads), least_lanes_per_chunk);
  const int longest = std::min(lanes * most_uses_per_lane, 32);
  const std::vector<Index> chunk_counts = chunks_of_levels(list.count, lanes, longest);
  const Index places = 2 * std::accumulate(chunk_counts.begin(), chunk_counts.end(), Index{0});
  Word* const rows = scratch.take<Word>(places, cuda);
  Use* const uses = scratch.take<Use>(places, cuda);
  float* const sums = scratch.take<float>(places * stride, cuda);
  std::vector<SumLevel> levels;
  levels.reserve(chunk_counts.size() + 1);
  Index first = 0;
  for (const Index chunks : chunk_counts) {
    const auto each = static_cast<int>(divide_up(list.count, chunks));
    levels.push_back({list, tables, lanes, each, chunks, rows + first, uses + first, sums + first * stride, stride});
    list = {rows + first, nullptr, uses + first, 2 * chunks};
    first += 2 * chunks;
  }
  levels.push_back({list, tables, lanes, longest, divide_up(list.count, longest), nullptr, nullptr, nullptr, 0});
  return levels;
}

inline void run_level(const Cuda& cuda, const SumLevel& level) {
  launch(cuda, &sparse_update_kernel<>, blocks_for(level.chunks * level.lanes), level);
}

}  // namespace jagrec::detail::device
