#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <string>
#include <string_view>
#include <tuple>
#include <utility>
#include <vector>

#include "jagrec/nn/table_metadata.hpp"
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

/// TorchRec's schema, and where they are needed two fields that it ignores: the policies of tables that are lenient to
/// bad ids, and the types of tables that are not stored as they are declared.
inline Attribute describe_bags(std::string_view name, const BagCollectionConfig& config, const std::string& device) {
  std::vector<TorchRecTable> tables;
  std::vector<BadIds> policies;
  std::vector<std::string> stored_as;
  for (const EmbeddingBagConfig& table : config.tables.configs()) {
    tables.push_back(to_torchrec(table));
    policies.push_back(table.bad_ids);
    stored_as.push_back(torchrec_name(table.data_type));
  }
  const Attribute fields = make_record({"tables", "is_weighted", "device"},
                                       {to_attribute(tables), Attribute(config.is_weighted), Attribute(device)});
  const bool is_strict = std::ranges::count(policies, BadIds::throw_error) == std::ssize(policies);
  const Attribute metadata =
      make_metadata(name, is_strict ? fields : with_field(fields, "bad_ids", to_attribute(policies)));
  const bool is_as_declared = std::ranges::equal(stored_as, tables, {}, {}, &TorchRecTable::data_type);
  return is_as_declared ? metadata : with_field(metadata, "stored_as", to_attribute(stored_as));
}

/// The list that `record` has in `field`, which has an item for each table, or else `usual`.
template <class T>
std::vector<T> one_for_each_table(const Attribute& record, std::string_view field, std::string_view items,
                                  std::vector<T> usual) {
  if (!record.record().contains(field)) return usual;
  auto given = from_attribute<std::vector<T>>(record[field]);
  if (given.size() != usual.size()) fail(field, "expected ", usual.size(), ' ', items, ", got ", given.size());
  return given;
}

/// The inverse of `describe_bags`.
inline BagCollectionConfig rebuild_bags(std::string_view name, const Attribute& metadata) {
  const Attribute& fields = metadata_fields(name, metadata);
  const auto described = from_attribute<std::vector<TorchRecTable>>(fields["tables"]);
  std::vector<std::string> declared(described.size());
  std::ranges::transform(described, declared.begin(), &TorchRecTable::data_type);
  const auto stored_as = one_for_each_table(metadata, "stored_as", "types", std::move(declared));
  const auto policies =
      one_for_each_table(fields, "bad_ids", "policies", std::vector(described.size(), BadIds::throw_error));
  std::vector<EmbeddingBagConfig> tables;
  for (std::size_t i = 0; i < described.size(); ++i) {
    tables.push_back(from_torchrec(described[i], stored_as[i]));
    tables.back().bad_ids = policies[i];
  }
  return {TableSet(std::move(tables), BagCollectionConfig::module), fields["is_weighted"].boolean()};
}

/// What torch calls the place of these weights. It says "meta" of tensors without elements.
template <Backend B>
std::string torch_device(const std::vector<AnyTensor<B>>& weights) {
  if (!Eager<B> || (!weights.empty() && weights.front().is_deferred())) return "meta";
  if constexpr (Queued<B>) return text("cuda:", weights.empty() ? 0 : weights.front().backend().device());
  return "cpu";
}

}  // namespace detail

/// Embedding tables, and the lookup that pools each bag of ids into one row. It is one node in a graph, however many
/// tables it has. Copies share their weights, and any number of threads may look up at once.
template <Backend B = Cpu>
class EmbeddingBagCollection : public detail::TableModule<detail::BagCollectionConfig, B> {
 public:
  static constexpr std::string_view leaf_name = "torchrec.modules.embedding_modules.EmbeddingBagCollection";
  template <IdType Id>
  using LeafArguments = std::tuple<KeyedJaggedTensor<Id, B>>;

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
    return as_leaf(*this, std::tie(ids), [&] {
      return pytree::traits<KeyedTensor<float, B>>::assemble(
          tables.output_layout(),
          detail::call_float(*op, detail::lookup_operands(ids, is_weighted(), Config::module), this->tensors()));
    });
  }

  /// Fails to compile, and says how to move the ids.
  template <IdType Id, Backend Other>
    requires(!std::same_as<Other, B>)
  KeyedTensor<float, B> operator()(const KeyedJaggedTensor<Id, Other>& ids) const {
    return (*this)(KeyedJaggedTensor<Id, B>(ids));
  }

  /// The tables, with their feature names filled in.
  const std::vector<EmbeddingBagConfig>& embedding_bag_configs() const { return this->config().tables.configs(); }
  bool is_weighted() const { return this->config().is_weighted; }

  /// Each table's features, in order. A feature that several tables look up is `feature@table` for each of them.
  /// So is one that a table lists twice, and its repeat is `feature@table@2`.
  const Keys& output_keys() const { return this->config().tables.output_layout().keys(); }

 private:
  using Config = detail::BagCollectionConfig;
  using detail::TableModule<Config, B>::TableModule;

  detail::PlanCache<detail::EmbeddingBagLookup> plan_;
};

template <Backend B>
struct pytree::traits<EmbeddingBagCollection<B>> : detail::TableModuleTraits<EmbeddingBagCollection<B>> {};

template <Backend B>
struct detail::LeafTraits<EmbeddingBagCollection<B>> {
  using Module = EmbeddingBagCollection<B>;
  using Tree = TableModuleTraits<Module>;

  static Attribute describe(const Module& module) {
    return describe_bags(Module::leaf_name, Tree::context(module), torch_device(Tree::children(module)));
  }

  static Module rebuild(const Attribute& metadata, const B& backend) {
    return Tree::deferred(rebuild_bags(Module::leaf_name, metadata), backend);
  }
};

}  // namespace jagrec
