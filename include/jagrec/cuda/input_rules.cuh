#pragma once

#include <limits>
#include <vector>

#include "jagrec/cuda/permute.cuh"
#include "jagrec/ops/input_rules.hpp"

namespace jagrec::detail {
namespace device {

/// For each key, `describe(rule)`, or that of `neutral` if it has none.
template <class Rule, class Describe>
auto upload_rules(const Cuda& cuda, Scratch& scratch, const PerKeyRuleOp<Rule>& op, const Rule& neutral,
                  const Describe& describe) {
  std::vector<decltype(describe(neutral))> rules;
  rules.reserve(op.keys().size());
  for (Index key = 0; key < op.keys().size(); ++key) {
    rules.push_back(describe(op.rule_of(key) != nullptr ? *op.rule_of(key) : neutral));
  }
  return upload(cuda, scratch, rules);
}

struct Truncation {
  Index max_length;
  Keep keep;
};

inline void rearrange(const TruncateBagsOp& op, RunWriter& out) {
  const Batch batch = out.read_input(op.keys().size());
  const List<Truncation> rules =
      upload_rules(out.cuda(), out.scratch(), op, TruncateRule{.max_length = std::numeric_limits<Index>::max()},
                   [](const TruncateRule& rule) { return Truncation{rule.max_length, rule.keep}; });
  const Runs runs = out.take_runs(rules.size > 0 ? batch.bag_count : 0);
  for_each(out.cuda(), runs.count, [=] __device__(Index bag) {
    const Truncation& rule = rules[batch.key_of_bag(bag)];
    const Range all = batch.values_of(bag);
    const Index count = within(all.size(), 0, rule.max_length);
    runs.set(bag, rule.keep == Keep::first ? Range{all.begin, all.begin + count} : Range{all.end - count, all.end});
  });
  out.write(runs, {runs.count});
}

struct Filter {
  Index min;
  Index max;
  Range excluded;  // In the list of every rule's.
};

inline void rearrange(const FilterIdsOp& op, RunWriter& out) {
  const Batch batch = out.read_input(op.keys().size());
  std::vector<Index> all_excluded;
  const List<Filter> rules = upload_rules(out.cuda(), out.scratch(), op, FilterRule{}, [&](const FilterRule& rule) {
    const Index first = std::ssize(all_excluded);
    all_excluded.insert(all_excluded.end(), rule.excluded.begin(), rule.excluded.end());
    return Filter{rule.min, rule.max, {first, std::ssize(all_excluded)}};
  });
  const List<Index> excluded = upload(out.cuda(), out.scratch(), all_excluded);
  const Runs runs = out.take_runs(rules.size > 0 ? batch.value_count : 0);
  for_each(out.cuda(), runs.count, [=] __device__(Index i) {
    const Filter& rule = rules[batch.key_of_value(i)];
    const Index id = batch.id(i);
    const Index* const own = excluded.items + rule.excluded.begin;
    const bool is_excluded = rule.excluded.size() > 0 && own[last_starting_by(id, rule.excluded.size(), own)] == id;
    runs.set(i, {i, id >= rule.min && id <= rule.max && !is_excluded ? i + 1 : i});
  });
  out.write(runs, {batch.bag_count, batch.offsets});
}

inline void rearrange(const SelectKeysOp& op, RunWriter& out) { rearrange(op.permutation(), out); }

/// The output of CrossFeatures: a run for each stored bag, and then one for each cross and sample.
struct CrossedBatch {
  /// What an output value comes from. One that is only copied has no `second`.
  struct Pair {
    Index first;
    Index second;
    Index buckets;
  };
  static constexpr Index none = -1;

  Batch batch;
  List<CrossFeaturesOp::Cross> crosses;
  Runs runs;

  __device__ const CrossFeaturesOp::Cross& cross_of(Index run) const {
    return crosses[(run - batch.bag_count) / batch.samples];
  }

  __device__ Range side(Index run, Index key) const {
    return batch.values_of(batch.bag_of(key, (run - batch.bag_count) % batch.samples));
  }

  __device__ void set_run(Index run) const {
    if (run < batch.bag_count) return runs.set(run, batch.values_of(run));
    const Range left = side(run, cross_of(run).first);
    runs.set(run, {left.begin, left.begin + left.size() * side(run, cross_of(run).second).size()});
  }

