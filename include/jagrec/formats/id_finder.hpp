#pragma once

#if defined(__SSE2__)
#include <emmintrin.h>
#endif

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <span>
#include <utility>

#include "jagrec/formats/row_overlay.hpp"

namespace jagrec::detail {

/// As `row_of` in half the instructions, but now and then it gives `no_row` for an id that the bucket has.
[[gnu::always_inline]] inline Index likely_row_of(const IdBucket& bucket, Index id) {
#if defined(__SSE2__)
  // The first of four slots whose low half matches, or else the fifth.
  const auto* const halves = reinterpret_cast<const float*>(bucket.ids);
  const __m128 low = _mm_shuffle_ps(_mm_loadu_ps(halves), _mm_loadu_ps(halves + 4), _MM_SHUFFLE(2, 0, 2, 0));
  const __m128i matches = _mm_cmpeq_epi32(_mm_castps_si128(low), _mm_set1_epi32(static_cast<int>(id)));
  const int slot = std::countr_zero(static_cast<unsigned>(_mm_movemask_ps(_mm_castsi128_ps(matches))) | 1U << 4U);
  return Index{bucket.rows_plus_1[slot] & -static_cast<std::uint32_t>(bucket.ids[slot] == id)} - 1;
#else
  return bucket.row_of(id);
#endif
}

/// Finds the rows of a list of ids, whose runs may be of different tables. It asks for each bucket some ids before it
/// reads that, so that their cache misses overlap.
template <IdType Id>
class IdFinder {
 public:
  /// Each of `rows` will be its id's row, or `no_row`, once `finish` has returned.
  IdFinder(const Id* ids, Id* rows) : ids_(ids), rows_(rows) {}

  /// The next `count` ids are this table's, which must live until `finish`.
  void find(const IdTableView& table, Index count) {
    while (count > 0) {
      const Index end = std::min(listed_ + count, most_listed);
      count -= end - listed_;
      runs_[run_count_++] = {end, &table};
      if (table.has_overlay()) {
        list(end, [&](Index id) { return &table.bucket(table.hash().first(id)); });
      } else {
        list(end, [first = &table.bucket(0), hash = table.hash()](Index id) { return first + hash.first(id); });
      }
      if (end == most_listed) finish();
    }
  }

  /// The next `count` ids are their own rows.
  void pass(Index count) {
    finish();
    std::copy_n(std::exchange(ids_, ids_ + count), count, std::exchange(rows_, rows_ + count));
  }

  /// Returns whether any id so far is unknown.
  bool finish() {
    for (Index i = std::max<Index>(listed_ - lookahead, 0); i < listed_; ++i)
      miss_count_ = read(i, ids_, rows_, miss_count_);
    const std::span misses(misses_.data(), std::exchange(miss_count_, 0));
    for (const Run* run = runs_.data(); const Index i : misses) {
      while (run->end <= i) ++run;
      if (buckets_[i]->spilled == 0 || buckets_[i]->row_of(ids_[i]) != no_row) continue;
      buckets_[i] = &run->table->bucket(run->table->hash().second(ids_[i]));
      __builtin_prefetch(buckets_[i]);
    }
    for (const Index i : misses) {
      rows_[i] = static_cast<Id>(buckets_[i]->row_of(ids_[i]));
      has_unknown_ = has_unknown_ || rows_[i] == no_row;
    }
    ids_ += listed_;
    rows_ += listed_;
    listed_ = run_count_ = 0;
    return has_unknown_;
  }

 private:
  static constexpr Index most_listed = 1024;
  static constexpr Index lookahead = 32;

  struct Run {
    Index end;
    const IdTableView* table;
  };

  /// It works on copies of the members, which its stores cannot alias.
  template <class FirstBucket>
  void list(Index end, FirstBucket first_bucket) {
    const Id* const ids = ids_;
    Id* const rows = rows_;
    Index miss_count = miss_count_;
    for (Index i = std::exchange(listed_, end); i < end; ++i) {
      __builtin_prefetch(buckets_[i] = first_bucket(ids[i]));
      if (i >= lookahead) miss_count = read(i - lookahead, ids, rows, miss_count);
    }
    miss_count_ = miss_count;
  }

  /// Reads an id's first bucket, and returns the new count of misses. Which ids miss cannot be predicted.
  [[gnu::always_inline]] Index read(Index i, const Id* ids, Id* rows, Index miss_count) {
    const Index row = likely_row_of(*buckets_[i], ids[i]);
    rows[i] = static_cast<Id>(row);
    misses_[miss_count] = static_cast<std::uint16_t>(i);
    return miss_count + (row == no_row ? 1 : 0);
  }

  const Id* ids_;
  Id* rows_;
  Index listed_ = 0;
  Index run_count_ = 0;
  Index miss_count_ = 0;
  bool has_unknown_ = false;
  std::array<const IdBucket*, most_listed> buckets_;
  std::array<Run, most_listed> runs_;
  std::array<std::uint16_t, most_listed> misses_;
};

/// The rows of ids in one table.
template <IdType Id>
void find_ids(const IdTableView& table, std::span<const Id> ids, Id* rows) {
  IdFinder<Id> finder(ids.data(), rows);
  finder.find(table, std::ssize(ids));
  finder.finish();
}

}  // namespace jagrec::detail
