#pragma once

#include <cmath>
#include <limits>
#include <optional>
#include <type_traits>

#include "jagrec/ops/linear.hpp"
#include "jagrec/ops/normalize.hpp"

namespace jagrec {

struct AttentionOptions {
  /// Whether query i sees only the keys up to i.
  bool is_causal = false;
  /// What the scores are multiplied by. By default 1 / √D.
  std::optional<float> scale{};
};

namespace no_adl {

/// softmax(query·keyᵀ · scale)·value, for a query of [..., L, D], a key of [..., S, D] and a value of [..., S, V].
/// `mask` broadcasts to [..., L, S], and is true where a query may see a key. A query that sees none gives zeros.
template <Backend B>
Tensor<float, B> scaled_dot_product_attention(const Tensor<float, B>& query, const Tensor<float, B>& key,
                                              const Tensor<float, B>& value,
                                              std::type_identity_t<std::optional<Tensor<bool, B>>> mask = std::nullopt,
                                              const AttentionOptions& options = {}) {
  const auto products = detail::call_float(detail::MatMul{.transpose_right = true}, query, key);
  const Dim width = query.size(-1);
  Tensor<float, B> scores;
  if (options.scale || width.known()) {
    scores = products * (options.scale ? *options.scale : 1 / std::sqrt(static_cast<double>(*width.known())));
  } else {
    scores = products * rsqrt(Tensor<float, B>(detail::scalar("attention", width, DType::float32, query.backend())));
  }
  if (options.is_causal) {
    const auto is_past = arange(key.size(-2), query.backend()) <= unsqueeze(arange(query.size(-2), query.backend()), 1);
    mask = mask ? *mask & is_past : is_past;
  }
  if (!mask) return matmul(softmax(scores, -1), value);
  // Not −∞, with which a query that sees nothing would give NaN.
  const auto weights = softmax(where(*mask, scores, std::numeric_limits<float>::lowest()), -1);
  return matmul(where(*mask, weights, 0.0F), value);
}

}  // namespace no_adl
}  // namespace jagrec
