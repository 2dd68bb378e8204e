#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <tuple>
#include <utility>
#include <vector>

#include "jagrec/nn/table_module.hpp"

namespace jagrec {

struct PooledEmbeddingArchConfig {
  /// These look up in the first batch, whose weights are ignored.
  std::vector<EmbeddingBagConfig> tables{};
  /// These look up in the second batch, and scale each row by its id's weight.
  std::vector<EmbeddingBagConfig> weighted_tables{};
  /// The outputs. A feature may be in several groups or in none, and is `feature@table` if several tables have it.
  std::vector<KeyGroup> groups{};
  /// A row's initial values follow from this, its table's name and its number alone.
  std::uint64_t seed = 0;
};

namespace detail {

struct GroupedTablesConfig {
  static constexpr std::string_view module = "PooledEmbeddingArch";
  static constexpr std::string_view prefix = "embedding_modules.";
  TableSet tables;
  Index weighted_count = 0;  // The last tables.
  KeyGroups groups;
  JAGREC_FIELDS(tables, weighted_count, groups)
};

}  // namespace detail

/// An unweighted and a weighted EmbeddingBagCollection and a KTRegroupAsDict in one: each bag is pooled straight into
/// its group's matrix. It is one node in a graph. Copies share their weights, and threads may look up at once.
template <Backend B = Cpu>
class PooledEmbeddingArch : public detail::TableModule<detail::GroupedTablesConfig, B> {
 public:
  static constexpr std::string_view leaf_name = "jagrec.PooledEmbeddingArch";
  template <IdType Id>
  using LeafArguments = std::tuple<KeyedJaggedTensor<Id, B>, KeyedJaggedTensor<Id, B>>;

  /// Allocates and initialises the tables. Throws if tables or groups share a name, or no table has a group's feature.
  explicit PooledEmbeddingArch(const PooledEmbeddingArchConfig& config, const B& backend = {})
      : PooledEmbeddingArch(deferred(config, backend)) {
    this->allocate_tables(backend);
  }

  /// A module that holds only shapes and a seed. See EmbeddingBagCollection::deferred.
  static PooledEmbeddingArch deferred(const PooledEmbeddingArchConfig& config, const B& backend = {}) {
    std::vector<EmbeddingBagConfig> all = config.tables;
    all.insert(all.end(), config.weighted_tables.begin(), config.weighted_tables.end());
    detail::TableSet tables(std::move(all), Config::module);
    for (const KeyGroup& group : config.groups) {
      for (const std::string& feature : group.keys) tables.output_layout().keys().index_of(feature, Config::module);
    }
    return PooledEmbeddingArch(
        Config{std::move(tables), std::ssize(config.weighted_tables), detail::KeyGroups(config.groups, Config::module)},
        config.seed, backend);
  }

  /// A matrix for each group, with a row for each sample. Either batch may be variable, and one that no table looks up
  /// in is ignored. Throws if a group's feature is missing, or the batches differ in size.
  template <IdType Id, IdType WeightedId>
  Dict<Tensor<float, B>> operator()(const KeyedJaggedTensor<Id, B>& ids,
                                    const KeyedJaggedTensor<WeightedId, B>& weighted_ids) const {
    const Config& config = this->config();
    const auto op = plan_.get(
        [&](const detail::LookupPlan& plan) {
          return plan.inputs()[0].keys == ids.keys() && plan.inputs()[1].keys == weighted_ids.keys();
        },
        [&] {
          return detail::GroupedLookup({config.tables,
                                        {{ids.keys(), config.tables.size() - config.weighted_count},
                                         {weighted_ids.keys(), config.weighted_count}},
                                        groups()});
        });
    return as_leaf(*this, std::tie(ids, weighted_ids), [&] {
      return config.groups.template name<float>(
          call(*op, detail::lookup_operands(ids, /*is_weighted=*/false, Config::module),
               detail::lookup_operands(weighted_ids, config.weighted_count > 0, Config::module), this->tensors()));
    });
  }

  /// For a module whose tables are all unweighted, or all weighted.
  template <IdType Id>
  Dict<Tensor<float, B>> operator()(const KeyedJaggedTensor<Id, B>& ids) const {
    if (const Index weighted = this->config().weighted_count; weighted > 0 && weighted < std::ssize(tables())) {
      detail::fail(Config::module, "expected an unweighted and a weighted batch, got one");
    }
    return (*this)(ids, ids);
  }

  /// The unweighted tables and then the weighted ones, with their feature names filled in.
  const std::vector<EmbeddingBagConfig>& tables() const { return this->config().tables.configs(); }
  const std::vector<KeyGroup>& groups() const { return this->config().groups.attributes(); }

 private:
  using Config = detail::GroupedTablesConfig;
  using detail::TableModule<Config, B>::TableModule;

  detail::PlanCache<detail::GroupedLookup> plan_;
};

template <Backend B>
struct pytree::traits<PooledEmbeddingArch<B>> : detail::TableModuleTraits<PooledEmbeddingArch<B>> {};

template <Backend B>
struct detail::LeafTraits<PooledEmbeddingArch<B>> : TableLeafTraits<PooledEmbeddingArch<B>> {};

}  // namespace jagrec
