#pragma once

#include <cmath>
#include <cstdint>
#include <optional>
#include <string_view>

#include "jagrec/nn/linear.hpp"
#include "jagrec/nn/norms.hpp"
#include "jagrec/sparse/jagged_attention.hpp"

// torch.nn's attention modules, with `batch_first=True`, over padded or jagged sequences. No attention weight is
// dropped.
namespace jagrec {

struct MultiheadAttentionOptions {
  std::uint64_t seed = 0;
};

template <Backend B = Cpu>
struct AttentionMasks {
  /// Of [B, S]. As in PyTorch's modules, true marks a key to ignore.
  std::optional<Tensor<bool, B>> key_padding_mask{};
  /// Of [L, S], and true where a query may not see a key.
  std::optional<Tensor<bool, B>> attn_mask{};
  bool is_causal = false;
};

struct TransformerLayerOptions {
  Index dim_feedforward = 2048;
  /// GELU, and not ReLU.
  bool gelu = false;
  float layer_norm_eps = 1e-5F;
  bool norm_first = false;
  std::uint64_t seed = 0;
  /// After the attention, and after each layer of the feed-forward network.
  float dropout = 0;
};

namespace detail {

template <Backend B>
struct AttentionFields {
  Tensor<float, B> in_proj_weight;
  Tensor<float, B> in_proj_bias;
  Linear<B> out_proj;
  Index num_heads;
  JAGREC_FIELDS(in_proj_weight, in_proj_bias, out_proj, num_heads)

  static AttentionFields initial(Index width, Index heads, std::uint64_t seed, const B& backend) {
    if (heads < 1 || width < 1 || width % heads != 0) {
      fail("MultiheadAttention", "expected a width that is a multiple of the heads, got ", width, " and ", heads);
    }
    const auto bound = static_cast<float>(std::sqrt(1.5 / static_cast<double>(width)));  // Xavier's, as in PyTorch.
    const Initializer initializer{RandomStream(seed).fork("in_proj_weight"), -bound, bound, width};
    const Shape shape{checked_mul(3, width), width};
    const Linear<B> out(width, width, {.bias = false, .seed = seed}, backend);
    return {Tensor<float, B>(initialized_tensor(backend, {DType::float32, shape}, initializer)),
            Tensor<float, B>::zeros({shape[0]}, backend),
            Linear<B>::from_weights(out.weight(), Tensor<float, B>::zeros({width}, backend)), heads};
  }
};

}  // namespace detail

/// Attention of a query of [B, L, D] over a key and a value of [B, S, D]. It gives [B, L, D], and not the weights.
template <Backend B = Cpu>
class MultiheadAttention : public detail::ModuleOf<detail::AttentionFields<B>> {
 public:
  static constexpr std::string_view pytree_name = "MultiheadAttention";
  using detail::ModuleOf<detail::AttentionFields<B>>::ModuleOf;

  MultiheadAttention(Index embed_dim, Index num_heads, const MultiheadAttentionOptions& options = {},
                     const B& backend = {})
      : MultiheadAttention(detail::AttentionFields<B>::initial(embed_dim, num_heads, options.seed, backend)) {}

  Tensor<float, B> operator()(const Tensor<float, B>& query, const Tensor<float, B>& key, const Tensor<float, B>& value,
                              const AttentionMasks<B>& masks = {}) const {
    AnyTensor<B> is_key;
    AnyTensor<B> may_see;
    if (masks.key_padding_mask) {
      if (masks.key_padding_mask->rank() != 2) {
        detail::fail(pytree_name, "expected a key_padding_mask of [B, S], got ", masks.key_padding_mask->type());
      }
      is_key = unsqueeze(unsqueeze(~*masks.key_padding_mask, 1), 1);
    }
    if (masks.attn_mask) {
      if (masks.attn_mask->rank() != 2)
        detail::fail(pytree_name, "expected an attn_mask of [L, S], got ", masks.attn_mask->type());
      may_see = ~*masks.attn_mask;
    }
    const auto by_head = [&](const Tensor<float, B>& x, Index third) {
      if (x.rank() != 3) detail::fail(pytree_name, "expected an input of [B, L, D], got ", x.type());
      return transpose(project(x, third), 1, 2);
    };
    const auto heads = detail::dense_attention<B>({.is_causal = masks.is_causal}, by_head(query, 0), by_head(key, 1),
                                                  by_head(value, 2), is_key, may_see);
    return this->fields().out_proj(flatten(transpose(heads, 1, 2), 2));
  }

