#pragma once

#include <initializer_list>
#include <string>
#include <string_view>
#include <tuple>
#include <utility>
#include <variant>
#include <vector>

#include "jagrec/graph/leaf.hpp"
#include "jagrec/nn/initialize.hpp"
#include "jagrec/ops/position_weights.hpp"
#include "jagrec/sparse/keyed_jagged_tensor.hpp"

namespace jagrec {
namespace detail {

template <Backend B>
Tensor<float, B> deferred_position_weight(Index length) {
  if (length < 1) fail("PositionWeightedModule", "expected a length of at least 1, got ", length);
  const Initializer ones{RandomStream(0), /*low=*/1, /*high=*/1, /*width=*/1};
  return Tensor<float, B>(deferred_tensor<B>({DType::float32, {length}}, ones));
}

}  // namespace detail

/// Gives the value at position p of each bag the learned weight w[p], in place of any that it had. Weights start at 1.
/// It is one node in a graph.
template <Backend B = Cpu>
class PositionWeightedModule {
 public:
  static constexpr std::string_view leaf_name = "torchrec.modules.feature_processor_.PositionWeightedModule";
  template <IdType Id>
  using LeafArguments = std::tuple<JaggedTensor<Id, B>>;

  explicit PositionWeightedModule(Index max_feature_length, const B& backend = {})
      : position_weight_(detail::materialize_tensor(detail::deferred_position_weight<B>(max_feature_length), backend)) {
  }

  /// With these weights, which it shares.
  explicit PositionWeightedModule(Tensor<float, B> position_weight) : position_weight_(std::move(position_weight)) {
    if (position_weight_.rank() != 1) detail::fail(name, "expected a vector of weights, got ", position_weight_.type());
  }

  /// Throws if a bag is longer than the weights.
  template <Element T>
  JaggedTensor<T, B> operator()(const JaggedTensor<T, B>& bags) const {
    static const detail::PositionWeights op{{.keys = {""}, .features = {""}}};
    return as_leaf(*this, std::tie(bags), [&] {
      detail::JaggedParts<T, B> parts = detail::JaggedAccess::parts(bags);
      parts.weights = detail::call_float(op, parts.without_weights().slots(), position_weight_);
      return detail::JaggedAccess::make<JaggedTensor<T, B>>(std::move(parts));
    });
  }

  const Tensor<float, B>& position_weight() const { return position_weight_; }

 private:
  friend pytree::traits<PositionWeightedModule>;
  static constexpr std::string_view name = "PositionWeightedModule";

  Tensor<float, B> position_weight_;
};

/// Position weighting for some keys of a batch. The values of other keys get the weight 1. It is one node in a graph.
///
///     PositionWeightedModuleCollection<> positions{{"history", 50}, {"genres", 8}};
template <Backend B = Cpu>
class PositionWeightedModuleCollection {
 public:
  static constexpr std::string_view leaf_name = "torchrec.modules.feature_processor_.PositionWeightedModuleCollection";
  template <IdType Id>
  using LeafArguments = std::tuple<KeyedJaggedTensor<Id, B>>;

  using Lengths = std::vector<std::pair<std::string, Index>>;

  PositionWeightedModuleCollection(std::initializer_list<std::pair<std::string, Index>> max_feature_lengths)
      : PositionWeightedModuleCollection(Lengths(max_feature_lengths)) {}

  /// Each feature, and the length of its longest bag.
  explicit PositionWeightedModuleCollection(const Lengths& max_feature_lengths, const B& backend = {}) {
    std::vector<std::string> features;
    std::vector<Tensor<float, B>> vectors;
    for (const auto& [feature, length] : max_feature_lengths) {
      features.push_back(feature);
      vectors.push_back(PositionWeightedModule<B>(length, backend).position_weight());
    }
    Keys(features).expect_unique("PositionWeightedModuleCollection", "features");
    position_weights_ = {std::move(features), std::move(vectors)};
  }

