#pragma once

#include <algorithm>
#include <cstddef>
#include <map>

#include "jagrec/formats/id_table.hpp"
#include "jagrec/formats/row_places.hpp"

namespace jagrec::detail {

/// Rows that a run reads in place of some of a table's own. While a delta is written into the table, requests for the
/// new version find its rows here.
struct RowOverlay {
  RowPlaces places;
  /// Followed by as many bytes as a kernel may read past a row.
  AnyTensor<Cpu> values;

  /// For an overlay of an id table: the bucket as this version has it.
  const IdBucket& bucket(const IdBucket* table, Index row) const {
    const Index place = places.find(row);
    return place == no_row ? table[row] : static_cast<const IdBucket*>(state_of(values).address)[place];
  }
};

struct RowOverlays {
  /// Under the address of each table that has one.
  std::map<const void*, const RowOverlay*> of_table{};
};

/// Null if the table has none.
inline const RowOverlay* overlay_of(const RowOverlays* overlays, const TensorRef& table) {
  if (overlays == nullptr) return nullptr;
  const auto found = overlays->of_table.find(table.address);
  return found == overlays->of_table.end() ? nullptr : found->second;
}

/// An id table on the host, as one version has it.
class IdTableView {
 public:
  IdTableView() = default;
  explicit IdTableView(const TensorRef& table, const RowOverlay* overlay = nullptr)
      : table_(table.data<const IdBucket>()),
        overlay_(overlay),
        hash_(bucket(0).ids[IdTableHeader::seed], table.shape[0]) {}

  const IdHash& hash() const { return hash_; }
  bool has_overlay() const { return overlay_ != nullptr; }
  const IdBucket& bucket(Index row) const { return overlay_ == nullptr ? table_[row] : overlay_->bucket(table_, row); }

 private:
  const IdBucket* table_ = nullptr;
  const RowOverlay* overlay_ = nullptr;
  IdHash hash_;
};

}  // namespace jagrec::detail
