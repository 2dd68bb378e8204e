#pragma once

#include <algorithm>
#include <compare>
#include <functional>
#include <limits>
#include <optional>
#include <span>
#include <vector>

#include "jagrec/ops/map_ids.hpp"

namespace jagrec::detail {

/// What training knows of the id that has a row. Checkpoints hold these as rows of int64[?, 4].
struct IdRecord {
  Index id = 0;
  Index sightings = 0;  // 0 if the row is free.
  Index last_seen = 0;  // Steps, from 1.
  Index admitted = 0;

  bool is_free() const { return sightings == 0; }
};

/// Gives the rows that are in use in one of the orders of Eviction, and among equals the lowest first. The order is
/// exact, and so follows from the records alone: resuming from a checkpoint changes nothing.
///
/// A sighting costs the queue nothing, since it only moves a row back: an entry is corrected when it reaches the front.
/// The queue holds the rows up to a bound, about a quarter of them, and is filled again when it runs out.
class RowQueue {
 public:
  explicit RowQueue(Eviction order) : order_(order) {}

  /// For records that have changed in any other way than by sightings, `add` and the freeing of rows.
  void clear() { *this = RowQueue(order_); }

  void start_step(std::span<const IdRecord> records, Index step) {
    for (const Entry& entry : of_this_step_) push(entry);
    of_this_step_.clear();
    if (heap_.size() > records.size() / 4 + 256) clear();  // The next `fill` sets a lower bound.
    step_ = step;
  }

  /// For a row that has just been given to an id.
  void add(std::span<const IdRecord> records, Index row) { set_aside(entry_of(records, row)); }

  /// The first row that this step has not seen, if there is any. It stays first until it is freed.
  std::optional<Index> front(std::span<const IdRecord> records) {
    while (!sorted_.empty() || !heap_.empty() || fill(records)) {
      const bool is_in_heap = !heap_.empty() && (sorted_.empty() || heap_.front() < sorted_.back());
      const Entry first = is_in_heap ? heap_.front() : sorted_.back();
      const IdRecord& record = records[first.row];
      const bool has_gone = record.is_free() || record.admitted != first.admitted;
      const Entry current = entry_of(records, first.row);
      if (!has_gone && current == first && record.last_seen != step_) return first.row;

      if (is_in_heap) std::ranges::pop_heap(heap_, std::greater());
      (is_in_heap ? heap_ : sorted_).pop_back();
      if (has_gone) continue;
      record.last_seen == step_ ? set_aside(current) : push(current);
    }
    return std::nullopt;
  }

  /// A row that will probably be first after so many others, to prefetch what it needs.
  std::optional<Index> upcoming(std::size_t distance) const {
    return distance < sorted_.size() ? std::optional(sorted_[sorted_.size() - 1 - distance].row) : std::nullopt;
  }

 private:
  struct Entry {
    Index rank;
    Index tie_break;
    Index row;
    Index admitted;

    auto operator<=>(const Entry&) const = default;
  };

  Entry entry_of(std::span<const IdRecord> records, Index row) const {
    const IdRecord& record = records[row];
    if (order_ == Eviction::least_frequent) return {record.sightings, record.last_seen, row, record.admitted};
    return {order_ == Eviction::oldest ? record.admitted : record.last_seen, 0, row, record.admitted};
  }

  void set_aside(const Entry& entry) {
    if (entry <= bound_) of_this_step_.push_back(entry);
  }

  void push(const Entry& entry) {
    if (entry > bound_) return;
    heap_.push_back(entry);
    std::ranges::push_heap(heap_, std::greater());
  }

  /// Returns false if this step has seen every row that is in use.
  bool fill(std::span<const IdRecord> records) {
    constexpr Index sampled_rows = 256;
    const auto can_go = [&](Index row) { return !records[row].is_free() && records[row].last_seen != step_; };
    if (bound_ == no_bound) return false;
    std::vector<Entry> sample;
    for (Index row = 0; row < std::ssize(records); row += std::ssize(records) / sampled_rows + 1) {
      if (can_go(row)) sample.push_back(entry_of(records, row));
    }
    std::ranges::sort(sample);
    bound_ = sample.empty() ? no_bound : sample[sample.size() / 4];

    of_this_step_.clear();
    for (Index row = 0; row < std::ssize(records); ++row) {
      const Entry entry = entry_of(records, row);
      if (!records[row].is_free() && entry <= bound_) (can_go(row) ? sorted_ : of_this_step_).push_back(entry);
    }
    std::ranges::sort(sorted_, std::greater());
    return !sorted_.empty();
  }

  static constexpr Entry no_bound{std::numeric_limits<Index>::max(), 0, 0, 0};

  Eviction order_;
  Index step_ = 0;
  Entry bound_{std::numeric_limits<Index>::min(), 0, 0, 0};
  std::vector<Entry> sorted_;        // From the last `fill`, with the first at the back.
  std::vector<Entry> heap_;          // Those that have come since.
  std::vector<Entry> of_this_step_;  // They join the heap at the next.
};

}  // namespace jagrec::detail
