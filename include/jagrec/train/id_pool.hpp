#pragma once

#include <algorithm>
#include <functional>
#include <optional>
#include <queue>
#include <span>
#include <utility>
#include <vector>

#include "jagrec/formats/id_finder.hpp"
#include "jagrec/formats/id_table_editor.hpp"
#include "jagrec/train/row_queue.hpp"

namespace jagrec::detail {

/// Shares out a number of rows among ids, a step at a time. It keeps an id table on the host, and a record for each
/// row. What it does follows from those alone, and never from where the table has an id.
class IdPool {
 public:
  IdPool(const AnyTensor<Cpu>& table, Index capacity, Eviction eviction)
      : editor_(table),
        record_tensor_(Tensor<Index>::zeros({capacity, 4})),
        records_(ref_of(record_tensor_).data<IdRecord>(), capacity),
        evicts_(eviction != Eviction::none),
        victims_(eviction) {}

  const AnyTensor<Cpu>& table() const { return editor_.table(); }
  const AnyTensor<Cpu>& record_tensor() const { return record_tensor_; }
  const IdRecord& record(Index row) const { return records_[row]; }

  /// The rows of the id table's tensor that this step has changed.
  std::vector<Index> changed_table_rows() const { return editor_.changed_rows(); }

  /// For when the records have been written.
  void forget_order() { fingerprint_.reset(); }

  /// Steps count from 1. If someone else has changed the table, its new ids count as seen once, in the last step.
  void start_step(Index step) {
    step_ = step;
    old_records_.clear();
    editor_ = IdTableEditor(table());
    if (fingerprint_ != editor_.fingerprint()) follow_table();
    victims_.start_step(used(), step);
    idle_.start_step(used(), step);
  }

  /// Counts a sighting of each id that has a row, and returns the others. It comes first in a step.
  std::vector<Index> see(std::span<const Index> ids) {
    constexpr std::size_t lookahead = 16;
    rows_.assign(ids.size() + lookahead, 0);
    find_ids<Index>(IdTableView(ref_of(table())), ids, rows_.data());
    std::vector<Index> unknown;
    for (std::size_t i = 0; i < ids.size(); ++i) {
      __builtin_prefetch(records_.data() + std::max<Index>(rows_[i + lookahead], 0));
      if (rows_[i] == no_row) {
        unknown.push_back(ids[i]);
        continue;
      }
      IdRecord& seen = records_[rows_[i]];
      if (seen.last_seen != step_) old_records_.emplace_back(rows_[i], seen);
      seen.last_seen = step_;
      ++seen.sightings;
    }
    return unknown;
  }

  /// Straight after `see`: the rows that it saw, each once.
  std::vector<Index> seen_rows() const {
    std::vector<Index> rows(old_records_.size());
    std::ranges::transform(old_records_, rows.begin(), [](const auto& old) { return old.first; });
    return rows;
  }

  /// Frees the rows that so many steps have not seen.
  void expire(Index steps) {
    for (auto row = idle_.front(used()); row && step_ - records_[*row].last_seen >= steps; row = idle_.front(used())) {
      free(*row);
    }
  }

  void free(Index row) {
    vacate(row);
    freed_.push(row);
  }

  [[gnu::always_inline]] void prefetch(Index id) const { editor_.prefetch(id); }

  /// Gives a new id the lowest free row, or else another id's. Returns `no_row` if there is none to be had.
  Index add(Index id, Index sightings) {
    const Index row = take_row();
    if (row == no_row) return row;
    old_records_.emplace_back(row, std::exchange(records_[row], {id, sightings, step_, step_}));
    editor_.add({id, row});
    fingerprint_ = editor_.fingerprint();
    victims_.add(used(), row);
    idle_.add(used(), row);
    return row;
  }

  /// Takes back all that this step has done.
  void undo() {
    editor_.undo();
    for (auto old = old_records_.rbegin(); old != old_records_.rend(); ++old) records_[old->first] = old->second;
    forget_order();
  }

 private:
  std::span<const IdRecord> used() const { return records_.first(first_unused_); }

  void vacate(Index row) {
    editor_.remove(records_[row].id);
    fingerprint_ = editor_.fingerprint();
    old_records_.emplace_back(row, std::exchange(records_[row], {}));
  }

  Index take_row() {
    if (!freed_.empty()) {
      const Index row = freed_.top();
      freed_.pop();
      return row;
    }
    if (first_unused_ < std::ssize(records_)) return first_unused_++;
    const std::optional<Index> victim = evicts_ ? victims_.front(used()) : std::nullopt;
    if (!victim) return no_row;
    if (const std::optional<Index> later = victims_.upcoming(16)) __builtin_prefetch(&records_[*later]);
    if (const std::optional<Index> sooner = victims_.upcoming(8)) prefetch(records_[*sooner].id);
    vacate(*victim);
    return *victim;
  }

  [[gnu::cold]] void follow_table() {
    std::vector<bool> is_used(records_.size());
    first_unused_ = 0;
    for (const IdBucket& bucket : buckets_of(ref_of(table())).subspan(1)) {
      for_each_id(bucket, [&](IdAndRow entry) {
        if (entry.row >= std::ssize(records_) || is_used[entry.row]) {
          fail("MapIds", "expected each id to have a row of its own below ", records_.size(), ", got ", entry.row);
        }
        is_used[entry.row] = true;
        first_unused_ = std::max(first_unused_, entry.row + 1);
        IdRecord& own = records_[entry.row];
        if (own.is_free() || own.id != entry.id) own = {entry.id, 1, step_ - 1, step_ - 1};
      });
    }
    freed_ = {};
    for (Index row = 0; row < std::ssize(records_); ++row) {
      if (is_used[row]) continue;
      records_[row] = {};
      if (row < first_unused_) freed_.push(row);
    }
    victims_.clear();
    idle_.clear();
    fingerprint_ = editor_.fingerprint();
  }

  IdTableEditor editor_;
  AnyTensor<Cpu> record_tensor_;
  std::span<IdRecord> records_;
  bool evicts_;
  Index step_ = 0;
  std::vector<std::pair<Index, IdRecord>> old_records_;  // Before each of this step's changes.
  std::vector<Index> rows_;

  // These follow from the records, if the table has this fingerprint.
  std::optional<Index> fingerprint_;
  RowQueue victims_;
  RowQueue idle_{Eviction::least_recent};
  Index first_unused_ = 0;
  std::priority_queue<Index, std::vector<Index>, std::greater<>> freed_;  // Below that.
};

}  // namespace jagrec::detail
