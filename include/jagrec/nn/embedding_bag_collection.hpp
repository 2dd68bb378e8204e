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

/// TorchRec's schema. It has no place for the policies for bad ids, so lenient ones go in a field that it ignores.
inline Attribute to_torchrec(const BagCollectionConfig& config, const std::string& device) {
  std::vector<TorchRecTable> tables;
  std::vector<BadIds> policies;
  for (const EmbeddingBagConfig& table : config.tables.configs()) {
    tables.push_back(to_torchrec(table));
    policies.push_back(table.bad_ids);
  }
  const Attribute fields = make_record({"tables", "is_weighted", "device"},
                                       {to_attribute(tables), Attribute(config.is_weighted), Attribute(device)});
  const bool is_strict = std::ranges::count(policies, BadIds::throw_error) == std::ssize(policies);
  return is_strict ? fields : with_field(fields, "bad_ids", to_attribute(policies));
}

inline BagCollectionConfig bag_collection_from_torchrec(const Attribute& fields) {
  std::vector<EmbeddingBagConfig> tables;
  for (const Attribute& table : fields["tables"].list()) {
    tables.push_back(from_torchrec(from_attribute<TorchRecTable>(table)));
  }
  if (fields.record().contains("bad_ids")) {
    const auto policies = from_attribute<std::vector<BadIds>>(fields["bad_ids"]);
    if (policies.size() != tables.size())
      fail("bad_ids", "expected ", tables.size(), " policies, got ", policies.size());
    for (std::size_t i = 0; i < tables.size(); ++i) tables[i].bad_ids = policies[i];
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
    return make_metadata(Module::leaf_name, to_torchrec(Tree::context(module), torch_device(Tree::children(module))));
  }

  static Module rebuild(const Attribute& metadata, const B& backend) {
    return Tree::deferred(bag_collection_from_torchrec(metadata_fields(Module::leaf_name, metadata)), backend);
  }
};

}  // namespace jagrec