  /// The same within each bag, for values of [N, D]. With each user's candidates as the query and their history as the
  /// key and the value, a history is projected once for all its candidates.
  JaggedTensor<float, B> operator()(const JaggedTensor<float, B>& query, const JaggedTensor<float, B>& key,
                                    const JaggedTensor<float, B>& value,
                                    const JaggedAttentionOptions<B>& options = {}) const {
    const auto by_head = [&](const JaggedTensor<float, B>& x, Index third) {
      if (x.values().rank() != 2) detail::fail(pytree_name, "expected values of [N, D], got ", x.values().type());
      return x.with_values(project(x.values(), third));
    };
    const auto heads = jagged_attention(by_head(query, 0), by_head(key, 1), by_head(value, 2), options);
    return query.with_values(this->fields().out_proj(flatten(heads.values(), 1)));
  }

 private:
  /// By one third of the weights, to [..., heads, D / heads].
  Tensor<float, B> project(const Tensor<float, B>& x, Index third) const {
    const auto& own = this->fields();
    const Index width = own.out_proj.in_features();
    const auto part = [&](const Tensor<float, B>& all) { return slice(all, 0, third * width, (third + 1) * width); };
    return unflatten(linear(x, part(own.in_proj_weight), part(own.in_proj_bias)), -1, {own.num_heads, dynamic});
  }
};

namespace detail {

template <Backend B>
struct TransformerLayerFields {
  MultiheadAttention<B> self_attn;
  Linear<B> linear1;
  Linear<B> linear2;
  LayerNorm<B> norm1;
  LayerNorm<B> norm2;
  bool uses_gelu;
  bool norm_first;
  float dropout;
  std::uint64_t seed;
  JAGREC_FIELDS(self_attn, linear1, linear2, norm1, norm2, uses_gelu, norm_first, dropout, seed)
};

}  // namespace detail

/// Self-attention and a feed-forward network over [B, L, D], each with a residual connection and a layer norm.
template <Backend B = Cpu>
class TransformerEncoderLayer : public detail::ModuleOf<detail::TransformerLayerFields<B>> {
 public:
  static constexpr std::string_view pytree_name = "TransformerEncoderLayer";
  using detail::ModuleOf<detail::TransformerLayerFields<B>>::ModuleOf;

  TransformerEncoderLayer(Index d_model, Index nhead, const TransformerLayerOptions& options = {},
                          const B& backend = {})
      : TransformerEncoderLayer(
            detail::TransformerLayerFields<B>{{d_model, nhead, {options.seed}, backend},
                                              {d_model, options.dim_feedforward, {.seed = options.seed + 1}, backend},
                                              {options.dim_feedforward, d_model, {.seed = options.seed + 2}, backend},
                                              {d_model, {options.layer_norm_eps}, backend},
                                              {d_model, {options.layer_norm_eps}, backend},
                                              options.gelu,
                                              options.norm_first,
                                              options.dropout,
                                              options.seed}) {}

  Tensor<float, B> operator()(const Tensor<float, B>& x, const AttentionMasks<B>& masks = {}) const {
    return around(x, [&](const Tensor<float, B>& y) { return this->fields().self_attn(y, y, y, masks); });
  }

  /// The same within each bag, for values of [N, D].
  JaggedTensor<float, B> operator()(const JaggedTensor<float, B>& x,
                                    const JaggedAttentionOptions<B>& options = {}) const {
    return x.with_values(around(x.values(), [&](const Tensor<float, B>& rows) {
      const JaggedTensor<float, B> y = x.with_values(rows);
      return this->fields().self_attn(y, y, y, options).values();
    }));
  }

 private:
  Tensor<float, B> around(const Tensor<float, B>& x,
                          detail::FunctionRef<Tensor<float, B>(const Tensor<float, B>&)> attend) const {
    const auto& own = this->fields();
    const auto drop = [&](const Tensor<float, B>& y) { return dropout(y, own.dropout, own.seed); };
    const auto feed_forward = [&](const Tensor<float, B>& y) {
      const Tensor<float, B> hidden = own.linear1(y);
      return drop(own.linear2(drop(own.uses_gelu ? gelu(hidden) : relu(hidden))));
    };
    if (own.norm_first) {
      const Tensor<float, B> attended = x + drop(attend(own.norm1(x)));
      return attended + feed_forward(own.norm2(attended));
    }
    const Tensor<float, B> attended = own.norm1(x + drop(attend(x)));
    return own.norm2(attended + feed_forward(attended));
  }
};

}  // namespace jagrec
