#pragma once

#include <string>
#include <string_view>
#include <tuple>
#include <utility>
#include <variant>
#include <vector>

#include "jagrec/models/dlrm.hpp"
#include "jagrec/nn/cross_net.hpp"
#include "jagrec/ops/columns.hpp"

namespace jagrec {

/// MLPerf's DLRM v2, with TorchRec's structure and parameter names: a DLRM whose interaction is a LowRankCrossNet over
/// the dense vector and the pooled ones, side by side.
template <Backend B = Cpu>
class DLRM_DCN {  // NOLINT(readability-identifier-naming): TorchRec's name.
 public:
  /// As DLRM's.
  DLRM_DCN(const EmbeddingBagCollection<B>& bags, const DLRMConfig& config, const CrossNetOptions& cross,
           const B& backend = {})
      : layers_(detail::DlrmLayers<B>::make(bags, config, interaction_width, backend)),
        cross_(layers_.top.layers().front().in_features(), cross, backend) {}

  /// As DLRM's.
  template <IdType Id>
  Tensor<float, B> operator()(const Tensor<float, B>& dense, const KeyedJaggedTensor<Id, B>& ids) const {
    return layers_.logits(cross_(concat({layers_.bottom(dense), layers_.bags(ids).values()})));
  }

  const EmbeddingBagCollection<B>& embedding_bag_collection() const { return layers_.bags; }

 private:
  friend pytree::traits<DLRM_DCN>;

  DLRM_DCN(detail::DlrmLayers<B> layers, LowRankCrossNet<B> cross)
      : layers_(std::move(layers)), cross_(std::move(cross)) {}

  static Index interaction_width(Index vectors, Index width) { return vectors * width; }

  detail::DlrmLayers<B> layers_;
  LowRankCrossNet<B> cross_;
};

template <Backend B>
struct pytree::traits<DLRM_DCN<B>> {
  static constexpr std::string_view name = "DLRM_DCN";
  static std::monostate context(const DLRM_DCN<B>& /*model*/) { return {}; }

  static Keys child_names(std::monostate /*context*/) {
    std::vector<std::string> names = detail::dlrm_layer_names();
    names.emplace_back("inter_arch.crossnet");
    return names;
  }

  static auto children(const DLRM_DCN<B>& model) {
    const auto& [bags, bottom, top, head] = model.layers_;
    return std::tie(bags, bottom, top, head, model.cross_);
  }

  static DLRM_DCN<B> assemble(std::monostate /*context*/, EmbeddingBagCollection<B> bags, MLP<B> bottom, MLP<B> top,
                              Linear<B> head, LowRankCrossNet<B> cross) {
    return {{std::move(bags), std::move(bottom), std::move(top), std::move(head)}, std::move(cross)};
  }
};

}  // namespace jagrec
