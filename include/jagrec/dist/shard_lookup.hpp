#pragma once

#include <cstddef>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "jagrec/dist/combine_columns.hpp"
#include "jagrec/dist/distribute_ids.hpp"
#include "jagrec/dist/exchange_pooled.hpp"
#include "jagrec/dist/shuffle_rows.hpp"
#include "jagrec/ops/elementwise.hpp"
#include "jagrec/ops/samples.hpp"
#include "jagrec/passes/lookup_node.hpp"

namespace jagrec::detail {

/// A table's weight in a graph that is being sharded.
struct ShardedWeight {
  const TablePlacement* placement;
  ValueId local;  // This rank's shard, which may have no rows.
};

/// Rewrites one lookup as input distribution, a lookup in this rank's shards, and output distribution. Features whose
/// tables are replicated are looked up in place.
///
/// Every rank records the same collective nodes, depending on each other in the same way, whatever shards it has. So
/// all put them in one order, and none is dropped as unused on one rank alone.
template <Eager B>
class LookupSharder {
 public:
  /// `weights` has the tables that are not replicated, by their old values.
  LookupSharder(Rewrite<B>& rewrite, const std::map<ValueId, ShardedWeight>& weights, const Communicator& communicator,
                const LookupNode& lookup, std::string path)
      : rewrite_(rewrite),
        weights_(weights),
        rank_(communicator.rank()),
        ranks_(communicator.size()),
        plan_(lookup.plan),
        path_(std::move(path)),
        old_operands_(plain_operands(rewrite, lookup)),
        operands_(rewrite.tensors(old_operands_)),
        outputs_(plan_.output_widths().size() * (plan_.is_pooled() ? 1 : 2)) {}

  /// What stands for each of the lookup's outputs. Those that the loss does not read travel apart from the rest: a
  /// gradient of zeros would still have an optimizer decay their rows.
  std::vector<AnyTensor<Traced<B>>> run(const std::vector<bool>& reaches_loss) && {
    for (const bool is_trained : {true, false}) {
      std::vector<LookupFeature> features;
      for (const LookupFeature& feature : plan_.features()) {
        if (reaches_loss[feature.output] == is_trained) features.push_back(feature);
      }
      if (!features.empty()) look_up(features);
    }
    return std::move(outputs_);
  }

 private:
  using Value = AnyTensor<Traced<B>>;
  using Values = std::vector<Value>;
  using Ids = DistributeIds::Output;

  /// The tables that this rank looks up in, and their tensors.
  struct LocalLookup {
    std::vector<EmbeddingBagConfig> tables{};
    Values weights{};
    Values counters{};
  };

  void look_up(const std::vector<LookupFeature>& features) {
    combine_ = ColumnPlan{std::vector<Index>(plan_.output_widths().size())};
    for (const LookupFeature& feature : features)
      combine_.input_widths[feature.output] = plan_.output_widths()[feature.output];
    for (Index input = 0; input < std::ssize(plan_.inputs()); ++input) {
      std::vector<LookupFeature> replicated;
      std::vector<LookupFeature> sharded;
      for (const LookupFeature& feature : features) {
        if (feature.input == input) (weights_.contains(old_weight(feature)) ? sharded : replicated).push_back(feature);
      }
      if (!replicated.empty()) look_up_replicas(input, replicated);
      if (!sharded.empty()) look_up_shards(input, sharded);
    }
    if (!plan_.is_pooled()) return;
    const Values combined = call(CombineColumns{{combine_}}, std::exchange(blocks_, {}));
    for (std::size_t i = 0; i < combined.size(); ++i) {
      if (combine_.input_widths[i] == plan_.output_widths()[i]) outputs_[i] = combined[i];
    }
    for (const auto& [output, scales] : std::exchange(scales_, {})) {
      outputs_[output] = outputs_[output].template as<float>() * scales.template as<float>();
    }
  }

  ValueId old_weight(const LookupFeature& feature) const { return old_operands_[plan_.table_operand(feature.table)]; }
  const ShardedWeight& weight_of(const LookupFeature& feature) const { return weights_.at(old_weight(feature)); }
  const Keys& keys_of(Index input) const { return plan_.inputs()[input].keys; }

  const Value& counter_of(const LookupFeature& feature) const {
    return operands_[plan_.table_operand(plan_.tables().counter_of(feature.table))];
  }

