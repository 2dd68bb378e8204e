#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "jagrec/nn/mlp.hpp"
#include "jagrec/nn/module.hpp"
#include "jagrec/ops/concat.hpp"

namespace jagrec {

struct TargetAttentionOptions {
  /// The layers, each with a ReLU, between a pair's features and its score. There must be one.
  std::vector<Index> hidden_sizes{64, 16};
  /// Whether a history's weights are the softmax of its scores. Otherwise they are the scores, as in DIN's paper.
  bool softmax = true;
  std::uint64_t seed = 0;
};

namespace detail {

template <Backend B>
struct TargetAttentionFields {
  MLP<B> mlp;
  Linear<B> score;
  bool uses_softmax;
  JAGREC_FIELDS(mlp, score, uses_softmax)

  static TargetAttentionFields initial(Index width, const TargetAttentionOptions& options, const B& backend) {
    if (options.hidden_sizes.empty()) fail("TargetAttention", "expected at least one hidden size, got none");
    return {{checked_mul(4, width), options.hidden_sizes, {.seed = options.seed}, backend},
            {options.hidden_sizes.back(), 1, {.seed = options.seed}, backend},
            options.softmax};
  }
};

}  // namespace detail

/// DIN's pooling of a history for one target (Zhou et al., 2018). A small network scores each row h of the history
/// from [t, h, t − h, t · h], and the result is the weighted sum of the rows: zeros, for an empty history.
template <Backend B = Cpu>
class TargetAttention : public detail::ModuleOf<detail::TargetAttentionFields<B>> {
 public:
  static constexpr std::string_view pytree_name = "TargetAttention";
  using detail::ModuleOf<detail::TargetAttentionFields<B>>::ModuleOf;

  TargetAttention(Index embedding_dim, const TargetAttentionOptions& options = {}, const B& backend = {})
      : TargetAttention(detail::TargetAttentionFields<B>::initial(embedding_dim, options, backend)) {}

  /// For one target of [B, D] for each history, whose values are [N, D]. It gives [B, D].
  Tensor<float, B> operator()(const Tensor<float, B>& targets, const JaggedTensor<float, B>& history) const {
    const Tensor<float, B>& rows = history.values();
    if (rows.rank() != 2 || targets.rank() != 2 || !detail::may_equal(rows.type().shape[1], targets.type().shape[1])) {
      detail::fail(pytree_name, "expected targets of [B, D] and values of [N, D], got ", targets.type(), " and ",
                   rows.type());
    }
    const auto& own = this->fields();
    const Tensor<float, B> own_targets = broadcast_to_bags(targets, history).values();
    const Tensor<float, B> features = concat({own_targets, rows, own_targets - rows, own_targets * rows}, 1);
    const auto scores = history.with_values(own.score(own.mlp(features)));
    return bag_sum(history.with_values(rows * (own.uses_softmax ? bag_softmax(scores) : scores).values()));
  }

  /// For a bag of candidates for each history. It gives a row for each candidate, and holds one for each pair.
  JaggedTensor<float, B> operator()(const JaggedTensor<float, B>& candidates,
                                    const JaggedTensor<float, B>& history) const {
    if (!detail::may_equal(candidates.offsets().type().shape[0], history.offsets().type().shape[0])) {
      detail::fail(pytree_name, "expected a bag of candidates for each history, got offsets of ",
                   candidates.offsets().type(), " and ", history.offsets().type());
    }
    // The histories as the stored bags of a variable batch, whose samples are the candidates.
    const auto& backend = history.values().backend();
    detail::JaggedParts<float, B> stored = detail::JaggedAccess::parts(history).without_weights();
    const Dim users = Dim(history.offsets().size(0)) - 1;
    stored.strides =
        detail::reshaped(Tensor<Index, B>(detail::scalar(pytree_name, users, DType::int64, backend)), {1, 1});
    stored.inverse = unsqueeze(broadcast_to_bags(arange(users, backend), candidates).values(), 0);
    const auto repeated = detail::JaggedAccess::make<JaggedTensor<float, B>>(stored.apply(detail::ExpandSamples{1}));
    return candidates.with_values((*this)(candidates.values(), repeated));
  }
};

}  // namespace jagrec
