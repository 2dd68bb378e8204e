#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <tuple>
#include <utility>
#include <variant>
#include <vector>

#include "jagrec/nn/embedding_bag_collection.hpp"
#include "jagrec/nn/position_weighted.hpp"

namespace jagrec {

/// Position weighting and then a weighted EmbeddingBagCollection, as one node in a graph. A batch's own weights are
/// ignored. The two constructors are TorchRec's two forms, which differ in the paths of the position weights.
template <Backend B = Cpu>
class FeatureProcessedEmbeddingBagCollection {
 public:
  static constexpr std::string_view leaf_name =
      "torchrec.modules.fp_embedding_modules.FeatureProcessedEmbeddingBagCollection";
  template <IdType Id>
  using LeafArguments = std::tuple<KeyedJaggedTensor<Id, B>>;

  /// Features that `processors` does not list get the weight 1. Throws unless `bags` is weighted.
  FeatureProcessedEmbeddingBagCollection(EmbeddingBagCollection<B> bags, PositionWeightedModuleCollection<B> processors)
      : FeatureProcessedEmbeddingBagCollection(std::move(bags), std::move(processors), std::nullopt) {}

  /// Throws unless `bags` is weighted, and its features are exactly the keys of `processors`.
  FeatureProcessedEmbeddingBagCollection(EmbeddingBagCollection<B> bags, Dict<PositionWeightedModule<B>> processors)
      : FeatureProcessedEmbeddingBagCollection(std::move(bags), std::nullopt, std::move(processors)) {}

  /// As for EmbeddingBagCollection. Also throws if a bag is longer than its position weights.
  template <IdType Id>
  KeyedTensor<float, B> operator()(const KeyedJaggedTensor<Id, B>& ids) const {
    using Bags = pytree::traits<EmbeddingBagCollection<B>>;
    const detail::TableSet& tables = Bags::context(bags_).tables;
    const auto op = plan_.get(
        [&](const detail::PositionWeightedLookup& plan) { return plan.positions().keys == ids.keys(); },
        [&] {
          return detail::PositionWeightedLookup({{tables, {{ids.keys(), tables.size()}}}, position_weights_.keys()});
        });
    return as_leaf(*this, std::tie(ids), [&] {
      return pytree::traits<KeyedTensor<float, B>>::assemble(
          tables.output_layout(), detail::call_float(*op, detail::lookup_operands(ids, /*is_weighted=*/false, name),
                                                     Bags::children(bags_), position_weights_.values()));
    });
  }

  /// The two steps as modules that share these weights: with `auto [positions, bags] = split()`, `bags(positions(ids))`
  /// is this module's result. The first is a collection in either form.
  std::pair<PositionWeightedModuleCollection<B>, EmbeddingBagCollection<B>> split() const {
    return {PositionWeightedModuleCollection<B>(position_weights_), bags_};
  }

  const EmbeddingBagCollection<B>& embedding_bag_collection() const { return bags_; }
  const Dict<Tensor<float, B>>& position_weights() const { return position_weights_; }

 private:
  friend pytree::traits<FeatureProcessedEmbeddingBagCollection>;
  using Collection = std::optional<PositionWeightedModuleCollection<B>>;
  using Modules = std::optional<Dict<PositionWeightedModule<B>>>;
  static constexpr std::string_view name = "FeatureProcessedEmbeddingBagCollection";

  FeatureProcessedEmbeddingBagCollection(EmbeddingBagCollection<B> bags, Collection collection, Modules modules)
      : bags_(std::move(bags)), collection_(std::move(collection)), modules_(std::move(modules)) {
    if (!bags_.is_weighted()) detail::fail(name, "expected a collection with is_weighted set, got one without");
    if (collection_ && !modules_) {
      position_weights_ = collection_->position_weights();
    } else if (modules_ && !collection_) {
      position_weights_ = weights_of_every_feature(*modules_);
    } else {
      detail::fail(name, "expected processors in one form, got both or neither");
    }
  }

