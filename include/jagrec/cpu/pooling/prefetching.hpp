#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <span>

#include "jagrec/core/tuner.hpp"
#include "jagrec/cpu/simd/prefetch.hpp"

namespace jagrec::detail {

/// How a lookup asks for the rows that it will add later. No result depends on it.
struct Prefetching {
  static constexpr Index most_lookahead = 64;

  /// How many rows ahead a kernel asks; 0 for none.
  Index lookahead;
  bool into_l1;
  /// Whether each row's first line is also asked for when the row is listed. That loop is short enough to have many
  /// page walks under way at once, which pays where a kernel has much to compute.
  bool when_listed;
};

/// A way to prefetch rows of any size.
struct PrefetchSetting {
  /// In flight ahead of the row being added.
  Index bytes;
  /// Where rows are narrow.
  Index most_rows;
  /// Whether rows go to the cache that this kind of processor is known to prefer, or to the other.
  bool into_usual_cache = true;
  bool when_listed = false;

  /// It avoids dividing, which would show in a batch of one.
  Prefetching for_rows_of(Index row_bytes) const {
    const Index rows = bytes >> (std::bit_width(static_cast<std::size_t>(row_bytes)) - 1);
    return {std::min(std::max<Index>(rows, 2), most_rows), prefers_prefetch_into_l1() == into_usual_cache, when_listed};
  }
};

/// Tables of at most so many bytes in all stay in a core's own caches, or nearly.
inline constexpr Index cached_tables_bytes = 2 << 20;

/// What a Tuner chooses among, for tables of so many bytes in all. It starts with the first.
inline std::span<const PrefetchSetting> prefetch_settings(Index table_bytes) {
  static constexpr auto in_cache = std::to_array<PrefetchSetting>({{0, 0}, {2 << 10, 8}, {2 << 10, 8, false}});
  static constexpr auto in_memory = std::to_array<PrefetchSetting>({{8 << 10, 32},
                                                                    {8 << 10, 32, false},
                                                                    {16 << 10, Prefetching::most_lookahead},
                                                                    {4 << 10, 16, false},
                                                                    {2 << 10, 16, true, true},
                                                                    {4 << 10, 24, false, true}});
  static_assert(in_memory.size() <= Tuner::most_settings);
  if (table_bytes <= cached_tables_bytes) return in_cache;
  return in_memory;
}

}  // namespace jagrec::detail