  /// With these weights, which it shares.
  explicit PositionWeightedModuleCollection(Dict<Tensor<float, B>> position_weights)
      : position_weights_(std::move(position_weights)) {}

  /// The batch with new weights; a variable one stays as it is in all else. Throws if a bag is longer than its weights.
  template <Element T>
  KeyedJaggedTensor<T, B> operator()(const KeyedJaggedTensor<T, B>& batch) const {
    return as_leaf(*this, std::tie(batch), [&] {
      detail::JaggedParts<T, B> parts = detail::JaggedAccess::parts(batch);
      parts.weights = detail::call_float(detail::PositionWeights{{batch.keys(), position_weights_.keys()}},
                                         parts.without_weights().slots(), position_weights_.values());
      return detail::JaggedAccess::make<KeyedJaggedTensor<T, B>>(batch.keys(), std::move(parts));
    });
  }

  const Dict<Tensor<float, B>>& position_weights() const { return position_weights_; }

 private:
  Dict<Tensor<float, B>> position_weights_;
};

template <Backend B>
struct pytree::traits<PositionWeightedModule<B>> {
  using Module = PositionWeightedModule<B>;

  static constexpr std::string_view name = Module::name;
  static std::monostate context(const Module& /*module*/) { return {}; }
  static Keys child_names(std::monostate /*context*/) { return {"position_weight"}; }
  static auto children(const Module& module) { return std::tie(module.position_weight()); }
  static Module assemble(std::monostate /*context*/, Tensor<float, B> weights) { return Module(std::move(weights)); }
};

template <Backend B>
struct pytree::traits<PositionWeightedModuleCollection<B>> {
  using Module = PositionWeightedModuleCollection<B>;

  static constexpr std::string_view name = "PositionWeightedModuleCollection";
  static std::monostate context(const Module& /*module*/) { return {}; }
  static Keys child_names(std::monostate /*context*/) { return {"position_weights"}; }
  static auto children(const Module& module) { return std::tie(module.position_weights()); }
  static Module assemble(std::monostate /*context*/, Dict<Tensor<float, B>> weights) {
    return Module(std::move(weights));
  }
};

template <Backend B>
struct detail::LeafTraits<PositionWeightedModule<B>> {
  using Module = PositionWeightedModule<B>;

  static Attribute describe(const Module& module) {
    const Attribute length(module.position_weight().type().shape[0]);
    return make_metadata(Module::leaf_name, make_record({"max_feature_length"}, {length}));
  }

  static Module rebuild(const Attribute& metadata, const B& /*backend*/) {
    return Module(
        deferred_position_weight<B>(metadata_fields(Module::leaf_name, metadata)["max_feature_length"].integer()));
  }
};

template <Backend B>
struct detail::LeafTraits<PositionWeightedModuleCollection<B>> {
  using Module = PositionWeightedModuleCollection<B>;

  static Attribute describe(const Module& module) {
    Attribute::List lengths;
    for (const auto& [feature, weights] : module.position_weights()) {
      lengths.emplace_back(Attribute::List{Attribute(feature), Attribute(weights.type().shape.numel())});
    }
    return make_metadata(Module::leaf_name, make_record({"max_feature_lengths"}, {Attribute(std::move(lengths))}));
  }

  static Module rebuild(const Attribute& metadata, const B& /*backend*/) {
    std::vector<std::string> features;
    std::vector<Tensor<float, B>> vectors;
    for (const Attribute& entry : metadata_fields(Module::leaf_name, metadata)["max_feature_lengths"].list()) {
      const Attribute::List pair = entry.list();
      if (pair.size() != 2) fail("max_feature_lengths", "expected a feature and its length, got ", entry);
      features.push_back(pair[0].string());
      vectors.push_back(deferred_position_weight<B>(pair[1].integer()));
    }
    return Module(Dict<Tensor<float, B>>(std::move(features), std::move(vectors)));
  }
};

}  // namespace jagrec
