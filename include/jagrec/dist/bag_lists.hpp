#pragma once

#include <algorithm>
#include <span>
#include <utility>
#include <vector>

#include "jagrec/dist/routed_batch.hpp"
#include "jagrec/ops/primitives.hpp"

// How the rows of listed routes become samples on the sender, and how their gradients go back. The host makes lists
// during input distribution, and one kernel follows them either way, on either backend.
//
// `rows` lists places in what the owners return, which is the rows of one listed route after another. `samples` lists
// places in the matrix that has the listed features side by side. With one feature of width 2, samples that use the
// bags [0, 1, 0], and two shards, of which the first got both bags and the second got bag 1:
//
//     rows = [0, 2, 4]    samples = [0, 4, 2]    bags = [{0, 0}, {1, 2}, {3, 3}], as {rows_end, samples_end}
namespace jagrec::detail {

/// One strip of one stored bag. Its parts of the two lists begin where those of the one before it end, so the first is
/// a blank.
struct ListedBag {
  static constexpr Index words = 4;
  Index rows_end = 0;
  Index samples_end = 0;
  Index width = 0;
  Index divisor = 0;  // The length, for a mean that the sender takes. Otherwise 0.
};

/// Writes the lists for parcels that have been filled. Each bag's rows are in the order of their shards, and its
/// samples in the batch's, which fixes the order of every sum.
class BagListWriter {
 public:
  BagListWriter(const std::vector<RoutedFeature>& features, const Routes& routes, const JaggedView& batch,
                std::span<const Parcel> parcels, Scratch& scratch)
      : features_(features),
        routes_(routes),
        batch_(batch),
        parcels_(parcels),
        first_places_(scratch.take<Index>(routes.size())) {
    for (Index route = 0, place = 0; route < routes.size(); ++route) {
      if (!routes[route].is_listed) continue;
      first_places_[route] = std::exchange(place, place + parcels[route].bag_count * routes[route].shard.columns);
    }
  }

  /// To three outputs of the call, from `first_output` on: the bags, the rows and the samples.
  void write(const KernelCall& call, Index first_output) const {
    Index bag_count = 1;
    Index row_count = 0;
    Index sample_count = 0;
    for (const Strip& strip : routes_.strips()) {
      if (!features_[strip.feature].is_listed) continue;
      bag_count += batch_.bag_count(features_[strip.feature].key);
      for (const Index route : strip.routes) row_count += parcels_[route].bag_count;
      sample_count += batch_.stride();
    }
    auto* last = static_cast<ListedBag*>(call.allocate(first_output, {bag_count, ListedBag::words}).address);
    auto* const rows = call.allocate(first_output + 1, {row_count}).data<Index>();
    auto* const samples = call.allocate(first_output + 2, {sample_count}).data<Index>();
    *last = {};
    for (Index column = 0; const Strip& strip : routes_.strips()) {
      if (!features_[strip.feature].is_listed) continue;
      const std::span<ListedBag> bags(last + 1, batch_.bag_count(features_[strip.feature].key));
      std::ranges::fill(bags, ListedBag{.width = strip.columns});
      list_rows(strip, bags, last->rows_end, rows);
      list_samples(features_[strip.feature].key, column, bags, last->samples_end, samples);
      last += bags.size();
      column += strip.columns;
    }
  }

 private:
  /// A counting sort, as is `list_samples`: each bag's end is first a count, then its start, and rises as it is filled.
  void list_rows(const Strip& strip, std::span<ListedBag> bags, Index next, Index* rows) const {
    const bool needs_dividing = features_[strip.feature].needs_dividing;
    for (const Index route : strip.routes) {
      const Parcel& parcel = parcels_[route];
      for (Index i = 0; i < parcel.bag_count; ++i) {
        ++bags[parcel.bags[i]].rows_end;
        if (needs_dividing) bags[parcel.bags[i]].divisor += parcel.lengths[i];
      }
    }
    for (ListedBag& bag : bags) next += std::exchange(bag.rows_end, next);
    for (const Index route : strip.routes) {
      const Parcel& parcel = parcels_[route];
      for (Index i = 0; i < parcel.bag_count; ++i)
        rows[bags[parcel.bags[i]].rows_end++] = first_places_[route] + i * strip.columns;
    }
  }

