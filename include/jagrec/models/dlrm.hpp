#pragma once

#include <cstdint>
#include <string_view>
#include <tuple>
#include <utility>
#include <variant>
#include <vector>

#include "jagrec/cpu/interaction.hpp"
#include "jagrec/nn/embedding_bag_collection.hpp"
#include "jagrec/nn/linear.hpp"
#include "jagrec/nn/mlp.hpp"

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

/// The Deep Learning Recommendation Model (Naumov et al., 2019), with TorchRec's structure and parameter names.
///
///     dense ── bottom MLP ──┐
///                           ├── pairwise interaction ── top MLP ── linear ── logits
///     ids ── pooled lookup ─┘
template <Backend B = Cpu>
class DLRM {
 public:
  /// Shares the collection's tables. Throws unless they are all as wide as the last bottom layer.
  DLRM(EmbeddingBagCollection<B> bags, const DLRMConfig& config, const B& backend = {})
      : bags_(checked(std::move(bags), config)),
        bottom_(config.dense_in_features, config.dense_arch_layer_sizes, {.seed = seed(config, "bottom")}, backend),
        top_(interaction_width(config), {config.over_arch_layer_sizes.begin(), config.over_arch_layer_sizes.end() - 1},
             {.seed = seed(config, "top")}, backend),
        head_(top_.layers().back().out_features(), config.over_arch_layer_sizes.back(), {.seed = seed(config, "head")},
              backend) {}

  /// Logits for `dense` of [B, dense_in_features] and the ids of the same B samples. They are of [B] if the last layer
  /// has one output, and otherwise of [B, outputs].
  template <IdType Id>
  Tensor<float, B> operator()(const Tensor<float, B>& dense, const KeyedJaggedTensor<Id, B>& ids) const {
    const Tensor<float, B> logits = head_(top_(pairwise_interaction(bottom_(dense), bags_(ids).values())));
    return head_.out_features() == 1 ? logits.reshape({dynamic}) : logits;
  }

  const EmbeddingBagCollection<B>& embedding_bag_collection() const { return bags_; }

 private:
  friend pytree::traits<DLRM>;

  DLRM(EmbeddingBagCollection<B> bags, MLP<B> bottom, MLP<B> top, Linear<B> head)
      : bags_(std::move(bags)), bottom_(std::move(bottom)), top_(std::move(top)), head_(std::move(head)) {}

  static EmbeddingBagCollection<B> checked(EmbeddingBagCollection<B> bags, const DLRMConfig& config) {
    if (config.dense_arch_layer_sizes.empty() || config.over_arch_layer_sizes.size() < 2) {
      detail::fail("DLRM", "expected at least 1 bottom layer and 2 top layers, got ",
                   config.dense_arch_layer_sizes.size(), " and ", config.over_arch_layer_sizes.size());
    }
    if (bags.embedding_bag_configs().empty()) detail::fail("DLRM", "expected at least one table, got none");
    for (const EmbeddingBagConfig& table : bags.embedding_bag_configs()) {
      if (table.embedding_dim != config.dense_arch_layer_sizes.back()) {
        detail::fail("DLRM", "expected tables as wide as the last bottom layer (", config.dense_arch_layer_sizes.back(),
                     "), got ", table.embedding_dim, " for \"", table.name, '"');
      }
    }
    return bags;
  }

  static std::uint64_t seed(const DLRMConfig& config, std::string_view part) {
    return detail::RandomStream(config.seed).fork(part).bits(0);
  }

  Index interaction_width(const DLRMConfig& config) const {
    const Index features = bags_.output_keys().size();
    return config.dense_arch_layer_sizes.back() + features * (features + 1) / 2;
  }

  EmbeddingBagCollection<B> bags_;
  MLP<B> bottom_;
  MLP<B> top_;
  Linear<B> head_;
};

template <Backend B>
struct pytree::traits<DLRM<B>> {
  static constexpr std::string_view name = "DLRM";
  static std::monostate context(const DLRM<B>& /*model*/) { return {}; }
  static auto children(const DLRM<B>& model) { return std::tie(model.bags_, model.bottom_, model.top_, model.head_); }

  static Keys child_names(std::monostate /*context*/) {
    return {"sparse_arch.embedding_bag_collection", "dense_arch.model", "over_arch.model.0", "over_arch.model.1"};
  }

  static DLRM<B> assemble(std::monostate /*context*/, EmbeddingBagCollection<B> bags, MLP<B> bottom, MLP<B> top,
                          Linear<B> head) {
    return {std::move(bags), std::move(bottom), std::move(top), std::move(head)};
  }
};

}  // namespace jagrec
