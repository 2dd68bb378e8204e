#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <span>

#include "jagrec/formats/row_overlay.hpp"

namespace jagrec::detail {

/// Finds the rows of many ids, in any number of tables. It asks for each bucket some ids before it reads that, so that
/// their cache misses overlap.
template <IdType Id>
class IdFinder {
 public:
  /// Each of `rows` will be its id's row, or `no_row`, once `finish` has returned. `table` must live until then.
  void find(const IdTableView& table, std::span<const Id> ids, Id* rows) {
    const IdTableView own = table;  // Copies, which the rows cannot alias.
    std::size_t next = next_;
    for (const Id id : ids) next = queue({&own.bucket(own.hash().first(id)), id, rows++, &table}, next);
    next_ = next;
  }

  void finish() {
    const auto is_waiting = [](const Search& search) { return search.bucket != nullptr; };
    while (std::ranges::any_of(searches_, is_waiting)) {
      for (Search& search : searches_) {
        if (is_waiting(search) && read_bucket(search)) search.bucket = nullptr;
      }
    }
  }

 private:
  struct Search {
    const IdBucket* bucket;
    Index id;
    Id* row;
    const IdTableView* table;  // Null if this is the id's second bucket.
  };

  /// Returns false if the search goes on, in the second bucket.
  [[gnu::always_inline]] static bool read_bucket(Search& search) {
    const Index row = search.bucket->row_of(search.id);
    *search.row = static_cast<Id>(row);
    if (row != no_row || search.bucket->spilled == 0 || search.table == nullptr) [[likely]]
      return true;
    search.bucket = &search.table->bucket(search.table->hash().second(search.id));
    search.table = nullptr;
    __builtin_prefetch(search.bucket);
    return false;
  }

  /// Takes the place of the first search from `next` on that ends, and returns the place after it.
  [[gnu::always_inline]] std::size_t queue(const Search& search, std::size_t next) {
    __builtin_prefetch(search.bucket);
    while (true) {
      Search& oldest = searches_[next++ % searches_.size()];
      if (oldest.bucket != nullptr && !read_bucket(oldest)) continue;
      oldest = search;
      return next;
    }
  }

  std::array<Search, 32> searches_{};
  std::size_t next_ = 0;
};

/// The rows of ids in one table.
template <IdType Id>
void find_ids(const IdTableView& table, std::span<const Id> ids, Id* rows) {
  IdFinder<Id> finder;
  finder.find(table, ids, rows);
  finder.finish();
}

}  // namespace jagrec::detail
