#pragma once

#include <algorithm>
#include <cmath>
#include <concepts>
#include <cstddef>
#include <functional>
#include <limits>
#include <map>
#include <numeric>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <tuple>
#include <utility>
#include <variant>
#include <vector>

#include "jagrec/dist/plan.hpp"
#include "jagrec/nn/table_module.hpp"
#include "jagrec/ops/update.hpp"

namespace jagrec {

struct PlannerOptions {
  /// For every table. By default the planner chooses for each.
  std::optional<ShardingType> type{};
  /// For some tables, by name or by the path of the weight. It overrides `type`.
  Dict<ShardingType> types{};
  /// The most bytes of weights and optimizer state that a rank may hold.
  Index memory_per_rank = std::numeric_limits<Index>::max();
  /// The rule that will train the model, for the size of its state.
  UpdateRule rule = Sgd{};
  /// Samples in one rank's batch.
  Index batch_size = 512;
  /// The mean length of each feature's bags, by the feature's name. Others count as 1.
  Dict<double> ids_per_bag{};
};

namespace detail {

inline constexpr std::string_view planner_name = "plan_sharding";

/// A weight that lookups read, with the features of every table that shares it.
struct PlannedTable {
  std::string path;
  EmbeddingBagConfig table;
  bool is_trained;
};

/// What the planner needs of a model.
struct ModelSizes {
  std::vector<PlannedTable> tables;
  std::vector<std::pair<TensorType, bool>> dense;  // With whether each is trained.
};

/// Calls `visit(path, config, weight)` for each table of each module.
template <class T, class Visit>
void for_each_table(const T& tree, const Path& path, const Visit& visit) {
  if constexpr (OptionalTree<T>) {
    if (tree) for_each_table(*tree, path, visit);
  } else if constexpr (Branch<T>) {
    const auto& context = pytree::traits<T>::context(tree);
    const Keys names = child_names_of<T>(context);
    for_each_child(tree, [&](Index i, const auto& child) {
      if constexpr (std::derived_from<pytree::traits<T>, TableModuleTraits<T>>) {
        if (i < context.tables.size()) visit(path.child(names, i).str(), context.tables[i], child);
      } else {
        for_each_table(child, path.child(names, i), visit);
      }
    });
  }
}

template <class Model>
ModelSizes sizes_of(const Model& model) {
  ModelSizes sizes;
  std::map<std::string, std::size_t> seen;
  for_each_table(model, {}, [&](const std::string& path, const EmbeddingBagConfig& table, const auto& weight) {
    const auto [entry, is_new] = seen.try_emplace(identity_of(weight), sizes.tables.size());
    if (is_new) return sizes.tables.push_back({path, table, is_trainable(weight)});
    std::vector<std::string>& features = sizes.tables[entry->second].table.feature_names;
    features.insert(features.end(), table.feature_names.begin(), table.feature_names.end());
  });
  for (const auto& [path, tensor] : state_dict(model)) {
    if (seen.try_emplace(identity_of(tensor)).second) sizes.dense.emplace_back(tensor.type(), is_trainable(tensor));
  }
  return sizes;
}

/// Greedy: takes the tables from the largest down, and gives each the first layout that fits, in order of preference.
class Planner {
 public:
  Planner(ModelSizes model, int ranks, PlannerOptions options)
      : model_(std::move(model)), ranks_(ranks), options_(std::move(options)) {
    if (ranks < 1 || options_.batch_size < 1) {
      fail(planner_name, "expected at least 1 rank and 1 sample, got ", ranks, " and ", options_.batch_size);
    }
    check_names();
    for (const auto& [type, is_trained] : model_.dense) dense_bytes_ += bytes_of(type, is_trained);
    for (const PlannedTable& table : model_.tables) {
      total_bytes_ += bytes_of(table, whole(table, 0));
      total_work_ += work_of(table);
    }
  }

  ShardingPlan plan() const {
    // Splitting every table evenly is the tightest packing, and the last resort.
    for (const bool splits_all : {false, true}) {
      const ShardingPlan plan = place_all(splits_all);
      const auto fullest = std::ranges::max_element(plan.bytes_per_rank);
      if (*fullest <= options_.memory_per_rank) return plan;
      if (!splits_all) continue;
      fail(planner_name, "nothing fits in ", options_.memory_per_rank, " bytes a rank: the tightest plan needs ",
           *fullest, " on rank ", fullest - plan.bytes_per_rank.begin(), " of ", ranks_, ", for ", total_bytes_,
           " bytes of tables in all and ", dense_bytes_, " of dense parameters on each");
    }
    return {};
  }

 private:
  struct Load {
    std::vector<Index> bytes;
    std::vector<double> work;
  };

  struct Layout {
    ShardingType type;
    Index column_blocks = 1;
  };

