#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <optional>
#include <random>
#include <span>
#include <utility>
#include <vector>

#include "jagrec/formats/bucket_copies.hpp"
#include "jagrec/formats/row_overlay.hpp"

namespace jagrec::detail {

/// Adds ids to an id table on the host, and removes them.
///
/// A table starts with a seed of 0, so that training gives the same bytes every time. Ids that were chosen to collide
/// under that seed soon leave one of them no room. The table is then rebuilt, once, with a seed that nobody can guess.
class IdTableEditor {
 public:
  /// Writes to the table.
  explicit IdTableEditor(AnyTensor<Cpu> table) : IdTableEditor(std::move(table), nullptr, /*is_in_place=*/true) {}

  /// As above, for a table that needs no `undo` or `changed_rows`.
  static IdTableEditor forgetting(AnyTensor<Cpu> table) {
    IdTableEditor editor(std::move(table));
    editor.keeps_old_buckets_ = false;
    return editor;
  }

  /// Leaves the table and its overlay, which may be null, as they are.
  static IdTableEditor copying(AnyTensor<Cpu> table, const RowOverlay* overlay) {
    return {std::move(table), overlay, /*is_in_place=*/false};
  }

  Index find(Index id) const {
    const IdBucket& first = bucket(hash_.first(id));
    const Index row = first.row_of(id);
    return row != no_row || first.spilled == 0 ? row : bucket(hash_.second(id)).row_of(id);
  }

  /// Asks for the memory that adding or removing an id will need. g++ drops a call that only prefetches.
  [[gnu::always_inline]] void prefetch(Index id) const { __builtin_prefetch(&buckets_[hash_.first(id)]); }

  /// For an editor that is `copying`, and will add or remove so many ids.
  void expect_changes(Index count) { copies_.reserve(count + count / 4); }

  /// The table must lack the id.
  void add(IdAndRow entry) {
    const Index room = room_in(std::ssize(buckets_));
    if (!is_row(bucket(0).ids[IdTableHeader::id_count], room))
      fail("id table", "expected at most ", room, " ids, got more");
    count(entry, 1);
    if (const std::optional<IdAndRow> left_over = place(entry)) rebuild(*left_over);
  }

  /// Returns false if the table lacks the id.
  bool remove(Index id) {
    for (const Index number : {hash_.first(id), hash_.second(id)}) {
      for (int slot = 0; slot < IdBucket::slots; ++slot) {
        if (const IdBucket& own = bucket(number); own.ids[slot] != id || own.rows_plus_1[slot] == 0) continue;
        count(take(number, slot), -1);
        return true;
      }
    }
    return false;
  }

  /// A row of the tensor, as it now is.
  const IdBucket& bucket(Index number) const {
    if (is_in_place_) return buckets_[number];
    const IdBucket* const copy = copies_.find(number);
    return copy != nullptr ? *copy : original(number);
  }

  Index fingerprint() const { return bucket(0).ids[IdTableHeader::fingerprint]; }

  /// If so, an editor that was `copying` has all of its changes in a `table` of its own.
  bool is_rebuilt() const { return is_rebuilt_; }
  const AnyTensor<Cpu>& table() const { return table_; }

  /// The rows of the tensor that have changed, in order.
  std::vector<Index> changed_rows() const {
    std::vector<Index> rows = copies_.numbers();
    rows.reserve(rows.size() + old_buckets_.size());
    for (const auto& old : old_buckets_) rows.push_back(old.first);
    std::ranges::sort(rows);
    rows.erase(std::unique(rows.begin(), rows.end()), rows.end());
    return rows;
  }

  /// Gives a table that was written to its bytes back. Only `changed_rows` may be called afterwards.
  void undo() {
    for (auto old = old_buckets_.rbegin(); old != old_buckets_.rend(); ++old) buckets_[old->first] = old->second;
  }

 private:
  /// Far more than ids need by chance.
  static constexpr int most_moves = 200;

  IdTableEditor(AnyTensor<Cpu> table, const RowOverlay* overlay, bool is_in_place)
      : table_(std::move(table)),
        buckets_(buckets_of(ref_of(table_))),
        overlay_(overlay),
        is_in_place_(is_in_place),
        hash_(IdTableView(ref_of(table_), overlay).hash()) {}

  const IdBucket& original(Index number) const {
    return overlay_ == nullptr ? buckets_[number] : overlay_->bucket(buckets_.data(), number);
  }

  /// The result is valid until the next call.
  IdBucket& edit(Index number) {
    if (!is_in_place_) return copies_.find_or_add(number, original(number));
    if (keeps_old_buckets_ && (number != 0 || !std::exchange(has_header_changed_, true))) {
      old_buckets_.emplace_back(number, buckets_[number]);
    }
    return buckets_[number];
  }

