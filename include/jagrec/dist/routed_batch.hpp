#pragma once

#include <algorithm>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include "jagrec/cpu/jagged_view.hpp"
#include "jagrec/dist/routes.hpp"

namespace jagrec::detail {

/// What a rank sends along one route.
struct Parcel {
  Index bag_count = 0;
  Index id_count = 0;
  Index* lengths = nullptr;
  Index* ids = nullptr;        // Counted from the shard's first row.
  Index* positions = nullptr;  // Of each id: in the batch if pooled, otherwise within its key.
  Index* bags = nullptr;       // Of a listed route: which of its key's stored bags each one is. These rise.
};

/// Deals the ids of a checked batch out to their routes, on the host. Bad ids are dealt with here, where their samples
/// are known. To an unpooled lookup, all of a key's ids are one bag.
class RoutedBatch {
 public:
  /// Counts each parcel's bags and ids. Throws, on behalf of `module`, for a bad id that a table does not allow.
  RoutedBatch(std::string_view module, const Keys& keys, const std::vector<RoutedFeature>& features,
              const Routes& routes, const JaggedView& batch, bool is_pooled, Scratch& scratch)
      : module_(module),
        keys_(keys),
        features_(features),
        routes_(routes),
        batch_(batch),
        is_pooled_(is_pooled),
        parcels_(scratch.take<Parcel>(routes.size())),
        last_bags_(scratch.take<Index>(routes.size())),
        bad_ids_(scratch.take<Index>(std::ssize(features))) {
    if (is_pooled && batch.is_deduplicated()) find_used_bags(scratch);
    std::ranges::fill(parcels_, Parcel{});
    std::ranges::fill(last_bags_, -1);
    for (const Strip& strip : routes.strips()) {
      bad_ids_[strip.feature] = for_each_id(strip, [&](Index route, Index bag, Index /*position*/, Index /*row*/) {
        ++parcels_[route].id_count;
        parcels_[route].bag_count += std::exchange(last_bags_[route], bag) != bag ? 1 : 0;
      });
    }
    for (Index route = 0; route < routes.size(); ++route) {
      if (!routes[route].is_listed) parcels_[route].bag_count = samples();
    }
  }

  /// The bags of a route that is not listed.
  Index samples() const { return is_pooled_ ? batch_.stride() : 1; }

  /// For each route.
  std::span<Parcel> parcels() const { return parcels_; }

  /// For each feature. As in one process, those of a stored bag count once, however many samples use it.
  std::span<const Index> bad_ids() const { return bad_ids_; }

  /// Writes the parcels, to which the caller has given memory.
  void fill(Scratch& scratch) const {
    const std::span<Parcel> written = scratch.take<Parcel>(routes_.size());
    for (Index route = 0; route < routes_.size(); ++route) {
      std::fill_n(parcels_[route].lengths, parcels_[route].bag_count, 0);
      written[route] = parcels_[route];
      written[route].bag_count = written[route].id_count = 0;
    }
    std::ranges::fill(last_bags_, -1);
    for (const Strip& strip : routes_.strips()) {
      const bool is_listed = features_[strip.feature].is_listed;
      for_each_id(strip, [&](Index route, Index bag, Index position, Index row) {
        Parcel& parcel = written[route];
        if (is_listed) {
          parcel.bag_count += std::exchange(last_bags_[route], bag) != bag ? 1 : 0;
          parcel.bags[parcel.bag_count - 1] = bag;
        }
        ++parcel.lengths[is_listed ? parcel.bag_count - 1 : bag];
        const Index at = parcel.id_count++;
        parcel.ids[at] = row;
        parcel.positions[at] = position;
      });
    }
  }

 private:
  /// A bag that no sample uses must stay behind: its gradient of zeros would still have an optimizer decay its rows.
  void find_used_bags(Scratch& scratch) {
    is_used_ = scratch.take<bool>(batch_.bag_count());
    std::ranges::fill(is_used_, false);
    for (const RoutedFeature& feature : features_) {
      for (Index sample = 0; sample < batch_.stride(); ++sample)
        is_used_[batch_.first_bag(feature.key) + batch_.bag_of(feature.key, sample)] = true;
    }
  }

  /// Calls `visit(route, bag, position, row)` for each id that is sent, and counts the bad ones.
  template <class Visit>
  Index for_each_id(const Strip& strip, const Visit& visit) const {
    const RoutedFeature& feature = features_[strip.feature];
    const Index block = feature.shards.front().rows;
    const Integers ids = batch_.ids();
    const Integers offsets = batch_.offsets(feature.key);
    const Index first_position = is_pooled_ ? 0 : offsets[0];
    Index bad_ids = 0;
    for (Index bag = 0, bags = batch_.bag_count(feature.key); bag < bags; ++bag) {
      const bool is_sent = is_used_.empty() || is_used_[batch_.first_bag(feature.key) + bag];
      for (Index i = offsets[bag], end = offsets[bag + 1]; i < end; ++i) {
        Index id = ids[i];
        if (!is_row(id, feature.rows)) {
          if (feature.bad_ids == BadIds::throw_error)
            reject_id(module_, keys_[feature.key], feature.table, id, feature.rows, bag, batch_.is_deduplicated());
          ++bad_ids;
          if (feature.bad_ids == BadIds::skip) continue;
          id = 0;
        }
        if (!is_sent) continue;
        const Index shard = feature.is_row_wise ? id / block : 0;
        visit(strip.routes[shard], is_pooled_ ? bag : 0, i - first_position, id - shard * block);
      }
    }
    return bad_ids;
  }

  std::string_view module_;
  const Keys& keys_;
  const std::vector<RoutedFeature>& features_;
  const Routes& routes_;
  const JaggedView& batch_;
  bool is_pooled_;
  std::span<Parcel> parcels_;
  std::span<Index> last_bags_;  // For each route, the bag of its latest id.
  std::span<Index> bad_ids_;
  std::span<bool> is_used_;  // For each stored bag. Empty unless the batch is deduplicated.
};

}  // namespace jagrec::detail
