#pragma once

#include <cstddef>
#include <map>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "jagrec/dist/combine_columns.hpp"
#include "jagrec/dist/distribute_ids.hpp"
#include "jagrec/dist/exchange_pooled.hpp"
#include "jagrec/dist/shuffle_rows.hpp"
#include "jagrec/passes/lookup_node.hpp"

namespace jagrec::detail {

/// A table's weight in a graph that is being sharded.
struct ShardedWeight {
  const TablePlacement* placement;
  ValueId local;  // This rank's shard, which may have no rows.
};

/// Rewrites one lookup as input distribution, lookups in this rank's shards, and output distribution. Features whose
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
  using Parts = std::vector<std::pair<LookupFeature, Shard>>;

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
    const Values blocks = std::exchange(blocks_, {});
    // One matrix may be the only output as it stands.
    if (combine_.blocks.size() == 1 && combine_.input_widths == combine_.output_widths) {
      outputs_[0] = blocks.front();
      return;
    }
    const Values combined = call(CombineColumns(inverse_plan(combine_)), blocks);
    for (std::size_t i = 0; i < combined.size(); ++i) {
      if (combine_.input_widths[i] == plan_.output_widths()[i]) outputs_[i] = combined[i];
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
  void add_block(const Value& matrix, const Parts& parts) {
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
    Parts parts;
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
    const Value weights = std::exchange(batch[JaggedSlot::weights], {});
    Values counters;
    std::vector<RoutedFeature> routed = route(features, batch[JaggedSlot::inverse].type().present(), counters);
    const DistributeIds distribute(
        {std::string(plan_.module()), path_, keys_of(input), std::move(routed), plan_.is_pooled(), rank_, ranks_});
    const Routes& routes = distribute.routes();
    const Values ids = call(distribute, batch, counters);
    const Values routing{ids[Ids::positions], ids[Ids::sent], ids[Ids::received], ids[Ids::id_counts]};
    Values own_weights(routes.batch_count(rank_));
    if (weights.type().present()) own_weights = call(shuffle_weights(routes), routing, weights);

    Values own_rows;
    for (Index i = 0; i < routes.batch_count(rank_); ++i) {
      const Values looked_up = look_up_own_shards(distribute, features, routes.in_batch(rank_, i),
                                                  {ids[Ids::values(i)], own_weights[i], ids[Ids::offsets(i)], {}, {}});
      const Index matrices = plan_.is_pooled() ? 1 : std::ssize(routes.to(rank_));
      own_rows.insert(own_rows.end(), looked_up.begin(), looked_up.begin() + matrices);
    }
    std::set<ValueId> distinct;
    for (const LookupFeature& feature : features) distinct.insert(weight_of(feature).local);
    const Values tables = rewrite_.tensors({distinct.begin(), distinct.end()});
    if (plan_.is_pooled()) return collect_pooled(distribute, features, ids, own_rows, tables);

    const Values rows = call(shuffle_unpooled(routes, features), routing, own_rows, tables);
    for (Index i = 0; i < std::ssize(features); ++i) set_unpooled(features[i], rows[i], ids[Ids::own_offsets(i)]);
  }

  std::vector<RoutedFeature> route(const std::vector<LookupFeature>& features, bool is_deduplicated,
                                   Values& counters) const {
    std::vector<RoutedFeature> routed;
    for (const LookupFeature& feature : features) {
      const TablePlacement& placement = *weight_of(feature).placement;
      const bool counts = feature.bad_ids != BadIds::throw_error && !feature.is_repeat;
      const bool is_row_wise = placement.type == ShardingType::row_wise;
      const bool is_listed = plan_.is_pooled() && (is_row_wise || is_deduplicated);
      routed.push_back({feature.key, plan_.tables()[feature.table].name, placement.table.num_embeddings,
                        feature.bad_ids, counts, is_row_wise, is_listed,
                        is_row_wise && feature.reduction == Reduction::mean, placement.shards});
      if (counts) counters.push_back(counter_of(feature));
    }
    return routed;
  }

  /// To the owners, which get a vector for each of their batches.
  ShuffleRows shuffle_weights(const Routes& routes) const {
    ShuffleRows op{.to_owners = true, .rank = rank_, .ranks = ranks_};
    for (const Route& route : routes.all()) op.routes.push_back({route.shard.rank});
    for (Index i = 0; i < routes.batch_count(rank_); ++i)
      op.route_counts.push_back(std::ssize(routes.in_batch(rank_, i)));
    return op;
  }

  /// From the owners, which have a matrix for each route.
  ShuffleRows shuffle_unpooled(const Routes& routes, const std::vector<LookupFeature>& features) const {
    ShuffleRows op{.to_owners = false, .rank = rank_, .ranks = ranks_};
    for (const Route& route : routes.all())
      op.routes.push_back({route.shard.rank, route.feature, route.shard.first_column, route.shard.columns});
    for (const LookupFeature& feature : features) op.widths.push_back(feature.width);
    op.route_counts.assign(routes.to(rank_).size(), 1);
    return op;
  }

  /// `batch` has a key for each of `routes`.
  Values look_up_own_shards(const DistributeIds& distribute, const std::vector<LookupFeature>& features,
                            std::span<const Route> routes, const Values& batch) const {
    LocalLookup lookup;
    std::vector<std::string> keys;
    for (const Route& route : routes) {
      const EmbeddingBagConfig& table = plan_.tables()[features[route.feature].table];
      const bool needs_dividing = distribute.features()[route.feature].needs_dividing;
      lookup.tables.push_back({.name = keys.emplace_back(text(route.feature)),
                               .num_embeddings = route.shard.rows,
                               .embedding_dim = route.shard.columns,
                               .pooling = needs_dividing ? Pooling::sum : table.pooling,
                               .data_type = table.data_type});
      lookup.weights.push_back(traced_tensor(rewrite_.backend(), weight_of(features[route.feature]).local));
    }
    return record(lookup, keys, batch);
  }

  void collect_pooled(const DistributeIds& distribute, const std::vector<LookupFeature>& features, const Values& ids,
                      const Values& pooled, const Values& tables) {
    const Routes& routes = distribute.routes();
    std::vector<Parts> parts(ranks_);  // Of each matrix that comes here.
    for (int owner = 0; owner < ranks_; ++owner) {
      for (const Route& route : routes.unlisted_to(owner))
        parts[owner].emplace_back(features[route.feature], route.shard);
    }
    if (routes.listed_width() > 0) parts.emplace_back();
    for (Index i = 0; i < std::ssize(features); ++i) {
      if (distribute.features()[i].is_listed)
        parts.back().emplace_back(features[i], Shard{.columns = features[i].width});
    }
    ExchangePooled exchange{.rank = rank_, .ranks = ranks_};
    for (const Parts& of_matrix : parts) {
      Index& width = exchange.sender_widths.emplace_back();
      for (const auto& [feature, shard] : of_matrix) width += shard.columns;
    }
    for (const Value& matrix : pooled) exchange.owner_widths.push_back(matrix.type().shape[1]);
    const Values routing(ids.begin() + Ids::sizes, ids.begin() + Ids::positions);
    const Values matrices = call(exchange, routing, pooled, tables);
    for (std::size_t i = 0; i < parts.size(); ++i) {
      if (!parts[i].empty()) add_block(matrices[i], parts[i]);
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
  Values outputs_;
};

}  // namespace jagrec::detail
