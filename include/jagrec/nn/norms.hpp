#pragma once

#include <optional>
#include <string_view>

#include "jagrec/nn/module.hpp"
#include "jagrec/ops/normalize.hpp"
#include "jagrec/sparse/jagged_math.hpp"

namespace jagrec {

struct LayerNormOptions {
  /// By default PyTorch's.
  std::optional<float> eps{};
  bool elementwise_affine = true;
  /// RMSNorm never has one.
  bool bias = true;
};

namespace detail {

template <Backend B>
struct NormFields {
  std::optional<Tensor<float, B>> weight;
  std::optional<Tensor<float, B>> bias;
  Shape normalized_shape;
  std::optional<float> eps;
  JAGREC_FIELDS(weight, bias, normalized_shape, eps)

  static NormFields initial(std::string_view module, const Shape& shape, const LayerNormOptions& options,
                            const B& backend) {
    NormFields fields{{}, {}, shape, options.eps};
    if (shape.rank() == 0) fail(module, "expected at least one size, got none");
    if (options.elementwise_affine) fields.weight = filled(module, shape, 1, backend);
    if (options.elementwise_affine && options.bias) fields.bias = filled(module, shape, 0, backend);
    return fields;
  }

  /// Throws unless `x` ends with the normalized shape.
  NormOptions options_for(std::string_view module, const Tensor<float, B>& x) const {
    const Shape& shape = x.type().shape;
    const int rank = normalized_shape.rank();
    if (rank > shape.rank() || !may_equal(Shape(std::span(shape.end() - rank, shape.end())), normalized_shape)) {
      fail(module, "expected an input that ends with the sizes ", normalized_shape, ", got ", x.type());
    }
    return {-rank, eps};
  }
};

template <Backend B>
struct BatchNormFields {
  Tensor<float, B> weight;
  Tensor<float, B> bias;
  Tensor<float, B> running_mean;
  Tensor<float, B> running_var;
  Tensor<Index, B> num_batches_tracked;
  float eps;
  JAGREC_FIELDS(weight, bias, running_mean, running_var, num_batches_tracked, eps)
};

}  // namespace detail

/// torch.nn.LayerNorm, over the last axis, or over the last few: `LayerNorm<>({8, 16})`. Copies share their weights.
template <Backend B = Cpu>
class LayerNorm : public detail::ModuleOf<detail::NormFields<B>> {
 public:
  static constexpr std::string_view pytree_name = "LayerNorm";
  using detail::ModuleOf<detail::NormFields<B>>::ModuleOf;

  LayerNorm(Index width, const LayerNormOptions& options = {}, const B& backend = {})
      : LayerNorm(Shape{width}, options, backend) {}

  explicit LayerNorm(const Shape& normalized_shape, const LayerNormOptions& options = {}, const B& backend = {})
      : LayerNorm(detail::NormFields<B>::initial(pytree_name, normalized_shape, options, backend)) {}

  Tensor<float, B> operator()(const Tensor<float, B>& x) const {
    const auto& own = this->fields();
    return layer_norm(x, own.weight, own.bias, own.options_for(pytree_name, x));
  }

  /// On each row of a jagged tensor.
  JaggedTensor<float, B> operator()(const JaggedTensor<float, B>& x) const {
    return x.with_values((*this)(detail::rows_for(pytree_name, x, -this->fields().normalized_shape.rank())));
  }
};

/// torch.nn.RMSNorm, as LayerNorm.
template <Backend B = Cpu>
class RMSNorm : public detail::ModuleOf<detail::NormFields<B>> {
 public:
  static constexpr std::string_view pytree_name = "RMSNorm";
  using detail::ModuleOf<detail::NormFields<B>>::ModuleOf;

  RMSNorm(Index width, const LayerNormOptions& options = {}, const B& backend = {})
      : RMSNorm(Shape{width}, options, backend) {}

  explicit RMSNorm(const Shape& normalized_shape, const LayerNormOptions& options = {}, const B& backend = {})
      : RMSNorm(detail::NormFields<B>::initial(pytree_name, normalized_shape,
                                               {options.eps, options.elementwise_affine, false}, backend)) {}

  Tensor<float, B> operator()(const Tensor<float, B>& x) const {
    return rms_norm(x, this->fields().weight, this->fields().options_for(pytree_name, x));
  }

  JaggedTensor<float, B> operator()(const JaggedTensor<float, B>& x) const {
    return x.with_values((*this)(detail::rows_for(pytree_name, x, -this->fields().normalized_shape.rank())));
  }
};

struct BatchNormOptions {
  float eps = 1e-5F;
};

/// torch.nn.BatchNorm1d in eval mode, for [B, C] or [B, C, ...]. It always uses its running statistics, and never
/// changes them: training updates only its weight and bias.
template <Backend B = Cpu>
class BatchNorm : public detail::ModuleOf<detail::BatchNormFields<B>> {
 public:
  static constexpr std::string_view pytree_name = "BatchNorm";
  using detail::ModuleOf<detail::BatchNormFields<B>>::ModuleOf;

  BatchNorm(Index num_features, const BatchNormOptions& options = {}, const B& backend = {})
      : BatchNorm(detail::BatchNormFields<B>{detail::filled(pytree_name, {num_features}, 1, backend),
                                             detail::filled(pytree_name, {num_features}, 0, backend),
                                             detail::filled(pytree_name, {num_features}, 0, backend),
                                             detail::filled(pytree_name, {num_features}, 1, backend),
                                             Tensor<Index, B>::zeros({}, backend), options.eps}) {}

  Tensor<float, B> operator()(const Tensor<float, B>& x) const {
    const auto& own = this->fields();
    if (x.rank() < 2 || !detail::may_equal(Shape{x.type().shape[1]}, own.weight.type().shape)) {
      detail::fail(pytree_name, "expected an input with ", own.weight.type().shape, " along axis 1, got ", x.type());
    }
    const auto along_channels = [&](Tensor<float, B> vector) {
      for (int axis = 2; axis < x.rank(); ++axis) vector = unsqueeze(vector, -1);
      return vector;
    };
    const auto scale = own.weight * rsqrt(detach(own.running_var) + own.eps);
    return (x - along_channels(detach(own.running_mean))) * along_channels(scale) + along_channels(own.bias);
  }

  /// On the rows of a jagged tensor, whose values are [N, C] or [N, C, ...].
  JaggedTensor<float, B> operator()(const JaggedTensor<float, B>& x) const {
    return x.with_values((*this)(x.values()));
  }
};

}  // namespace jagrec
