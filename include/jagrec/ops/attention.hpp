#pragma once

#include <optional>
#include <type_traits>
#include <vector>

#include "jagrec/ops/attention_op.hpp"

namespace jagrec {

struct AttentionOptions {
  /// Whether query i sees only the keys up to i.
  bool is_causal = false;
  /// What the scores are multiplied by. By default 1 / √D.
  std::optional<float> scale{};
};

namespace detail {

/// Any operand but the first two may be absent.
template <Backend B>
Tensor<float, B> dense_attention(const Attention& op, const AnyTensor<B>& query, const AnyTensor<B>& key,
                                 const AnyTensor<B>& value, const AnyTensor<B>& mask, const AnyTensor<B>& other_mask) {
  std::vector<AnyTensor<B>> operands{query, key, value, {}, {}, mask, other_mask};
  operands.resize(AttentionSlot::count);
  return call_float(op, operands);
}

template <class Tensor>
AnyTensor<typename Tensor::BackendType> or_absent(const std::optional<Tensor>& tensor) {
  if (!tensor) return {};
  return *tensor;
}

}  // namespace detail

namespace no_adl {

/// softmax(query·keyᵀ · scale)·value, for a query of [..., L, D], a key of [..., S, D] and a value of [..., S, V].
/// `mask` broadcasts to [..., L, S], and is true where a query may see a key. A query that sees none gives zeros. The
/// scores are never stored.
template <Backend B>
Tensor<float, B> scaled_dot_product_attention(
    const Tensor<float, B>& query, const Tensor<float, B>& key, const Tensor<float, B>& value,
    const std::type_identity_t<std::optional<Tensor<bool, B>>>& mask = std::nullopt,
    const AttentionOptions& options = {}) {
  return detail::dense_attention<B>({.is_causal = options.is_causal, .scale = options.scale}, query, key, value,
                                    detail::or_absent(mask), {});
}

}  // namespace no_adl
}  // namespace jagrec
