#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "jagrec/core/plan_cache.hpp"
#include "jagrec/cpu/embedding_bag.hpp"
#include "jagrec/nn/initialize.hpp"
#include "jagrec/ops/embedding_bag.hpp"
#include "jagrec/sparse/keyed_jagged_tensor.hpp"
#include "jagrec/sparse/keyed_tensor.hpp"

namespace jagrec {

struct EmbeddingBagOptions {
  /// Whether each id's row is scaled by its weight. If so a batch must have weights; if not, they are ignored.
  bool is_weighted = false;
  /// A row's initial values follow from this, its table's name and its number alone.
  std::uint64_t seed = 0;
  JAGREC_FIELDS(is_weighted, seed)
};

namespace detail {

struct CollectionConfig {
  TableSet tables;
  EmbeddingBagOptions options;
  JAGREC_FIELDS(tables, options)
};

}  // namespace detail

/// Embedding tables, and the lookup that pools each bag of ids into one row. It is one node in a graph, however many
/// tables it has. Copies share their weights, and any number of threads may look up at once.
template <Backend B = Cpu>
class EmbeddingBagCollection {
 public:
  EmbeddingBagCollection(std::initializer_list<EmbeddingBagConfig> tables)
      : EmbeddingBagCollection(std::vector<EmbeddingBagConfig>(tables)) {}

  /// Allocates and initialises the tables. Throws if one is empty, or two share a name.
  explicit EmbeddingBagCollection(std::vector<EmbeddingBagConfig> tables, const EmbeddingBagOptions& options = {},
                                  const B& backend = {})
      : EmbeddingBagCollection(deferred(std::move(tables), options)) {
    for (AnyTensor<B>& weight : weights_) weight = detail::materialize_tensor(weight, backend);
  }

  /// A collection that holds only shapes and a seed. It can be traced, given weights or passed to `materialize`, but
  /// not run.
  static EmbeddingBagCollection deferred(std::vector<EmbeddingBagConfig> tables,
                                         const EmbeddingBagOptions& options = {}) {
    detail::CollectionConfig config{detail::TableSet(std::move(tables)), options};
    std::vector<AnyTensor<B>> weights;
    for (const EmbeddingBagConfig& table : config.tables.configs()) {
      const auto [low, high] = detail::initial_range(table);
      weights.push_back(
          detail::deferred_tensor<B>(type_of(table), {detail::RandomStream(options.seed).fork(table.name), low, high}));
    }
    return {config, std::move(weights)};
  }

  /// Pools the bags of each table's features, which are found among the keys by name; other keys are ignored. The
  /// result has a row for each sample, and `output_keys()`. Throws if a feature is missing or an id is out of range.
  template <IdType Id>
  KeyedTensor<float, B> operator()(const KeyedJaggedTensor<Id, B>& ids) const {
    const auto op = plan_.get([&](const detail::PooledLookup& plan) { return plan.keys() == ids.keys(); },
                              [&] { return detail::PooledLookup({ids.keys(), config_.tables}); });
    const auto& bags = detail::JaggedAccess::parts(ids);
    const AnyTensor<B> none;
    const AnyTensor<B>& scales = is_weighted() ? bags.required_weights(name) : none;
    return pytree::traits<KeyedTensor<float, B>>::assemble(
        config_.tables.output_layout(),
        detail::call_float(*op, bags.values, scales, bags.offsets, bags.strides, bags.inverse, weights_));
  }

  /// The tables, with their feature names filled in.
  const std::vector<EmbeddingBagConfig>& embedding_bag_configs() const { return config_.tables.configs(); }
  bool is_weighted() const { return config_.options.is_weighted; }

  /// Each table's features, in order. A feature that several tables look up is `feature@table` for each of them.
  const Keys& output_keys() const { return config_.tables.output_layout().keys(); }

  /// A table's rows.
  const AnyTensor<B>& weight(std::string_view table) const {
    return weights_[config_.tables.names().index_of(table, name)];
  }

  /// Makes `weight` itself this table's, so one tensor may serve several tables. Earlier copies, traces and pipelines
  /// keep the old one. Throws if its type is not the table's.
  void set_weight(std::string_view table, const AnyTensor<B>& weight) {
    const Index position = config_.tables.names().index_of(table, name);
    check_weight(embedding_bag_configs()[position], weight);
    weights_[position] = weight.contiguous();
  }

 private:
  friend pytree::traits<EmbeddingBagCollection>;
  static constexpr std::string_view name = "EmbeddingBagCollection";

  EmbeddingBagCollection(detail::CollectionConfig config, std::vector<AnyTensor<B>> weights)
      : config_(std::move(config)), weights_(std::move(weights)) {
    if (weights_.size() != embedding_bag_configs().size()) {
      detail::fail(name, "expected weights for ", embedding_bag_configs().size(), " tables, got ", weights_.size());
    }
    for (std::size_t i = 0; i < weights_.size(); ++i) check_weight(embedding_bag_configs()[i], weights_[i]);
  }

  static TensorType type_of(const EmbeddingBagConfig& table) {
    return {DType::float32, {table.num_embeddings, table.embedding_dim}};
  }

  static void check_weight(const EmbeddingBagConfig& table, const AnyTensor<B>& weight) {
    if (weight.type() != type_of(table)) {
      detail::fail(name, "table \"", table.name, "\": expected a weight of ", type_of(table), ", got ", weight.type());
    }
  }

  detail::CollectionConfig config_;
  std::vector<AnyTensor<B>> weights_;
  detail::PlanCache<detail::PooledLookup> plan_;
};

template <Backend B>
struct pytree::traits<EmbeddingBagCollection<B>> {
  using Collection = EmbeddingBagCollection<B>;

  static constexpr std::string_view name = Collection::name;
  static const detail::CollectionConfig& context(const Collection& collection) { return collection.config_; }
  static const std::vector<AnyTensor<B>>& children(const Collection& collection) { return collection.weights_; }

  static Keys child_names(const detail::CollectionConfig& config) {
    std::vector<std::string> names;
    for (const std::string& table : config.tables.names())
      names.push_back(detail::text("embedding_bags.", table, ".weight"));
    return {std::move(names)};
  }

  static Collection assemble(const detail::CollectionConfig& config, std::vector<AnyTensor<B>> weights) {
    return {config, std::move(weights)};
  }
};

}  // namespace jagrec
