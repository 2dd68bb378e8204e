#pragma once

#include <algorithm>

#include "jagrec/core/host_memory.hpp"
#include "jagrec/ops/attention_layout.hpp"

// How the CPU cuts attention into tiles. A panel is a few neighbouring queries, one in each lane of a vector or two. A
// tile has the scores of a block of keys for one panel, with a row for each key. So a softmax never sums across lanes,
// keys and values are read where they lie, and heads may have any width.
namespace jagrec::detail {

/// Keys in a block. Its tile, and a head of its keys and values, stay in L1.
inline constexpr Index block_keys = 96;
/// Two vectors of AVX-512.
inline constexpr Index widest_panel = 32;

struct KeyBlock {
  Index first;
  Index count;
  /// Whether these are the panel's own rows, which are candidates: each is seen only by itself.
  bool is_own;
};

/// Its queries are all of the history, or all candidates.
struct QueryPanel {
  AttentionBag bag;
  Index first;
  Index count;
  /// The keys to take, of those that it sees.
  RowRange keys;

  /// The panel that starts at query `first` of those before `end`.
  static QueryPanel at(const AttentionBag& bag, Index first, Index end, Index width, RowRange keys) {
    if (!bag.is_candidate(first)) end = std::min(end, bag.history - bag.shift);
    return {bag, first, std::min(end, first / width * width + width) - first, keys};
  }

  /// The first block from key `from` on. It is empty if there is none.
  KeyBlock block_from(const AttentionLayout& layout, Index from) const {
    const RowRange seen = layout.history_seen(bag, first, first + count - 1);
    const Index begin = std::max({from, seen.begin, keys.begin});
    const Index end = std::min(seen.end, keys.end);
    if (begin < end) return {begin, std::min(end - begin, block_keys), false};
    if (!bag.is_candidate(first)) return {};
    const Index own = std::max({from, first + bag.shift, keys.begin});
    return {own, std::max<Index>(std::min(first + count + bag.shift, keys.end) - own, 0), true};
  }
};

/// One thread's working memory. A transposed matrix has a row of the panel's lanes for each column of each head.
struct PanelMemory {
  float* scores;
  float* bias;
  float* queries;  // Transposed, and scaled.
  float* sums;     // Transposed: of the output, or of the queries' gradient.
  float* tops;     // For each head, the greatest score so far.
  float* totals;   // For each head, the sum of the exponentials of the scores less that.

  // For the backward pass alone.
  float* score_gradients;
  float* bias_gradients;
  float* incoming;  // Transposed.
  float* query_rows;
  float* incoming_rows;
  float* means;  // For each head, the weighted mean of the weights' gradients.

  /// Cuts it from `memory`, or with null only counts. Returns the floats that it takes.
  Index cut(const AttentionLayout& layout, float* memory) {
    const Index of_heads = checked_mul(layout.heads, widest_panel);
    const Index of_rows = checked_mul(of_heads, whole_lines(std::max(layout.query.width, layout.value.width)));
    Index taken = 0;
    const auto take = [&](std::initializer_list<float**> parts, Index floats) {
      for (float** const part : parts) {
        *part = memory != nullptr ? memory + taken : nullptr;
        taken = checked_add(taken, floats);
      }
    };
    take({&scores, &bias, &score_gradients, &bias_gradients}, block_keys * widest_panel);
    take({&tops, &totals, &means}, of_heads);
    take({&queries, &sums, &incoming, &query_rows, &incoming_rows}, of_rows);
    return taken;
  }
};

/// For each query and head, what gives a score's softmax weight: exp(score − top) · factor.
struct SoftmaxTerms {
  float top;
  float factor;
};

}  // namespace jagrec::detail
