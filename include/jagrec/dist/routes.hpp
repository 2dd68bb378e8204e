#pragma once

#include <algorithm>
#include <numeric>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "jagrec/dist/plan.hpp"

namespace jagrec::detail {

/// A feature whose table is on other ranks.
struct RoutedFeature {
  Index key = 0;  // Among the batch's.
  std::string table{};
  Index rows = 0;
  BadIds bad_ids = BadIds::throw_error;
  bool counts_bad_ids = false;  // False for a feature that repeats an earlier one.
  bool is_row_wise = false;
  /// Whether each of its shards gets only the stored bags that have an id there and that a sample uses. The sender
  /// keeps the list of those. Otherwise a shard gets a bag for every sample, and no list is needed.
  bool is_listed = false;
  /// Whether its shards pool by sum, for the sender to divide by the length of the whole bag.
  bool needs_dividing = false;
  std::vector<Shard> shards{};
  JAGREC_FIELDS(key, table, rows, bad_ids, counts_bad_ids, is_row_wise, is_listed, needs_dividing, shards)
};

/// One feature's way to one shard.
struct Route {
  Index feature;
  Shard shard;
  bool is_listed;
};

/// Columns of a feature's rows, with the routes to the shards that hold them: one, or one for each block of rows. Each
/// id takes one route of each of its feature's strips.
struct Strip {
  Index feature;
  Index first_column;
  Index columns;
  std::vector<Index> routes{};
};

/// The routes of a lookup's features, which every rank numbers alike: by owner, then with the listed ones last, then by
/// feature.
///
/// An owner looks up in several batches, since the keys of one must have equally many bags. Batch 0 has a key for each
/// route that is not listed, and each listed route is a batch of its own.
class Routes {
 public:
  Routes(const std::vector<RoutedFeature>& features, int ranks) : first_(ranks + 1), listed_counts_(ranks) {
    for (Index number = 0; number < std::ssize(features); ++number) {
      for (const Shard& shard : features[number].shards) all_.push_back({number, shard, features[number].is_listed});
    }
    std::ranges::stable_sort(all_, {}, [](const Route& route) { return std::pair(route.shard.rank, route.is_listed); });
    std::vector<std::vector<Index>> of_feature(features.size());
    for (Index route = 0; route < size(); ++route) {
      ++first_[all_[route].shard.rank + 1];
      if (all_[route].is_listed) ++listed_counts_[all_[route].shard.rank];
      of_feature[all_[route].feature].push_back(route);
    }
    std::partial_sum(first_.begin(), first_.end(), first_.begin());
    for (Index number = 0; number < std::ssize(features); ++number) {
      for (const Index route : of_feature[number]) {
        const Shard& shard = all_[route].shard;
        if (shard.first_row == 0) strips_.push_back({number, shard.first_column, shard.columns});
        strips_.back().routes.push_back(route);
      }
      if (features[number].is_listed) listed_width_ += strips_.back().first_column + strips_.back().columns;
    }
  }

  Index size() const { return std::ssize(all_); }
  const Route& operator[](Index route) const { return all_[route]; }
  std::span<const Route> all() const { return all_; }

  /// By feature, and then by column.
  std::span<const Strip> strips() const { return strips_; }

  /// Of the listed features, side by side.
  Index listed_width() const { return listed_width_; }

  Index first(int owner) const { return first_[owner]; }
  std::span<const Route> to(int owner) const { return all().subspan(first_[owner], first_[owner + 1] - first_[owner]); }
  std::span<const Route> listed_to(int owner) const { return to(owner).last(listed_counts_[owner]); }
  std::span<const Route> unlisted_to(int owner) const {
    return to(owner).first(to(owner).size() - listed_counts_[owner]);
  }

  Index batch_count(int owner) const { return 1 + listed_counts_[owner]; }
  std::span<const Route> in_batch(int owner, Index batch) const {
    return batch == 0 ? unlisted_to(owner) : listed_to(owner).subspan(batch - 1, 1);
  }

 private:
  std::vector<Route> all_;
  std::vector<Strip> strips_;
  std::vector<Index> first_;
  std::vector<Index> listed_counts_;
  Index listed_width_ = 0;
};

}  // namespace jagrec::detail