  Values batch_of(Index input) const {
    const auto first = operands_.begin() + input * JaggedSlot::count;
    return {first, first + JaggedSlot::count};
  }

  Values record(const LocalLookup& lookup, const Keys& keys, const Values& batch,
                std::optional<std::vector<KeyGroup>> groups = {}) const {
    LookupPlan::Attributes attributes{TableSet(lookup.tables), {{keys, std::ssize(lookup.tables)}}, std::move(groups)};
    return plan_.is_pooled() ? call(EmbeddingBagLookup(std::move(attributes)), batch, lookup.weights, lookup.counters)
                             : call(UnpooledLookup(std::move(attributes)), batch, lookup.weights, lookup.counters);
  }

  /// Names a matrix that holds these columns of the pooled outputs, side by side.
  void add_block(const Value& matrix, const std::vector<std::pair<LookupFeature, Shard>>& parts) {
    blocks_.push_back(matrix);
    combine_.start_output();
    for (const auto& [feature, shard] : parts)
      combine_.append(feature.output, feature.column + shard.first_column, shard.columns);
  }

  void set_unpooled(const LookupFeature& feature, const Value& rows, const Value& offsets) {
    outputs_[feature.output] = rows;
    outputs_[plan_.output_widths().size() + feature.output] = offsets;
  }

  /// A pooled feature that repeats is looked up once.
  void look_up_replicas(Index input, const std::vector<LookupFeature>& features) {
    LocalLookup lookup;
    std::map<Index, std::size_t> places;
    std::set<std::pair<Index, Index>> seen;
    for (const LookupFeature& feature : features) {
      if (plan_.is_pooled() && !seen.emplace(feature.table, feature.key).second) continue;
      const auto [place, is_new] = places.try_emplace(feature.table, lookup.tables.size());
      if (is_new) {
        lookup.tables.emplace_back(plan_.tables()[feature.table]).feature_names.clear();
        lookup.weights.push_back(operands_[plan_.table_operand(feature.table)]);
        if (feature.bad_ids != BadIds::throw_error) lookup.counters.push_back(counter_of(feature));
      }
      lookup.tables[place->second].feature_names.push_back(keys_of(input)[feature.key]);
    }
    if (!plan_.is_pooled()) {
      const Values outputs = record(lookup, keys_of(input), batch_of(input));
      for (std::size_t i = 0; i < features.size(); ++i)
        set_unpooled(features[i], outputs[i], outputs[features.size() + i]);
      return;
    }
    const Keys known = TableSet(lookup.tables).output_layout().keys();
    std::vector<std::string> names;
    std::vector<std::pair<LookupFeature, Shard>> parts;
    for (const LookupFeature& feature : features) {
      const EmbeddingBagConfig& table = plan_.tables()[feature.table];
      const std::string& key = keys_of(input)[feature.key];
      names.push_back(known.contains(key) ? key : text(key, '@', table.name));
      parts.emplace_back(feature, Shard{.columns = table.embedding_dim});
    }
    add_block(record(lookup, keys_of(input), batch_of(input), {{{"", std::move(names)}}}).front(), parts);
  }

  void look_up_shards(Index input, const std::vector<LookupFeature>& features) {
    // The ids travel without their weights, which may be trained and so unable to leave a batch ahead.
    Values batch = batch_of(input);
    Value weights = std::exchange(batch[JaggedSlot::weights], {});
    if (plan_.is_pooled() && batch[JaggedSlot::strides].type().present()) {
      const ExpandSamples expand{keys_of(input).size()};
      if (weights.type().present()) weights = call(expand, batch_of(input))[JaggedSlot::weights];
      batch = call(expand, batch);
    }
    Values counters;
    const DistributeIds distribute({std::string(plan_.module()), path_, keys_of(input), route(features, counters),
                                    plan_.output_widths(), plan_.is_pooled(), rank_, ranks_});
    const Values ids = call(distribute, batch, counters);
    const Values routing{ids[Ids::positions], ids[Ids::sent], ids[Ids::received], ids[Ids::id_counts]};
    if (weights.type().present()) weights = call(shuffle(distribute, {}), routing, weights).front();

    const Values looked_up =
        look_up_own_shards(distribute, features, {ids[Ids::values], weights, ids[Ids::offsets], {}, {}});
    std::set<ValueId> distinct;
    for (const LookupFeature& feature : features) distinct.insert(weight_of(feature).local);
    const Values tables = rewrite_.tensors({distinct.begin(), distinct.end()});
    if (plan_.is_pooled()) return collect_pooled(distribute, features, ids, looked_up.front(), tables);

    std::vector<Index> widths;
    widths.reserve(features.size());
    for (const LookupFeature& feature : features) widths.push_back(plan_.output_widths()[feature.output]);
    const Values own_rows(looked_up.begin(), looked_up.begin() + distribute.route_count(rank_));
    const Values rows = call(shuffle(distribute, std::move(widths)), routing, own_rows, tables);
    for (std::size_t i = 0; i < features.size(); ++i) set_unpooled(features[i], rows[i], ids[Ids::rest + i]);
  }

