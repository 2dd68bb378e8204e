#pragma once

#include <algorithm>
#include <iterator>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "jagrec/formats/row_overlay.hpp"
#include "jagrec/ops/copy_rows.hpp"
#include "jagrec/ops/embedding_config.hpp"

namespace jagrec::detail {

/// How many of the rows after one a pooling kernel may touch as it reads that one, since it loads whole vectors.
inline Index rows_touched_after(const EmbeddingBagConfig& table) {
  const Index pitch = row_bytes(table.data_type, table.embedding_dim);
  return (number_bytes(table.data_type, whole_lines(table.embedding_dim)) - 1) / pitch;
}

struct SomeRows {
  Tensor<Index> rows;  // Rising.
  AnyTensor<Cpu> values;
};

/// New rows that cannot be written into their table yet, since requests for an older version may be reading it.
///
/// A request that has the overlay touches none of their places in the table. So the overlay also has the rows from
/// which a kernel would reach those places, or the table's end, as they are.
class PendingRows {
 public:
  /// `earlier` may be null, and its rows are kept unless `changed` replaces them.
  PendingRows(const AnyTensor<Cpu>& table, Index reach, const SomeRows& changed, const PendingRows* earlier)
      : table_(table), changed_(earlier != nullptr ? merged(changed, earlier->changed_, 0) : changed) {
    SomeRows all = changed_;
    if (reach > 0) {
      const Tensor<Index> rows = neighbours(reach);
      all = merged(changed_, {rows, rows_at(table, rows)}, reach);
    }
    overlay_ = std::make_shared<const RowOverlay>(RowOverlay{RowPlaces(all.rows, table.size(0)), all.values});
  }

  const AnyTensor<Cpu>& table() const { return table_; }
  const RowOverlay& overlay() const { return *overlay_; }

  /// No request without the overlay may be running.
  void write_into_table() const { set_rows_at(table_, changed_.rows, changed_.values); }

 private:
  static std::span<const Index> span_of(const Tensor<Index>& rows) {
    return {rows.data(), static_cast<std::size_t>(rows.numel())};
  }

  /// The rows of both, as `first` has them if it does, and then so many of zeros.
  static SomeRows merged(const SomeRows& first, const SomeRows& second, Index zero_rows) {
    std::vector<Index> rows;
    std::ranges::set_union(span_of(first.rows), span_of(second.rows), std::back_inserter(rows));
    const auto values =
        AnyTensor<Cpu>::empty({first.values.dtype(), {std::ssize(rows) + zero_rows, first.values.size(1)}});
    const Index pitch = values.size(1) * size_of(values.dtype());
    auto* const bytes = ref_of(values).data<std::byte>();
    for (const SomeRows* const source : {&second, &first}) {
      const auto* from = ref_of(source->values).data<const std::byte>();
      for (Index place = 0; const Index row : span_of(source->rows)) {
        while (rows[place] != row) ++place;
        std::copy_n(std::exchange(from, from + pitch), pitch, bytes + place * pitch);
      }
    }
    std::fill_n(bytes + std::ssize(rows) * pitch, zero_rows * pitch, std::byte{});
    return {std::move(rows), values};
  }

  /// The unchanged rows within reach before a changed one, or before the table's end.
  std::vector<Index> neighbours(Index reach) const {
    std::vector<Index> rows;
    Index first_unlisted = 0;
    const auto list_before = [&](Index end) {
      for (Index row = std::max(first_unlisted, end - reach); row < end; ++row) rows.push_back(row);
      first_unlisted = end + 1;
    };
    for (const Index row : span_of(changed_.rows)) list_before(row);
    list_before(table_.size(0));
    return rows;
  }

  AnyTensor<Cpu> table_;
  SomeRows changed_;
  std::shared_ptr<const RowOverlay> overlay_;
};

}  // namespace jagrec::detail
