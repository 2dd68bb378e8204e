#pragma once

#include <cstdint>
#include <initializer_list>
#include <string_view>
#include <utility>
#include <vector>

#include "jagrec/nn/table_module.hpp"
#include "jagrec/sparse/keyed_tensor.hpp"

namespace jagrec {

struct EmbeddingBagOptions {
  /// Whether each id's row is scaled by its weight. If so a batch must have weights; if not, they are ignored.
  bool is_weighted = false;
  /// A row's initial values follow from this, its table's name and its number alone.
  std::uint64_t seed = 0;
};

namespace detail {

struct BagCollectionConfig {
  static constexpr std::string_view module = "EmbeddingBagCollection";
  static constexpr std::string_view prefix = "embedding_bags.";
  TableSet tables;
  bool is_weighted = false;
  JAGREC_FIELDS(tables, is_weighted)
};

}  // namespace detail

/// Embedding tables, and the lookup that pools each bag of ids into one row. It is one node in a graph, however many
/// tables it has. Copies share their weights, and any number of threads may look up at once.
template <Backend B = Cpu>
class EmbeddingBagCollection : public detail::TableModule<detail::BagCollectionConfig, B> {
 public:
  EmbeddingBagCollection(std::initializer_list<EmbeddingBagConfig> tables)
      : EmbeddingBagCollection(std::vector<EmbeddingBagConfig>(tables)) {}

  /// Allocates and initialises the tables. Throws if one is empty, or two share a name.
  explicit EmbeddingBagCollection(std::vector<EmbeddingBagConfig> tables, const EmbeddingBagOptions& options = {},
                                  const B& backend = {})
      : EmbeddingBagCollection(deferred(std::move(tables), options, backend)) {
    this->allocate_tables(backend);
  }

  /// A collection that holds only shapes and a seed. It can be traced, given weights or passed to `materialize`, but
  /// not run. Any counts of bad ids are made on `backend`.
  static EmbeddingBagCollection deferred(std::vector<EmbeddingBagConfig> tables,
                                         const EmbeddingBagOptions& options = {}, const B& backend = {}) {
    return EmbeddingBagCollection(Config{detail::TableSet(std::move(tables), Config::module), options.is_weighted},
                                  options.seed, backend);
  }

  /// Pools the bags of each table's features, which are found among the keys by name; other keys are ignored. The
  /// result has a row for each sample, and `output_keys()`. Throws if a feature is missing.
  template <IdType Id>
  KeyedTensor<float, B> operator()(const KeyedJaggedTensor<Id, B>& ids) const {
    const detail::TableSet& tables = this->config().tables;
    const auto op = plan_.get([&](const detail::LookupPlan& plan) { return plan.inputs()[0].keys == ids.keys(); },
                              [&] { return detail::EmbeddingBagLookup({tables, {{ids.keys(), tables.size()}}}); });
    return pytree::traits<KeyedTensor<float, B>>::assemble(
        tables.output_layout(),
        detail::call_float(*op, detail::lookup_operands(ids, is_weighted(), Config::module), this->tensors()));
  }

  /// The tables, with their feature names filled in.
  const std::vector<EmbeddingBagConfig>& embedding_bag_configs() const { return this->config().tables.configs(); }
  bool is_weighted() const { return this->config().is_weighted; }

  /// Each table's features, in order. A feature that several tables look up is `feature@table` for each of them.
  const Keys& output_keys() const { return this->config().tables.output_layout().keys(); }

 private:
  using Config = detail::BagCollectionConfig;
  using detail::TableModule<Config, B>::TableModule;

  detail::PlanCache<detail::EmbeddingBagLookup> plan_;
};

template <Backend B>
struct pytree::traits<EmbeddingBagCollection<B>> : detail::TableModuleTraits<EmbeddingBagCollection<B>> {};

}  // namespace jagrec
