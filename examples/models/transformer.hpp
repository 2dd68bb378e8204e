#pragma once

#include <jagrec/jagrec.hpp>
#include <vector>

namespace examples {

/// A causal transformer over a history that is padded with 0. transformer.py is the same model in PyTorch.
template <class B>
struct Transformer {
  using Ids = jagrec::Tensor<jagrec::Index, B>;

  jagrec::Embedding<B> items{40, 16, {.padding_idx = 0}};
  jagrec::Embedding<B> positions{32, 16};
  std::vector<jagrec::TransformerEncoderLayer<B>> layers{
      {16, 4, {.dim_feedforward = 24, .gelu = true, .norm_first = true}}, {16, 2, {.dim_feedforward = 24, .seed = 10}}};
  jagrec::RMSNorm<B> norm{16};
  JAGREC_FIELDS(items, positions, layers, norm)

  jagrec::Tensor<float, B> operator()(const Ids& history, const Ids& target) const {
    using namespace jagrec;
    const auto is_padding = eq(history, 0);
    auto x = items(history) + positions(arange(history.size(1), history.backend()));
    for (const auto& layer : layers) x = layer(x, {.key_padding_mask = is_padding, .is_causal = true});
    const auto is_item = unsqueeze(~is_padding, -1);
    const auto user = sum(norm(x) * is_item, 1) / sum(is_item, 1);
    return sum(user * items(target), 1, {.keepdim = true}) / 4;
  }
};

}  // namespace examples