  /// Narrower rows than a cache line of floats are read no faster.
  static constexpr Index narrowest_shard = 16;

  void check_names() const {
    std::set<std::string> tables;
    std::set<std::string> features;
    for (const PlannedTable& table : model_.tables) {
      tables.insert({table.path, table.table.name});
      features.insert(table.table.feature_names.begin(), table.table.feature_names.end());
    }
    for (const std::string& name : options_.types.keys()) {
      if (!tables.contains(name)) fail(planner_name, "types: the model has no table \"", name, '"');
    }
    for (const auto& [name, length] : options_.ids_per_bag) {
      if (!features.contains(name)) fail(planner_name, "ids_per_bag: the model has no feature \"", name, '"');
      if (!std::isfinite(length) || length < 0) fail(planner_name, "ids_per_bag: expected 0 or more, got ", length);
    }
  }

  ShardingPlan place_all(bool splits_all) const {
    std::vector<std::size_t> order(model_.tables.size());
    std::iota(order.begin(), order.end(), std::size_t{0});
    std::ranges::stable_sort(order, std::greater(),
                             [&](std::size_t i) { return bytes_of(model_.tables[i], whole(model_.tables[i], 0)); });
    Load load{std::vector<Index>(ranks_, dense_bytes_), std::vector<double>(ranks_)};
    ShardingPlan plan{std::vector<TablePlacement>(order.size())};
    for (const std::size_t i : order) {
      const PlannedTable& table = model_.tables[i];
      for (const Layout& layout : candidates(table, splits_all)) {
        plan.tables[i] = {table.path, table.table, layout.type, lay_out(table, layout, load)};
        if (std::ranges::all_of(plan.tables[i].shards, [&](const Shard& shard) { return fits(table, shard, load); }))
          break;
      }
      for (const Shard& shard : plan.tables[i].shards) {
        load.bytes[shard.rank] += bytes_of(table, shard);
        load.work[shard.rank] += work_of(table) / static_cast<double>(plan.tables[i].shards.size());
      }
    }
    plan.bytes_per_rank = load.bytes;
    return plan;
  }

  std::vector<Layout> candidates(const PlannedTable& planned, bool splits_all) const {
    using enum ShardingType;
    const EmbeddingBagConfig& table = planned.table;
    for (const std::string& name : {planned.path, table.name}) {
      if (options_.types.contains(name)) return {requested(planned, options_.types[name])};
    }
    if (options_.type) return {requested(planned, *options_.type)};
    if (splits_all) return {{row_wise}};

    // Summing a replica's gradient moves less than exchanging its pooled rows would.
    const auto bags = static_cast<double>(table.feature_names.size()) * static_cast<double>(options_.batch_size);
    if (static_cast<double>(table.num_embeddings) <= bags) return {{replicated}, {table_wise}, {row_wise}};
    const Layout split = cheapest_split(planned);
    const bool is_over_its_share =
        bytes_of(planned, whole(planned, 0)) > total_bytes_ / ranks_ || work_of(planned) * ranks_ > total_work_;
    if (is_over_its_share) return {split, {row_wise}};
    return {{table_wise}, split, {row_wise}};
  }

  /// By the bytes that travel for a sample in a step. A bag costs a length, a pooled row and a gradient for each block
  /// of rows that it has an id in. Every block of columns receives every length and id, and returns its part of a row.
  Layout cheapest_split(const PlannedTable& planned) const {
    const Index blocks = std::min<Index>(planned.table.embedding_dim / narrowest_shard, ranks_);
    if (blocks < 2 || !obstacle_to_columns(planned).empty()) return {ShardingType::row_wise};
    constexpr double word = sizeof(Index);
    const auto row_and_gradient = static_cast<double>(2 * planned.table.embedding_dim * sizeof(float));
    double by_rows = 0;
    double by_columns = 0;
    for (const std::string& feature : planned.table.feature_names) {
      // Rows save little if its bags have one id, and cost several times as much if they have more.
      if (!options_.ids_per_bag.contains(feature)) return {ShardingType::column_wise, blocks};
      const double ids = ids_per_bag(feature);
      by_rows += ids * word + blocks_of_rows_met(ids) * (word + row_and_gradient);
      by_columns += static_cast<double>(blocks) * (ids + 1) * word + row_and_gradient;
    }
    if (by_rows <= by_columns) return {ShardingType::row_wise};
    return {ShardingType::column_wise, blocks};
  }

  /// On average, by a bag of so many uniform ids.
  double blocks_of_rows_met(double ids) const { return std::min(ids, ranks_ * (1 - std::pow(1 - 1.0 / ranks_, ids))); }

