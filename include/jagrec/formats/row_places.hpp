#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <limits>
#include <vector>

#include "jagrec/formats/id_table.hpp"

namespace jagrec::detail {

/// Says where a row of a table is in a rising list of some of its rows. It takes time and memory for the list, and
/// not for the table, and most rows that are not listed cost one read.
class RowPlaces {
 public:
  RowPlaces() = default;

  RowPlaces(const Tensor<Index>& rows, Index table_rows)
      : list_(rows),
        rows_(rows.data()),
        table_rows_(table_rows),
        shift_(std::max(part_bits, 64 - std::countl_zero(static_cast<std::uint64_t>(table_rows / (rows.numel() + 1))))),
        ranges_((table_rows >> shift_) + 2) {
    const Index count = rows.numel();
    if (count > std::numeric_limits<std::uint32_t>::max()) fail("delta", "expected under 2^32 rows, got ", count);
    for (Index i = 0; i < count; ++i) {
      ranges_[rows_[i] >> shift_].used_parts |= part_of(rows_[i]);
      ++ranges_[(rows_[i] >> shift_) + 1].first_place;
    }
    for (std::size_t i = 1; i < ranges_.size(); ++i) ranges_[i].first_place += ranges_[i - 1].first_place;
  }

  [[gnu::always_inline]] void prefetch(Index row) const {
    __builtin_prefetch(&ranges_[is_row(row, table_rows_) ? row >> shift_ : 0]);
  }

  /// `no_row` for any number that is not listed.
  Index find(Index row) const {
    if (!is_row(row, table_rows_)) return no_row;
    const Range* const range = &ranges_[row >> shift_];
    if ((range->used_parts & part_of(row)) == 0) return no_row;
    const Index* const end = rows_ + range[1].first_place;
    const Index* const found = std::lower_bound(rows_ + range->first_place, end, row);
    return found != end && *found == row ? found - rows_ : no_row;
  }

 private:
  static constexpr int part_bits = 5;

  /// The table is cut into about as many of these as there are rows in the list, and each into 32 parts.
  struct Range {
    std::uint32_t first_place = 0;
    std::uint32_t used_parts = 0;
  };

  std::uint32_t part_of(Index row) const { return 1U << ((row >> (shift_ - part_bits)) % 32); }

  Tensor<Index> list_;
  const Index* rows_ = nullptr;
  Index table_rows_ = 0;
  int shift_ = 0;
  std::vector<Range> ranges_;
};

}  // namespace jagrec::detail