  void list_samples(Index key, Index column, std::span<ListedBag> bags, Index next, Index* samples) const {
    const Index count = batch_.stride();
    for (Index sample = 0; sample < count; ++sample) ++bags[batch_.bag_of(key, sample)].samples_end;
    for (ListedBag& bag : bags) next += std::exchange(bag.samples_end, next);
    for (Index sample = 0; sample < count; ++sample)
      samples[bags[batch_.bag_of(key, sample)].samples_end++] = sample * routes_.listed_width() + column;
  }

  const std::vector<RoutedFeature>& features_;
  const Routes& routes_;
  const JaggedView& batch_;
  std::span<const Parcel> parcels_;
  std::span<Index> first_places_;  // Of each listed route's rows.
};

/// For each bag, sums the floats at the places of one list, and writes that to each place of the other. `Lanes` items
/// share a bag, and each takes `Piece` neighbouring columns at a time. As in a lookup, rows are summed in float, and
/// the gradients of samples that share a bag in double.
template <Index Lanes, Index Piece>
struct SumListedBag {
  const ListedBag* bags;
  const Index* rows;
  const Index* samples;
  bool to_samples;
  const float* from;
  float* to;

  struct Places {
    const Index* begin;
    const Index* end;
  };

  JAGREC_HOST_DEVICE void operator()(Index item) const {
    const ListedBag& before = bags[item / Lanes];
    const ListedBag& bag = bags[item / Lanes + 1];
    const Places of_rows{rows + before.rows_end, rows + bag.rows_end};
    const Places of_samples{samples + before.samples_end, samples + bag.samples_end};
    const Places& sources = to_samples ? of_rows : of_samples;
    const Places& targets = to_samples ? of_samples : of_rows;
    const float scale = bag.divisor > 1 ? 1 / static_cast<float>(bag.divisor) : 1;
    const Index first_column = item % Lanes * Piece;
    if (to_samples || sources.end - sources.begin == 1) {
      sum_columns<float>(sources, targets, first_column, bag.width, scale);
    } else {
      sum_columns<double>(sources, targets, first_column, bag.width, scale);
    }
  }

  template <class Sum>
  JAGREC_HOST_DEVICE void sum_columns(Places sources, Places targets, Index column, Index width, float scale) const {
    for (; column + Piece <= width; column += Lanes * Piece) sum_piece<Sum, Piece>(sources, targets, column, scale);
    for (; column < width; ++column) sum_piece<Sum, 1>(sources, targets, column, scale);
  }

  template <class Sum, Index Count>
  JAGREC_HOST_DEVICE void sum_piece(Places sources, Places targets, Index column, float scale) const {
    Sum totals[Count]{};
    for (const Index* place = sources.begin; place != sources.end; ++place) {
      for (Index i = 0; i < Count; ++i) totals[i] += from[*place + column + i];
    }
    float results[Count];
    for (Index i = 0; i < Count; ++i) results[i] = static_cast<float>(totals[i]) * scale;
    for (const Index* place = targets.begin; place != targets.end; ++place) {
      for (Index i = 0; i < Count; ++i) to[*place + column + i] = results[i];
    }
  }
};

/// From the rows that the owners returned to the samples, or from the samples' gradients to those of the rows. It
/// writes all of `to`. `lists` are the three tensors of BagListWriter.
template <Eager B>
void sum_listed_bags(const B& backend, std::span<const TensorRef> lists, bool to_samples, const float* from,
                     float* to) {
  constexpr Index lanes = Queued<B> ? 32 : 1;  // A warp.
  constexpr Index piece = Queued<B> ? 1 : floats_per_line;
  constexpr Index usual_floats = 256;  // That a bag reads and writes.
  for_each_item(
      backend, (lists[0].shape[0] - 1) * lanes, usual_floats,
      SumListedBag<lanes, piece>{static_cast<const ListedBag*>(lists[0].address), lists[1].data<const Index>(),
                                 lists[2].data<const Index>(), to_samples, from, to});
}

}  // namespace jagrec::detail
