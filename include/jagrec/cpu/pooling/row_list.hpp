#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

#include "jagrec/cpu/pooling/kernels.hpp"
#include "jagrec/formats/row_overlay.hpp"
#include "jagrec/graph/feature_placement.hpp"

namespace jagrec::detail {

/// What becomes of the ids whose rows are not simply in their table.
struct IdRules {
  BadIds bad_ids;
  /// Counts those that are skipped or replaced.
  Index* bad_id_count;
  const RowOverlay* overlay;
};

/// The rows of a few bags of one kind, as they are listed. It lives in a kernel's scratch, and starts with `clear`.
struct RowList {
  static constexpr Index most_outputs = 64;
  static constexpr Index vector_bytes = 64;

  /// Room for the last rows of many narrow tables, and of at least one of any width up to this.
  static Index tail_bytes(Index width) { return in_whole_lines(1024 + row_bytes(DataType::fp32, width)); }

  BagKind kind;
  PoolKernels kernels;
  bool is_weighted;
  bool is_one_hot;
  Index row_count;
  Index bag_count;
  Index output_count;
  std::byte* tails;
  Index tails_room;
  Index tails_taken;
  std::array<PooledRows, most_outputs> outputs;
  std::array<Index, rows_per_list> ends;
  std::array<std::uintptr_t, most_listed_rows + Prefetching::most_lookahead> rows;
  std::array<float, most_listed_rows> weights;

  void clear() {
    row_count = bag_count = output_count = tails_taken = 0;
    is_one_hot = false;
  }

  /// Whether a few of these bags are sure to fit.
  [[gnu::always_inline]] bool has_room_for(const FeatureBags& bags) const {
    return row_count < rows_per_list && bag_count < rows_per_list && output_count < most_outputs &&
           (bags.rows - bags.rows_in_place) * kind.row_bytes + vector_bytes <= tails_room - tails_taken;
  }

  /// Lists the rows of `count` ids, from the first bag's on. Returns false, having listed none, unless all are in
  /// place.
  [[gnu::always_inline]] bool add_rows_in_place(const FeatureBags& bags, Index count) {
    const bool are_in_place = (bags.ids + bags.begin).visit([&](const auto* ids) __attribute__((always_inline)) {
      return kind.prefetching.when_listed ? find_rows<true>(bags, ids, count) : find_rows<false>(bags, ids, count);
    });
    if (!are_in_place) return false;
    if (is_weighted) std::copy_n(bags.weights + bags.begin, count, weights.data() + row_count);
    row_count += count;
    return true;
  }

  /// Lists the rows of ids [begin, end), whatever they are. Returns false for a bad id that is an error. `tail` is 0,
  /// or what an earlier call for these bags left there.
  [[gnu::noinline]] bool add_any_rows(const FeatureBags& bags, const IdRules& rules, Index begin, Index end,
                                      std::uintptr_t& tail) {
    constexpr Index lookahead = 32;
    Index bad_ids = 0;
    for (Index i = begin; i < end; ++i) {
      Index id = bags.ids[i];
      if (!is_row(id, bags.rows)) {
        if (rules.bad_ids == BadIds::throw_error) return false;
        ++bad_ids;
        if (rules.bad_ids == BadIds::skip) continue;
        id = 0;
      }
      std::uintptr_t& row = rows[row_count];
      if (rules.overlay != nullptr && i + lookahead < bags.end) rules.overlay->places.prefetch(bags.ids[i + lookahead]);
      if (const Index place = rules.overlay != nullptr ? rules.overlay->places.find(id) : no_row; place != no_row) {
        row = reinterpret_cast<std::uintptr_t>(state_of(rules.overlay->values).address) + place * kind.row_bytes;
      } else if (id < bags.rows_in_place) {
        row = bags.table + id * kind.row_bytes;
      } else {
        if (tail == 0) tail = copy_tail(bags);
        row = tail + (id - bags.rows_in_place) * kind.row_bytes;
      }
      if (is_weighted) weights[row_count] = bags.weights[i];
      ++row_count;
    }
    if (bad_ids > 0) __atomic_fetch_add(rules.bad_id_count, bad_ids, __ATOMIC_RELAXED);
    return true;
  }

  /// The rows of `next` are prefetched as the last of these are added.
  void pool(const RowList& next) {
    std::uintptr_t* const later = rows.data() + row_count;
    const Index known = std::min(kind.prefetching.lookahead, next.row_count);
    std::fill(std::copy_n(next.rows.data(), known, later), later + kind.prefetching.lookahead,
              reinterpret_cast<std::uintptr_t>(this));
    kernels.pool({kind, rows.data(), is_weighted ? weights.data() : nullptr, is_one_hot ? nullptr : ends.data(),
                  std::span(outputs).first(output_count)});
  }

 private:
  template <bool Prefetches, class Id>
  [[gnu::always_inline]] bool find_rows(const FeatureBags& bags, const Id* ids, Index count) {
    const std::uintptr_t table = bags.table;
    const Index limit = bags.rows_in_place;
    const Index stride = kind.row_bytes;
    std::uintptr_t* const found = rows.data() + row_count;
    const auto find = [&](Index i) {
      const Index id = ids[i];
      found[i] = table + static_cast<std::uintptr_t>(id) * stride;
      if constexpr (Prefetches) prefetch(found[i], false);
      return is_row(id, limit);
    };
    Index i = 0;
    for (; i + 8 <= count; i += 8) {
      prefetch_far_after(ids + i);
      JAGREC_UNROLL for (Index j = 0; j < 8; ++j) {
        if (!find(i + j)) return false;
      }
    }
    while (i < count && find(i)) ++i;
    return i == count;
  }

  /// The rows that cannot be read in place, and then zeros.
  std::uintptr_t copy_tail(const FeatureBags& bags) {
    const Index bytes = (bags.rows - bags.rows_in_place) * kind.row_bytes;
    std::byte* const copy = tails + tails_taken;
    const std::byte* const first = bytes_at(bags.table + bags.rows_in_place * kind.row_bytes);
    std::fill_n(std::copy_n(first, bytes, copy), vector_bytes, std::byte{});
    tails_taken += bytes + vector_bytes;
    return reinterpret_cast<std::uintptr_t>(copy);
  }
};

}  // namespace jagrec::detail