  std::vector<RoutedFeature> route(const std::vector<LookupFeature>& features, Values& counters) const {
    std::vector<RoutedFeature> routed;
    for (const LookupFeature& feature : features) {
      const TablePlacement& placement = *weight_of(feature).placement;
      const bool counts = feature.bad_ids != BadIds::throw_error && !feature.is_repeat;
      const bool is_row_wise = placement.type == ShardingType::row_wise;
      routed.push_back({feature.key, plan_.tables()[feature.table].name, placement.table.num_embeddings,
                        feature.bad_ids, counts, is_row_wise, is_row_wise && feature.reduction == Reduction::mean,
                        placement.shards, feature.output, feature.column});
      if (counts) counters.push_back(counter_of(feature));
    }
    return routed;
  }

  /// Of weights to the owners if there are no `widths`, and otherwise of rows from them.
  ShuffleRows shuffle(const DistributeIds& distribute, std::vector<Index> widths) const {
    ShuffleRows op{.to_owners = widths.empty(), .rank = rank_, .ranks = ranks_};
    for (const auto& [feature, shard] : distribute.routes()) {
      op.routes.push_back(widths.empty() ? ShuffledColumns{shard.rank}
                                         : ShuffledColumns{shard.rank, feature, shard.first_column, shard.columns});
    }
    op.widths = std::move(widths);
    return op;
  }

  Values look_up_own_shards(const DistributeIds& distribute, const std::vector<LookupFeature>& features,
                            const Values& batch) const {
    LocalLookup lookup;
    std::vector<std::string> keys;
    for (const auto& [number, shard] : distribute.routes()) {
      if (shard.rank != rank_) continue;
      const EmbeddingBagConfig& table = plan_.tables()[features[number].table];
      lookup.tables.push_back({.name = keys.emplace_back(text(number)),
                               .num_embeddings = shard.rows,
                               .embedding_dim = shard.columns,
                               .pooling = distribute.features()[number].needs_dividing ? Pooling::sum : table.pooling,
                               .data_type = table.data_type});
      lookup.weights.push_back(traced_tensor(rewrite_.backend(), weight_of(features[number]).local));
    }
    return record(lookup, keys, batch);
  }

  void collect_pooled(const DistributeIds& distribute, const std::vector<LookupFeature>& features, const Values& ids,
                      const Value& pooled, const Values& tables) {
    ExchangePooled exchange{.widths = std::vector<Index>(ranks_), .rank = rank_};
    std::vector<std::vector<Route>> routes(ranks_);
    for (const Route& route : distribute.routes()) {
      exchange.widths[route.shard.rank] += route.shard.columns;
      routes[route.shard.rank].push_back(route);
    }
    const Values matrices = call(exchange, ids[Ids::samples], pooled, tables);
    for (int owner = 0; owner < ranks_; ++owner) {
      std::vector<std::pair<LookupFeature, Shard>> parts;
      for (const Route& route : routes[owner]) parts.emplace_back(features[route.feature], route.shard);
      if (!parts.empty()) add_block(matrices[owner], parts);
    }
    for (Index output = 0; Ids::rest + output < std::ssize(ids); ++output) {
      if (ids[Ids::rest + output].type().present()) scales_.emplace_back(output, ids[Ids::rest + output]);
    }
  }

  Rewrite<B>& rewrite_;
  const std::map<ValueId, ShardedWeight>& weights_;
  int rank_;
  int ranks_;
  const LookupPlan& plan_;
  std::string path_;
  std::vector<ValueId> old_operands_;
  Values operands_;
  ColumnPlan combine_;  // From the pooled outputs to `blocks_`, to be run backwards.
  Values blocks_;
  std::vector<std::pair<Index, Value>> scales_;  // What to multiply some of the pooled outputs by.
  Values outputs_;
};

}  // namespace jagrec::detail