  /// `i` must be below the runs' total.
  __device__ Pair pair_at(Index i) const {
    const Index run = last_starting_by(i, runs.count, runs.offsets);
    const Index within_run = i - runs.offsets[run];
    if (run < batch.bag_count) return {runs.firsts[run] + within_run, none, 0};
    const Range right = side(run, cross_of(run).second);
    return {runs.firsts[run] + within_run / right.size(), right.begin + within_run % right.size(),
            cross_of(run).buckets};
  }
};

/// A new key stores a bag for each sample. With inverse indices they are all the first rank's.
inline void describe_crossed_keys(const CrossedBatch& crossed, const RunWriter& out) {
  const Batch batch = crossed.batch;
  const List<CrossFeaturesOp::Cross> crosses = crossed.crosses;
  const Index keys = batch.key_count + crosses.size;
  Index* const strides = out.variable_output(JaggedSlot::strides);
  Index* const inverse = out.variable_output(JaggedSlot::inverse);
  for_each(out.cuda(), strides != nullptr ? keys * batch.rank_count : 0, [=] __device__(Index i) {
    const Index cross = i / batch.rank_count - batch.key_count;
    const Index rank = i % batch.rank_count;
    strides[i] = cross < 0            ? batch.strides[i]
                 : inverse == nullptr ? batch.bags_of_rank(crosses[cross].first, rank)
                                      : (rank == 0 ? batch.samples : 0);
  });
  for_each(out.cuda(), inverse != nullptr ? keys * batch.samples : 0, [=] __device__(Index i) {
    inverse[i] = i < batch.key_count * batch.samples ? batch.inverse[i] : i % batch.samples;
  });
}

/// Each output weight sends a term to each of its two sources.
inline void sum_crossed_gradients(const CrossedBatch& crossed, Index count, const RunWriter& out) {
  const auto* const incoming = out.incoming(JaggedSlot::weights).data<const float>();
  Word* const origins = out.scratch().take<Word>(2 * count, out.cuda());
  float* const terms = out.scratch().take<float>(2 * count, out.cuda());
  for_each(out.cuda(), count, [=] __device__(Index i) {
    const CrossedBatch::Pair pair = crossed.pair_at(i);
    const bool is_copy = pair.second == CrossedBatch::none;
    origins[2 * i] = pair.first;
    origins[2 * i + 1] = is_copy ? no_key : pair.second;
    terms[2 * i] = incoming[i] * (is_copy ? 1 : crossed.batch.weight(pair.second));
    terms[2 * i + 1] = incoming[i] * crossed.batch.weight(pair.first);
  });
  const Index values = crossed.batch.value_count;
  sum_groups(out.cuda(), group_by_key(out.cuda(), out.scratch(), origins, 2 * count, values), 0, values, terms, 1,
             out.call().outputs[JaggedSlot::weights].data<float>());
}

inline void rearrange(const CrossFeaturesOp& op, RunWriter& out) {
  const Batch batch = out.read_input(op.keys().size(), Needs::bag_for_each_sample);
  const CrossedBatch crossed{batch, upload(out.cuda(), out.scratch(), op.crosses()),
                             out.take_runs(batch.bag_count + std::ssize(op.crosses()) * batch.samples)};
  for_each(out.cuda(), crossed.runs.count, [=] __device__(Index run) { crossed.set_run(run); });
  const Index count = out.lay_out(crossed.runs, {crossed.runs.count});
  if (out.is_backward()) return sum_crossed_gradients(crossed, count, out);

  describe_crossed_keys(crossed, out);
  void* const ids = out.call().outputs[JaggedSlot::values].address;
  auto* const weights = out.call().outputs[JaggedSlot::weights].data<float>();
  for_each(out.cuda(), count, [=] __device__(Index i) {
    const Batch& from = crossed.batch;
    const CrossedBatch::Pair pair = crossed.pair_at(i);
    const bool is_copy = pair.second == CrossedBatch::none;
    const Index id = from.id(pair.first);
    store_bits(ids, i, size_of(from.dtype), is_copy ? id : crossed_id(id, from.id(pair.second), pair.buckets));
    if (weights != nullptr)
      weights[i] = is_copy ? from.weight(pair.first) : from.weight(pair.first) * from.weight(pair.second);
  });
}

}  // namespace device

inline void kernel(const ModuloIdsOp& op, const Cuda& cuda, const KernelCall& call) {
  const device::Batch batch =
      device::read_batch_with_room(cuda, call.scratch, op.name, call.operands, op.keys().size());
  const device::List<Index> buckets =
      device::upload_rules(cuda, call.scratch, op, HashRule{}, [](const HashRule& rule) { return rule.buckets; });
  void* const hashed = call.outputs[0].address;
  device::for_each(cuda, buckets.size > 0 ? batch.value_count : 0, [=] __device__(Index i) {
    const Index id = hashed_id(batch.id(i), buckets[batch.key_of_value(i)]);
    store_bits(hashed, i, size_of(batch.dtype), id);
  });
}

}  // namespace jagrec::detail
