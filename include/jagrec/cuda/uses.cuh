#pragma once

#include <algorithm>
#include <span>
#include <vector>

#include "jagrec/cuda/lookup_gradient.cuh"
#include "jagrec/cuda/row_sums.cuh"

namespace jagrec::detail::device {

/// One feature's share of a table's gradient.
struct Term {
  FeatureGradient feature;
  Index table_start;  // The table's first row, in the numbering across tables.
  Index first_place;  // In the list of uses, that of the batch's value 0.
  Index number;       // Among all the terms.
  double* scales;     // The table's sum of its uses' scales, which bounds its gradient.
};

/// Writes the uses of a batch's terms, and adds up their scales.
inline void list_uses(const Cuda& cuda, const BackwardBatch& from, List<Term> terms, Word* rows, Use* uses,
                      const FaultReporter& faults) {
  const int lanes = lanes_for(from.batch.value_count / std::max<Index>(from.batch.bag_count, 1));
  const Index threads = std::max<Index>(blocks_for(from.batch.samples * lanes), 1) * block_threads;
  for_each(cuda, terms.size * threads, [=] __device__(Index thread) {
    const Term& term = terms[thread / threads];
    const Range bags = from.batch.bags_of(term.feature.key);
    double scales = 0;
    for (Index bag = bags.begin + thread % threads / lanes; bag < bags.end; bag += threads / lanes) {
      term.feature.for_each_use(from, bag, thread % lanes, lanes, faults, term.number, [&](const IdUse& use) {
        const float scale = use.scale * from.batch.weight(use.position);
        rows[term.first_place + use.position] = term.table_start + use.row;
        uses[term.first_place + use.position] = {use.gradient, scale};
        scales += fabsf(scale) * static_cast<double>(use.samples);
      });
    }
    scales = block_sum(scales);
    if (threadIdx.x == 0) atomicAdd(term.scales, scales);
  });
}

/// Gathers the sparse gradients of a step's tables into one list of uses, sorted by row.
///
/// Only the device knows how many ids a key has. So each batch has a place in the list for each of its values, and
/// again for each further term that a key has; places that no term fills sort last.
class UseCollector {
 public:
  UseCollector(const Cuda& cuda, Scratch& scratch) : cuda_(cuda), scratch_(scratch) {}

  /// `scales` is a zero on the device.
  void add_table(const ParameterUpdate& update, double* scales) {
    Parameter& table = tables_.emplace_back(parameter_of(update, row_count_));
    row_count_ += table.rows;
    widest_ = std::max(widest_, table.width);
    for (const SparseTerm<TensorRef>& term : update.sparse) {
      Lookup& lookup = lookup_of(term);
      const FeatureGradient feature =
          lookup.shared.add(cuda_, scratch_, term.feature, term.output_gradient, table.rows, table.width);
      table.has_whole_quads = table.has_whole_quads && is_aligned(feature.gradients) && feature.stride % quad_size == 0;
      const Index layer = lookup.terms_of_key[term.feature.key]++;
      if (layer == std::ssize(lookup.first_places)) {
        lookup.first_places.push_back(place_count_);
        place_count_ += lookup.batch.batch.value_count;
      }
      lookup.terms.push_back({feature, table.start, lookup.first_places[layer], term_count_++, scales});
    }
  }

  /// Queues the listing and the sort, and returns the launches that will update the rows.
  std::vector<SumLevel> sort() const {
    Word* const rows = scratch_.take<Word>(place_count_, cuda_);
    Use* const uses = scratch_.take<Use>(place_count_, cuda_);
    fill_ones(cuda_, rows, place_count_);
    const FaultReporter faults = fault_reporter(cuda_, operation);
    for (const Lookup& lookup : lookups_) {
      lookup.shared.queue(cuda_, scratch_);
      list_uses(cuda_, lookup.batch, upload(cuda_, scratch_, lookup.terms), rows, uses, faults);
    }
    const Sorted sorted = sort_keys(cuda_, scratch_, rows, place_count_, row_count_);
    return plan_levels(cuda_, scratch_, {sorted.keys, sorted.origins, uses, place_count_},
                       upload(cuda_, scratch_, tables_), widest_);
  }

 private:
  static constexpr std::string_view operation = "Optimizer";

  /// The terms that share a batch.
  struct Lookup {
    const SparseTerm<TensorRef>* first_term;
    BackwardBatch batch;
    std::vector<Index> terms_of_key;
    SharedBagSums shared{batch};
    std::vector<Index> first_places{};
    std::vector<Term> terms{};
  };

  Lookup& lookup_of(const SparseTerm<TensorRef>& term) {
    for (Lookup& lookup : lookups_) {
      if (share_batch(*lookup.first_term, term)) return lookup;
    }
    const Index keys = term.feature.key_count;
    return lookups_.emplace_back(
        Lookup{&term, read_backward_batch(cuda_, scratch_, operation, term.bags, keys), std::vector<Index>(keys)});
  }

  const Cuda& cuda_;
  Scratch& scratch_;
  std::vector<Parameter> tables_;
  std::vector<Lookup> lookups_;
  Index row_count_ = 0;
  Index place_count_ = 0;
  Index term_count_ = 0;
  Index widest_ = 0;
};

}  // namespace jagrec::detail::device
