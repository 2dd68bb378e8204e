#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <tuple>
#include <utility>
#include <variant>
#include <vector>

#include "jagrec/nn/embedding_bag_collection.hpp"
#include "jagrec/nn/linear.hpp"
#include "jagrec/nn/mlp.hpp"
#include "jagrec/ops/interaction.hpp"

namespace jagrec {

struct DLRMConfig {
  Index dense_in_features = 0;
  /// The bottom MLP's layers. The last is as wide as the tables.
  std::vector<Index> dense_arch_layer_sizes{};
  /// The top's layers, at least two. The last has no ReLU, and gives the logits.
  std::vector<Index> over_arch_layer_sizes{};
  /// For the initial values of the dense layers.
  std::uint64_t seed = 0;
};

namespace detail {

/// What DLRM and DLRM_DCN share: all but the interaction.
template <Backend B>
struct DlrmLayers {
  /// `interaction_width(vectors, width)` gives what the interaction makes of the dense vector and the pooled ones.
  static DlrmLayers make(const EmbeddingBagCollection<B>& bags, const DLRMConfig& config,
                         Index (*interaction_width)(Index, Index), const B& backend) {
    check(bags, config);
    const std::vector<Index>& top_sizes = config.over_arch_layer_sizes;
    const Index width = interaction_width(1 + bags.output_keys().size(), config.dense_arch_layer_sizes.back());
    return {bags,
            MLP<B>(config.dense_in_features, config.dense_arch_layer_sizes, {.seed = seed(config, "bottom")}, backend),
            MLP<B>(width, {top_sizes.begin(), top_sizes.end() - 1}, {.seed = seed(config, "top")}, backend),
            Linear<B>(top_sizes.end()[-2], top_sizes.back(), {.seed = seed(config, "head")}, backend)};
  }

  static void check(const EmbeddingBagCollection<B>& bags, const DLRMConfig& config) {
    if (config.dense_arch_layer_sizes.empty() || config.over_arch_layer_sizes.size() < 2) {
      fail("DLRM", "expected at least 1 bottom layer and 2 top layers, got ", config.dense_arch_layer_sizes.size(),
           " and ", config.over_arch_layer_sizes.size());
    }
    if (bags.embedding_bag_configs().empty()) fail("DLRM", "expected at least one table, got none");
    for (const EmbeddingBagConfig& table : bags.embedding_bag_configs()) {
      if (table.embedding_dim != config.dense_arch_layer_sizes.back()) {
        fail("DLRM", "expected tables as wide as the last bottom layer (", config.dense_arch_layer_sizes.back(),
             "), got ", table.embedding_dim, " for \"", table.name, '"');
      }
    }
  }

  static std::uint64_t seed(const DLRMConfig& config, std::string_view part) {
    return RandomStream(config.seed).fork(part).bits(0);
  }

  Tensor<float, B> logits(const Tensor<float, B>& interaction) const {
    const Tensor<float, B> outputs = head(top(interaction));
    return head.out_features() == 1 ? outputs.reshape({dynamic}) : outputs;
  }

  EmbeddingBagCollection<B> bags;
  MLP<B> bottom;
  MLP<B> top;
  Linear<B> head;
};

/// TorchRec's paths of those four.
inline std::vector<std::string> dlrm_layer_names() {
  return {"sparse_arch.embedding_bag_collection", "dense_arch.model", "over_arch.model.0", "over_arch.model.1"};
}

}  // namespace detail

/// The Deep Learning Recommendation Model (Naumov et al., 2019), with TorchRec's structure and parameter names.
///
///     dense ── bottom MLP ──┐
///                           ├── pairwise interaction ── top MLP ── linear ── logits
///     ids ── pooled lookup ─┘
template <Backend B = Cpu>
class DLRM {
 public:
  /// Shares the collection's tables. Throws unless they are all as wide as the last bottom layer.
  DLRM(const EmbeddingBagCollection<B>& bags, const DLRMConfig& config, const B& backend = {})
      : layers_(detail::DlrmLayers<B>::make(bags, config, interaction_width, backend)) {}

  /// Logits for `dense` of [B, dense_in_features] and the ids of the same B samples. They are of [B] if the last layer
  /// has one output, and otherwise of [B, outputs].
  template <IdType Id>
  Tensor<float, B> operator()(const Tensor<float, B>& dense, const KeyedJaggedTensor<Id, B>& ids) const {
    return layers_.logits(pairwise_interaction(layers_.bottom(dense), layers_.bags(ids).values()));
  }

  const EmbeddingBagCollection<B>& embedding_bag_collection() const { return layers_.bags; }

 private:
  friend pytree::traits<DLRM>;

  explicit DLRM(detail::DlrmLayers<B> layers) : layers_(std::move(layers)) {}

  static Index interaction_width(Index vectors, Index width) { return width + vectors * (vectors - 1) / 2; }

  detail::DlrmLayers<B> layers_;
};

template <Backend B>
struct pytree::traits<DLRM<B>> {
  static constexpr std::string_view name = "DLRM";
  static std::monostate context(const DLRM<B>& /*model*/) { return {}; }
  static Keys child_names(std::monostate /*context*/) { return detail::dlrm_layer_names(); }

  static auto children(const DLRM<B>& model) {
    const auto& [bags, bottom, top, head] = model.layers_;
    return std::tie(bags, bottom, top, head);
  }

  static DLRM<B> assemble(std::monostate /*context*/, EmbeddingBagCollection<B> bags, MLP<B> bottom, MLP<B> top,
                          Linear<B> head) {
    return DLRM<B>(detail::DlrmLayers<B>{std::move(bags), std::move(bottom), std::move(top), std::move(head)});
  }
};

}  // namespace jagrec
