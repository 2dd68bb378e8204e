#pragma once

#include <cstdint>
#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>
#include <tuple>
#include <utility>
#include <vector>

#include "jagrec/nn/table_module.hpp"

namespace jagrec {

/// One table of an EmbeddingCollection. The members are those of EmbeddingBagConfig, without the pooling.
struct EmbeddingConfig {
  std::string name{};
  Index num_embeddings = 0;
  Index embedding_dim = 0;
  std::vector<std::string> feature_names{};
  DataType data_type = DataType::fp32;
  BadIds bad_ids = BadIds::throw_error;
  std::optional<float> weight_init_min{};
  std::optional<float> weight_init_max{};
};

struct EmbeddingOptions {
  /// A row's initial values follow from this, its table's name and its number alone.
  std::uint64_t seed = 0;
};

namespace detail {

struct UnpooledCollectionConfig {
  static constexpr std::string_view module = "EmbeddingCollection";
  static constexpr std::string_view prefix = "embeddings.";
  TableSet tables;
  JAGREC_FIELDS(tables)
};

/// Between EmbeddingConfig and EmbeddingBagConfig, either way.
template <class To, class From>
std::vector<To> convert_configs(const std::vector<From>& tables) {
  std::vector<To> configs;
  configs.reserve(tables.size());
  for (const From& table : tables) {
    configs.push_back({.name = table.name,
                       .num_embeddings = table.num_embeddings,
                       .embedding_dim = table.embedding_dim,
                       .feature_names = table.feature_names,
                       .data_type = table.data_type,
                       .bad_ids = table.bad_ids,
                       .weight_init_min = table.weight_init_min,
                       .weight_init_max = table.weight_init_max});
  }
  return configs;
}

}  // namespace detail

/// Embedding tables, and the lookup that gives each id its row, unpooled, as sequence models need. The tables' widths
/// may differ. It is one node in a graph. Copies share their weights, and any number of threads may look up at once.
template <Backend B = Cpu>
class EmbeddingCollection : public detail::TableModule<detail::UnpooledCollectionConfig, B> {
 public:
  static constexpr std::string_view leaf_name = "jagrec.EmbeddingCollection";
  template <IdType Id>
  using LeafArguments = std::tuple<KeyedJaggedTensor<Id, B>>;

  EmbeddingCollection(std::initializer_list<EmbeddingConfig> tables)
      : EmbeddingCollection(std::vector<EmbeddingConfig>(tables)) {}

  /// Allocates and initialises the tables. Throws if one is empty, or two share a name.
  explicit EmbeddingCollection(const std::vector<EmbeddingConfig>& tables, const EmbeddingOptions& options = {},
                               const B& backend = {})
      : EmbeddingCollection(deferred(tables, options, backend)) {
    this->allocate_tables(backend);
  }

  /// A collection that holds only shapes and a seed. See EmbeddingBagCollection::deferred.
  static EmbeddingCollection deferred(const std::vector<EmbeddingConfig>& tables, const EmbeddingOptions& options = {},
                                      const B& backend = {}) {
    auto configs = detail::convert_configs<EmbeddingBagConfig>(tables);
    return EmbeddingCollection(Config{detail::TableSet(std::move(configs), Config::module)}, options.seed, backend);
  }

  /// For each of `output_keys()`, that feature's bags with each id replaced by its row. Weights are ignored. For a
  /// variable batch they are the stored bags: look up `ids.expand()` to get one for each sample.
  template <IdType Id>
  Dict<JaggedTensor<float, B>> operator()(const KeyedJaggedTensor<Id, B>& ids) const {
    return as_leaf(*this, std::tie(ids), [&] { return look_up(ids); });
  }

  /// Fails to compile, and says how to move the ids.
  template <IdType Id, Backend Other>
    requires(!std::same_as<Other, B>)
  Dict<JaggedTensor<float, B>> operator()(const KeyedJaggedTensor<Id, Other>& ids) const {
    return (*this)(KeyedJaggedTensor<Id, B>(ids));
  }

  /// The tables, with their feature names filled in.
  std::vector<EmbeddingConfig> embedding_configs() const {
    return detail::convert_configs<EmbeddingConfig>(this->config().tables.configs());
  }

  /// Each table's features, in order. A feature that several tables look up is `feature@table` for each of them.
  const Keys& output_keys() const { return this->config().tables.output_layout().keys(); }

 private:
  using Config = detail::UnpooledCollectionConfig;
  using detail::TableModule<Config, B>::TableModule;

  template <IdType Id>
  Dict<JaggedTensor<float, B>> look_up(const KeyedJaggedTensor<Id, B>& ids) const {
    const detail::TableSet& tables = this->config().tables;
    const auto op = plan_.get([&](const detail::LookupPlan& plan) { return plan.inputs()[0].keys == ids.keys(); },
                              [&] { return detail::UnpooledLookup({tables, {{ids.keys(), tables.size()}}}); });
    const auto outputs =
        call(*op, detail::lookup_operands(ids, /*is_weighted=*/false, Config::module), this->tensors());
    std::vector<JaggedTensor<float, B>> features;
    for (Index i = 0, count = output_keys().size(); i < count; ++i) {
      features.push_back(detail::JaggedAccess::make<JaggedTensor<float, B>>(detail::JaggedParts<float, B>{
          .values = outputs[i].template as<float>(), .offsets = outputs[count + i].template as<Index>()}));
    }
    return {output_keys(), std::move(features)};
  }

  detail::PlanCache<detail::UnpooledLookup> plan_;
};

template <Backend B>
struct pytree::traits<EmbeddingCollection<B>> : detail::TableModuleTraits<EmbeddingCollection<B>> {};

template <Backend B>
struct detail::LeafTraits<EmbeddingCollection<B>> : TableLeafTraits<EmbeddingCollection<B>> {};

}  // namespace jagrec