  Dict<Tensor<float, B>> weights_of_every_feature(const Dict<PositionWeightedModule<B>>& modules) const {
    std::vector<std::string> names;
    for (const EmbeddingBagConfig& table : bags_.embedding_bag_configs()) {
      names.insert(names.end(), table.feature_names.begin(), table.feature_names.end());
    }
    const Keys features(std::move(names));
    for (const std::string& feature : features) {
      if (!modules.contains(feature)) detail::fail(name, "expected a processor for \"", feature, "\", got none");
    }
    std::vector<Tensor<float, B>> vectors;
    for (const auto& [feature, module] : modules) {
      if (!features.contains(feature))
        detail::fail(name, "expected processors for ", features, ", got \"", feature, '"');
      vectors.push_back(module.position_weight());
    }
    return {modules.keys(), std::move(vectors)};
  }

  EmbeddingBagCollection<B> bags_;
  Collection collection_;
  Modules modules_;
  Dict<Tensor<float, B>> position_weights_;  // Those of whichever of the two is there.
  detail::PlanCache<detail::PositionWeightedLookup> plan_;
};

template <Backend B>
struct pytree::traits<FeatureProcessedEmbeddingBagCollection<B>> {
  using Module = FeatureProcessedEmbeddingBagCollection<B>;

  static constexpr std::string_view name = Module::name;
  static std::monostate context(const Module& /*module*/) { return {}; }
  static auto children(const Module& module) { return std::tie(module.bags_, module.collection_, module.modules_); }

  static Keys child_names(std::monostate /*context*/) {
    return {"_embedding_bag_collection", "_feature_processors", "_feature_processors"};
  }

  static Module assemble(std::monostate /*context*/, EmbeddingBagCollection<B> bags,
                         typename Module::Collection collection, typename Module::Modules modules) {
    return {std::move(bags), std::move(collection), std::move(modules)};
  }
};

/// TorchRec keeps the children's metadata with the children. Here it is also in a field that TorchRec ignores, by path,
/// so that the module can be rebuilt from this alone.
template <Backend B>
struct detail::LeafTraits<FeatureProcessedEmbeddingBagCollection<B>> {
  using Module = FeatureProcessedEmbeddingBagCollection<B>;
  using Bags = LeafTraits<EmbeddingBagCollection<B>>;
  using Collection = LeafTraits<PositionWeightedModuleCollection<B>>;
  using Processor = LeafTraits<PositionWeightedModule<B>>;
  static constexpr std::string_view bags_path = "_embedding_bag_collection";
  static constexpr std::string_view processors_path = "_feature_processors";

  static Attribute describe(const Module& module) {
    const auto& [bags, collection, modules] = pytree::traits<Module>::children(module);
    const Keys features = modules ? modules->keys() : Keys();
    std::vector<std::string> paths{std::string(bags_path)};
    Attribute::List children{Bags::describe(bags)};
    if (collection) {
      paths.emplace_back(processors_path);
      children.push_back(Collection::describe(*collection));
    }
    for (const std::string& feature : features) {
      paths.push_back(join_path(processors_path, feature));
      children.push_back(Processor::describe((*modules)[feature]));
    }
    const Attribute fields =
        make_record({"is_fp_collection", "features"}, {Attribute(collection.has_value()), Attribute(features)});
    return with_field(make_metadata(Module::leaf_name, fields), "children",
                      Attribute(Attribute::Record(std::move(paths), std::move(children))));
  }

  static Module rebuild(const Attribute& metadata, const B& backend) {
    const Attribute& fields = metadata_fields(Module::leaf_name, metadata);
    if (!metadata.record().contains("children")) {
      fail("metadata", "expected \"children\", with the metadata of ", bags_path,
           " and of the processors; TorchRec keeps theirs apart, so give them all to deserialize_by_path");
    }
    const auto child = [&](std::string_view path) -> const Attribute& {
      const Attribute::Record& children = metadata["children"].record();
      if (!children.contains(path)) fail("metadata", "expected that of ", path, " too, got ", children.keys());
      return children[path];
    };
    EmbeddingBagCollection<B> bags = Bags::rebuild(child(bags_path), backend);
    if (fields["is_fp_collection"].boolean()) {
      return {std::move(bags), Collection::rebuild(child(processors_path), backend)};
    }
    std::vector<PositionWeightedModule<B>> processors;
    for (const std::string& feature : fields["features"].keys()) {
      processors.push_back(Processor::rebuild(child(join_path(processors_path, feature)), backend));
    }
    return {std::move(bags), Dict<PositionWeightedModule<B>>(fields["features"].keys(), std::move(processors))};
  }
};

}  // namespace jagrec
