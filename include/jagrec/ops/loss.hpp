#pragma once

#include "jagrec/ops/elementwise.hpp"
#include "jagrec/ops/reduce.hpp"

namespace jagrec {

/// The mean cross-entropy of `sigmoid(logits)` against `labels` in [0, 1], which have the same shape. It stays finite
/// for logits of any size.
template <Backend B>
Tensor<float, B> binary_cross_entropy_with_logits(const Tensor<float, B>& logits, const Tensor<float, B>& labels) {
  return mean(detail::elementwise::logistic_loss(logits, labels));
}

/// The mean squared difference of two tensors of the same shape.
template <Backend B>
Tensor<float, B> mse_loss(const Tensor<float, B>& predictions, const Tensor<float, B>& targets) {
  return mean(detail::elementwise::squared_error(predictions, targets));
}

}  // namespace jagrec