  /// Empty if there is none.
  std::string_view obstacle_to_columns(const PlannedTable& table) const {
    if (is_quantized(table.table.data_type)) return "a quantized row shares one scale";
    const bool shares_state = table.is_trained && std::holds_alternative<RowWiseAdagrad>(options_.rule);
    return shares_state ? "RowWiseAdagrad needs whole rows" : "";
  }

  Layout requested(const PlannedTable& table, ShardingType type) const {
    if (!is_named(type)) fail(planner_name, "expected one of the named sharding types, got ", type);
    if (type != ShardingType::column_wise) return {type};
    if (!obstacle_to_columns(table).empty()) {
      fail(planner_name, "table \"", table.table.name, "\" cannot be column_wise: ", obstacle_to_columns(table));
    }
    return {type, std::min<Index>(table.table.embedding_dim, ranks_)};
  }

  std::vector<Shard> lay_out(const PlannedTable& table, const Layout& layout, const Load& load) const {
    if (layout.type == ShardingType::table_wise || layout.type == ShardingType::column_wise) {
      return deal_columns(table, layout.column_blocks, load);
    }
    const Index rows = table.table.num_embeddings;
    const Index block = (rows + ranks_ - 1) / ranks_;  // Equal blocks, so that an id finds its rank by one division.
    std::vector<Shard> shards;
    for (int rank = 0; rank < ranks_; ++rank) {
      Shard shard = whole(table, rank);
      if (layout.type == ShardingType::row_wise) {
        shard.first_row = rank * block;
        shard.rows = std::min(block, rows - shard.first_row);
      }
      if (shard.rows > 0) shards.push_back(shard);
    }
    return shards;
  }

  /// To the least busy ranks that have room, or else the emptiest.
  std::vector<Shard> deal_columns(const PlannedTable& table, Index blocks, const Load& load) const {
    const Index columns = table.table.embedding_dim;
    const auto block_on = [&](int rank, Index i) {
      return Shard{rank, 0, table.table.num_embeddings, i * (columns / blocks) + std::min(i, columns % blocks),
                   columns / blocks + (i < columns % blocks ? 1 : 0)};
    };
    std::vector<int> owners(ranks_);
    std::iota(owners.begin(), owners.end(), 0);
    std::ranges::stable_sort(owners, {}, [&](int rank) {
      const bool has_room = fits(table, block_on(rank, 0), load);
      return std::tuple(!has_room, has_room ? load.work[rank] : 0, load.bytes[rank]);
    });
    std::sort(owners.begin(), owners.begin() + blocks);
    std::vector<Shard> shards(blocks);
    for (Index i = 0; i < blocks; ++i) shards[i] = block_on(owners[i], i);
    return shards;
  }

  bool fits(const PlannedTable& table, const Shard& shard, const Load& load) const {
    return bytes_of(table, shard) <= options_.memory_per_rank - load.bytes[shard.rank];
  }

  static Shard whole(const PlannedTable& table, int rank) {
    return {rank, 0, table.table.num_embeddings, 0, table.table.embedding_dim};
  }

  Index bytes_of(const TensorType& type, bool is_trained) const {
    Index bytes = type.bytes();
    for (const Shape& state : state_shapes(is_trained ? options_.rule : Sgd{}, type.shape)) {
      bytes += TensorType{DType::float32, state}.bytes();
    }
    return bytes;
  }

  Index bytes_of(const PlannedTable& table, const Shard& shard) const {
    return bytes_of(storage_type(table.table.data_type, shard.rows, shard.columns), table.is_trained);
  }

  double ids_per_bag(const std::string& feature) const {
    return options_.ids_per_bag.contains(feature) ? options_.ids_per_bag[feature] : 1;
  }

  /// In one sample.
  double ids_of(const PlannedTable& table) const {
    double ids = 0;
    for (const std::string& feature : table.table.feature_names) ids += ids_per_bag(feature);
    return ids;
  }

  /// Numbers read for one sample.
  double work_of(const PlannedTable& table) const {
    return ids_of(table) * static_cast<double>(table.table.embedding_dim);
  }

  ModelSizes model_;
  int ranks_;
  PlannerOptions options_;
  Index dense_bytes_ = 0;
  Index total_bytes_ = 0;
  double total_work_ = 0;
};

}  // namespace detail

/// Places a model's tables on `ranks` ranks, from their sizes alone, so a deferred model will do. A table with no more
/// rows than a batch has bags for it is replicated. One with more than a rank's share of the memory or of the lookups
/// is split. The rest go whole to the least busy rank. Throws if nothing fits, or the options name what the model
/// lacks.
template <class Model>
ShardingPlan plan_sharding(const Model& model, int ranks, const PlannerOptions& options = {}) {
  return detail::Planner(detail::sizes_of(model), ranks, options).plan();
}

}  // namespace jagrec
