#pragma once

#include <map>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "jagrec/ops/any_lookup.hpp"
#include "jagrec/ops/builtin.hpp"
#include "jagrec/ops/map_ids.hpp"

namespace jagrec::detail {

/// How a weight's rows are chosen by ids that came from a map.
struct MappedRead {
  ValueId weight;
  /// The map's id table, or no_value if the ids are of several maps, or were computed from a map's rows.
  ValueId map;
  /// Nothing unless a lookup reads it.
  std::optional<EmbeddingBagConfig> table{};
};

/// Follows each map's rows, key by key, to the weights that they index.
class MappedReadFinder {
 public:
  /// The id tables of other maps than `followed` count as no map's.
  MappedReadFinder(const Graph& graph, std::vector<bool> followed)
      : graph_(graph), followed_(std::move(followed)), sources_(graph.types().size()) {}

  [[gnu::cold]] std::vector<MappedRead> run() && {
    for (const Node& node : graph_.nodes()) {
      if (node.operands.empty() || node.outputs.empty()) continue;
      if (const std::optional<LookupNode> lookup = as_lookup(node)) {
        add_reads(*lookup);
      } else if (is_integer(graph_.types()[node.outputs[0]].dtype)) {
        sources_[node.outputs[0]] = sources_of_result(node);
      } else if (is_any_of<Gather<true>, Gather<false>>(node) &&
                 common_source(std::span(node.operands).subspan(1)) != none) {
        reads_.push_back({node.operands[0], no_value});
      }
    }
    return std::move(reads_);
  }

 private:
  /// A source is an id table's value, or one of these.
  static constexpr ValueId none = no_value;
  static constexpr ValueId unclear = -2;

  template <class... Ops>
  static bool is_any_of(const Node& node) {
    return ((node.op == Ops::name) || ...);
  }

  /// That of all their keys. Other numbers among a map's rows, such as padding, do not count.
  ValueId common_source(std::span<const ValueId> values) const {
    ValueId common = none;
    for (const ValueId value : values) {
      for (std::size_t key = 0; value != no_value && key < sources_[value].size(); ++key) {
        const ValueId source = sources_[value][key];
        if (source != none) common = common == none || common == source ? source : unclear;
      }
    }
    return common;
  }

  /// For the values of a batch.
  std::vector<ValueId> sources_by_key(ValueId values, Index key_count) const {
    if (std::ssize(sources_[values]) == key_count) return sources_[values];
    return std::vector<ValueId>(key_count, common_source({&values, 1}));
  }

  std::vector<ValueId> sources_of_result(const Node& node) const {
    const std::span<const ValueId> operands = node.operands;
    if (node.op == MapIdsOp::name) return after_map(node, from_attribute<MapIdsOp>(node.attributes));
    if (node.op == PermuteKeys::name) return after_permute(node, from_attribute<PermuteKeys>(node.attributes));
    if (node.op == SelectKeysOp::name)
      return after_permute(node, from_attribute<SelectKeysOp>(node.attributes).permutation());
    if (is_any_of<ModuloIdsOp, CrossFeaturesOp>(node)) return after_hashing(node);
    if (is_any_of<TruncateBagsOp, FilterIdsOp, SliceSamples, JoinSamples, ExpandSamples, DeduplicateSamples, Cast,
                  Detach>(node)) {
      return sources_[operands[0]];
    }
    if (is_any_of<SizeScalar, Arange, OneBagOffsets>(node)) return {};
    if (is_any_of<Reshape, PermuteAxes, Expand, SliceAxis, SelectPosition, Gather<true>, Gather<false>, PadBags,
                  UnpadBags>(node)) {
      return {common_source(operands.first(1))};
    }
    const ValueId common = common_source(operands);
    const bool only_moves = node.op == ConcatAxis::name || node.op == row_of(ElementwiseFunction::where).name;
    return {only_moves || common == none ? common : unclear};
  }

  std::vector<ValueId> after_map(const Node& node, const MapIdsOp& op) const {
    std::vector<ValueId> sources = sources_by_key(node.operands[0], op.keys().size());
    for (Index key = 0; key < op.keys().size(); ++key) {
      if (op.map_of(key) == MapIdsOp::no_map) continue;
      const ValueId table = node.operands[MapIdsOp::table_operand(op.map_of(key))];
      sources[key] = table < std::ssize(followed_) && followed_[table] ? table : none;
    }
    return sources;
  }

  std::vector<ValueId> after_permute(const Node& node, const PermuteKeys& op) const {
    std::vector<ValueId> given;
    for (Index batch = 0; batch < std::ssize(op.key_counts); ++batch) {
      const std::vector<ValueId> own = sources_by_key(node.operands[batch * JaggedSlot::count], op.key_counts[batch]);
      given.insert(given.end(), own.begin(), own.end());
    }
    std::vector<ValueId> sources;
    sources.reserve(op.indices.size());
    for (const Index key : op.indices) sources.push_back(given[key]);
    return sources;
  }

  /// Hashed ids share their rows anyway, so those are no map's.
  std::vector<ValueId> after_hashing(const Node& node) const {
    const Keys& keys = node.attributes["keys"].keys();
    std::vector<ValueId> sources = sources_by_key(node.operands[0], keys.size());
    for (const Attribute& rule : node.attributes["rules"].list()) {
      (node.op == CrossFeaturesOp::name ? sources.emplace_back() : sources[keys.index_of(rule["key"].string())]) = none;
    }
    return sources;
  }

  void add_reads(const LookupNode& lookup) {
    const LookupPlan& plan = lookup.plan;
    std::vector<std::vector<ValueId>> batches;
    batches.reserve(plan.inputs().size());
    for (Index i = 0; i < std::ssize(plan.inputs()); ++i) {
      batches.push_back(sources_by_key(lookup.operands[i * JaggedSlot::count], plan.inputs()[i].keys.size()));
    }
    for (const LookupFeature& feature : plan.features()) {
      const ValueId source = batches[feature.input][feature.key];
      if (source == none) continue;
      reads_.push_back({lookup.operands[plan.table_operand(feature.table)], source == unclear ? no_value : source,
                        plan.tables()[feature.table]});
    }
  }

  const Graph& graph_;
  std::vector<bool> followed_;
  /// For each tensor of ids: the source of each key, or one for all, or none if no map reaches it.
  std::vector<std::vector<ValueId>> sources_;
  std::vector<MappedRead> reads_;
};

}  // namespace jagrec::detail