  void count(IdAndRow entry, Index change) {
    IdBucket& header = edit(0);
    header.ids[IdTableHeader::id_count] += change;
    header.ids[IdTableHeader::fingerprint] =
        static_cast<Index>(RandomStream(header.ids[IdTableHeader::fingerprint] ^ entry.id).bits(entry.row));
  }

  void put(Index number, int slot, IdAndRow entry) {
    IdBucket& own = edit(number);
    own.ids[slot] = entry.id;
    own.rows_plus_1[slot] = static_cast<std::uint32_t>(entry.row + 1);
    if (const Index first = hash_.first(entry.id); first != number) ++edit(first).spilled;
  }

  IdAndRow take(Index number, int slot) {
    IdBucket& own = edit(number);
    const IdAndRow entry{std::exchange(own.ids[slot], 0), Index{std::exchange(own.rows_plus_1[slot], 0)} - 1};
    if (const Index first = hash_.first(entry.id); first != number) --edit(first).spilled;
    return entry;
  }

  bool put_if_room(Index number, IdAndRow entry) {
    const IdBucket& own = bucket(number);
    unsigned empty_slots = 1U << IdBucket::slots;  // Without a branch, since which is first cannot be predicted.
    for (int i = 0; i < IdBucket::slots; ++i) empty_slots |= (own.rows_plus_1[i] == 0 ? 1U : 0U) << i;
    const int slot = std::countr_zero(empty_slots);
    if (slot < IdBucket::slots) put(number, slot, entry);
    return slot < IdBucket::slots;
  }

  /// Moves other ids to their other buckets until all have a place. If that fails, returns the one that has none.
  std::optional<IdAndRow> place(IdAndRow entry) {
    for (int move = 0; move < most_moves; ++move) {
      const Index first = hash_.first(entry.id);
      const Index second = hash_.second(entry.id);
      if (put_if_room(first, entry) || put_if_room(second, entry)) return std::nullopt;
      const std::uint64_t choice = RandomStream(entry.id).bits(move);
      const Index number = choice % 2 == 0 ? first : second;
      const auto slot = static_cast<int>(choice / 2 % IdBucket::slots);
      const IdAndRow moved = take(number, slot);
      put(number, slot, std::exchange(entry, moved));
    }
    return entry;
  }

  [[gnu::cold]] void rebuild(IdAndRow left_over) {
    std::vector<IdAndRow> entries{left_over};
    for (Index number = 1; number < std::ssize(buckets_); ++number) {
      for_each_id(bucket(number), [&](IdAndRow entry) { entries.push_back(entry); });
    }
    IdBucket header = bucket(0);
    for (Index number = 0; is_in_place_ && number < std::ssize(buckets_); ++number) edit(number);
    if (!is_in_place_) table_ = AnyTensor<Cpu>::empty(table_.type());
    buckets_ = buckets_of(ref_of(table_));
    is_in_place_ = is_rebuilt_ = true;
    keeps_old_buckets_ = false;

    std::random_device device;
    constexpr int most_attempts = 20;
    for (int attempt = 0; attempt < most_attempts; ++attempt) {
      header.ids[IdTableHeader::seed] = std::uniform_int_distribution<Index>()(device);
      hash_ = IdHash(header.ids[IdTableHeader::seed], std::ssize(buckets_));
      std::ranges::fill(buckets_, IdBucket{});
      buckets_[0] = header;
      if (std::ranges::none_of(entries, [&](IdAndRow entry) { return place(entry).has_value(); })) return;
    }
    fail("id table", "expected room for ", entries.size(), " distinct ids, got a damaged table");
  }

  AnyTensor<Cpu> table_;
  std::span<IdBucket> buckets_;
  const RowOverlay* overlay_;
  bool is_in_place_;
  bool is_rebuilt_ = false;
  IdHash hash_;
  bool keeps_old_buckets_ = true;
  bool has_header_changed_ = false;
  std::vector<std::pair<Index, IdBucket>> old_buckets_;  // Before each write in place.
  BucketCopies copies_;
};

/// A table for `row_count` rows, in which each of `ids` has that one of `rows`, or without those its own position.
/// Throws if an id repeats.
inline Tensor<Index> make_id_table(Index row_count, std::span<const Index> ids, std::span<const Index> rows = {}) {
  constexpr std::size_t lookahead = 16;
  auto table = Tensor<Index>::zeros(id_table_type(row_count).shape);
  IdTableEditor editor = IdTableEditor::forgetting(table);
  for (std::size_t i = 0; i < ids.size(); ++i) {
    if (i + lookahead < ids.size()) editor.prefetch(ids[i + lookahead]);
    const Index row = rows.empty() ? static_cast<Index>(i) : rows[i];
    if (!is_row(row, row_count)) fail("id table", "expected rows in [0, ", row_count, "), got ", row);
    if (editor.find(ids[i]) != no_row) fail("id table", "expected distinct ids, got ", ids[i], " twice");
    editor.add({ids[i], row});
  }
  return table;
}

}  // namespace jagrec::detail
