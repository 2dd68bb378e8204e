#pragma once

#include <algorithm>
#include <iterator>
#include <span>
#include <vector>

#include "jagrec/formats/id_table_editor.hpp"
#include "jagrec/ops/copy_rows.hpp"
#include "jagrec/ops/embedding_config.hpp"

namespace jagrec::detail {

/// How many of the rows after one a pooling kernel may touch as it reads that one, since it loads whole vectors.
inline Index rows_touched_after(const EmbeddingBagConfig& table) {
  const Index pitch = row_bytes(table.data_type, table.embedding_dim);
  return (number_bytes(table.data_type, whole_lines(table.embedding_dim)) - 1) / pitch;
}

/// New rows that cannot be written into their table yet, since requests for an older version may be reading it.
///
/// A request that has the overlay touches none of their places in the table. So the overlay also has the rows from
/// which a kernel would reach those places, or the table's end, as they are.
class PendingRows {
 public:
  /// `rows` rise. `earlier` may be null, and its rows are kept unless these replace them.
  PendingRows(const AnyTensor<Cpu>& table, Index reach, const Tensor<Index>& rows, const AnyTensor<Cpu>& values,
              const PendingRows* earlier)
      : table_(table), rows_(rows), overlay_{{}, values} {
    std::vector<Index> listed = rows.to_vector();
    if (earlier != nullptr) {
      listed.clear();
      std::ranges::set_union(span_of(rows), span_of(earlier->rows_), std::back_inserter(listed));
      rows_ = listed;
    }
    if (earlier != nullptr || reach > 0) {
      list_neighbours(reach, listed);
      overlay_.values = AnyTensor<Cpu>::empty({table.dtype(), {std::ssize(listed) + reach, table.size(1)}});
      Index next_new = 0;
      Index next_earlier = 0;
      for (Index i = 0; i < std::ssize(listed); ++i) {
        const std::byte* row = row_of(table, listed[i]);
        if (earlier != nullptr && is_next(earlier->rows_, next_earlier, listed[i]))
          row = row_of(earlier->overlay_.values, next_earlier++);
        if (is_next(rows, next_new, listed[i])) row = row_of(values, next_new++);
        std::copy_n(row, pitch_, row_of(overlay_.values, i));
      }
      std::fill_n(row_of(overlay_.values, std::ssize(listed)), reach * pitch_, std::byte{});
    }
    overlay_.places = make_id_table(std::ssize(listed), {});
    IdTableEditor::forgetting(overlay_.places).add_positions(listed);
  }

  const AnyTensor<Cpu>& table() const { return table_; }
  const RowOverlay& overlay() const { return overlay_; }

  /// No request without the overlay may be running.
  void write_into_table() const { set_rows_at(table_, rows_, overlay_.values); }

 private:
  static std::span<const Index> span_of(const Tensor<Index>& rows) {
    return {rows.data(), static_cast<std::size_t>(rows.numel())};
  }

  static bool is_next(const Tensor<Index>& rows, Index position, Index row) {
    return position < rows.numel() && rows.data()[position] == row;
  }

  std::byte* row_of(const AnyTensor<Cpu>& matrix, Index row) const {
    return static_cast<std::byte*>(state_of(matrix).address) + row * pitch_;
  }

  void list_neighbours(Index reach, std::vector<Index>& listed) const {
    Index first_unlisted = 0;
    const auto list_before = [&](Index end) {
      for (Index row = std::max(first_unlisted, end - reach); row < end; ++row) listed.push_back(row);
      first_unlisted = end + 1;
    };
    for (const Index row : span_of(rows_)) list_before(row);
    list_before(table_.size(0));
  }

  AnyTensor<Cpu> table_;
  Index pitch_ = table_.size(1) * size_of(table_.dtype());
  Tensor<Index> rows_;  // They are the first of the overlay's values.
  RowOverlay overlay_;
};

}  // namespace jagrec::detail
