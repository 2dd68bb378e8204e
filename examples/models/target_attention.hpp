#pragma once

#include <jagrec/jagrec.hpp>

namespace examples {

/// Weighs a history by how each item bears on the target, as in DIN. target_attention.py is the same model in PyTorch.
template <class B>
struct TargetAttention {
  using Linear = jagrec::Linear<B>;

  jagrec::EmbeddingCollection<B> tables{{"item", 40, 8, {"target", "history"}}};
  jagrec::Sequential<Linear, jagrec::Sigmoid, Linear> attention{{32, 12}, {}, {12, 1}};
  jagrec::Sequential<Linear, jagrec::PReLU<B>, Linear> head{{16, 12}, {}, {12, 1, {.seed = 1}}};
  JAGREC_FIELDS(tables, attention, head)

  jagrec::Tensor<float, B> operator()(const jagrec::KeyedJaggedTensor<jagrec::Index, B>& ids) const {
    using namespace jagrec;
    const auto rows = tables(ids);
    const auto target = rows["target"].values();             // [B, D]
    const auto history = rows["history"].to_padded_dense();  // [B, L, D], where L is the longest history's length
    const auto is_item = arange(history.size(1), history.backend()) < unsqueeze(rows["history"].lengths(), 1);
    const auto query = expand(unsqueeze(target, 1), history.shape());
    const auto scores = squeeze(attention(concat({query, history, query - history, query * history}, -1)), -1);
    const auto weights = softmax(masked_fill(scores, ~is_item, -1e9F), -1);
    return head(concat({squeeze(matmul(unsqueeze(weights, 1), history), 1), target}, 1));
  }
};

}  // namespace examples
