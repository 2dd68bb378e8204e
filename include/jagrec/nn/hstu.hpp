#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "jagrec/nn/linear.hpp"
#include "jagrec/nn/module.hpp"
#include "jagrec/sparse/jagged_attention.hpp"

namespace jagrec {

struct HSTULayerOptions {
  /// Of each head. By default the layer's width over its heads.
  std::optional<Index> head_dim{};
  /// N, by which the weights are divided. The position bias reaches N − 1 either way. Histories may be longer.
  Index max_length = 200;
  bool position_bias = true;
  /// How many of `log_time_boundaries` the time bias has. With 0 there is none, and the layer needs no times.
  Index time_buckets = 128;
  float alpha = 1;
  float dropout = 0;
  float layer_norm_eps = 1e-6F;
  std::uint64_t seed = 0;
};

template <Backend B = Cpu>
struct HSTUContext {
  /// A time for each row, in any unit. A layer with a time bias throws without them.
  std::optional<Tensor<Index, B>> times{};
  /// These two are as in JaggedAttentionOptions.
  std::optional<Index> window{};
  std::optional<Tensor<Index, B>> candidates{};
};

namespace detail {

template <Backend B>
struct HSTUFields {
  Linear<B> uvqk;
  Linear<B> o;
  std::optional<Tensor<float, B>> position_bias;
  std::optional<Tensor<float, B>> time_bias;
  Index num_heads;
  Index max_length;
  float alpha;
  float dropout;
  float eps;
  std::uint64_t seed;
  JAGREC_FIELDS(uvqk, o, position_bias, time_bias, num_heads, max_length, alpha, dropout, eps, seed)

  static HSTUFields initial(Index width, Index heads, const HSTULayerOptions& options, const B& backend) {
    if (heads < 1 || (!options.head_dim && width % heads != 0)) {
      fail("HSTULayer", "expected a width that is a multiple of the heads, got ", width, " and ", heads);
    }
    if (options.max_length < 1) fail("HSTULayer", "expected a max_length of 1 or more, got ", options.max_length);
    const Index inner = checked_mul(heads, options.head_dim.value_or(width / heads));
    const auto zeros_if = [&](bool is_wanted, Index count) {
      return is_wanted ? std::optional(Tensor<float, B>::zeros({count}, backend)) : std::nullopt;
    };
    return {{width, checked_mul(4, inner), {.bias = false, .seed = options.seed}, backend},
            {inner, width, {.seed = options.seed}, backend},
            zeros_if(options.position_bias, checked_mul(2, options.max_length) - 1),
            zeros_if(options.time_buckets > 0, std::ssize(log_time_boundaries(options.time_buckets)) + 1),
            heads,
            options.max_length,
            options.alpha,
            options.dropout,
            options.layer_norm_eps,
            options.seed};
  }
};

}  // namespace detail

/// A layer of HSTU (Zhai et al., 2024), causal, over the rows X of each history. Copies share their weights.
///
///     U, V, Q, K = split(SiLU(uvqk(LayerNorm(X))))
///     A = mask · SiLU(alpha · Q Kᵀ + bias) / N
///     Y = X + o(dropout(U · LayerNorm(A V)))
template <Backend B = Cpu>
class HSTULayer : public detail::ModuleOf<detail::HSTUFields<B>> {
 public:
  static constexpr std::string_view pytree_name = "HSTULayer";
  using detail::ModuleOf<detail::HSTUFields<B>>::ModuleOf;

  HSTULayer(Index embedding_dim, Index num_heads, const HSTULayerOptions& options = {}, const B& backend = {})
      : HSTULayer(detail::HSTUFields<B>::initial(embedding_dim, num_heads, options, backend)) {}

  /// From values of [N, D] to the same.
  JaggedTensor<float, B> operator()(const JaggedTensor<float, B>& x, const HSTUContext<B>& context = {}) const {
    const auto& own = this->fields();
    if (x.values().rank() != 2) detail::fail(pytree_name, "expected values of [N, D], got ", x.values().type());
    if (own.time_bias && !context.times) {
      detail::fail(pytree_name, "expected a time for each row, got none; with time_buckets = 0 a layer needs none");
    }
    const auto norm = [&](const Tensor<float, B>& rows) {
      return layer_norm(rows, std::nullopt, std::nullopt, {.eps = own.eps});
    };
    const Tensor<float, B> normal = norm(x.values());
    // A product for each quarter, since splitting one result would copy it, and its gradient four times.
    const auto quarter = [&](Index i) {
      const Index inner = own.o.in_features();
      return silu(linear(normal, slice(own.uvqk.weight(), 0, i * inner, (i + 1) * inner)));
    };
    const auto by_head = [&](Index i) { return x.with_values(unflatten(quarter(i), 1, {own.num_heads, dynamic})); };
    const Index buckets = own.time_bias ? own.time_bias->type().shape.end()[-1] - 1 : 0;
    const JaggedAttentionOptions<B> options{.is_causal = true,
                                            .window = context.window,
                                            .candidates = context.candidates,
                                            .weights = AttentionWeights::silu,
                                            .scale = own.alpha,
                                            .divisor = static_cast<float>(own.max_length),
                                            .bias = {own.position_bias, own.time_bias, log_time_boundaries(buckets),
                                                     own.time_bias ? context.times : std::nullopt}};
    const auto attended = jagged_attention(by_head(2), by_head(3), by_head(1), options);
    const Tensor<float, B> gated = quarter(0) * norm(flatten(attended.values(), 1));
    return x.with_values(x.values() + own.o(dropout(gated, own.dropout, own.seed)));
  }
};

}  // namespace jagrec
