#pragma once

#include <cmath>
#include <cstdint>
#include <optional>
#include <string_view>
#include <tuple>
#include <utility>
#include <variant>

#include "jagrec/nn/initialize.hpp"
#include "jagrec/ops/linear.hpp"
#include "jagrec/pytree/traits.hpp"
#include "jagrec/sparse/jagged_math.hpp"

namespace jagrec {

struct LinearOptions {
  bool bias = true;
  /// Initial values follow from this and the layer's sizes, so give layers of one shape different seeds.
  std::uint64_t seed = 0;
};

/// x·weightᵀ + bias. Copies share their weights.
template <Backend B = Cpu>
class Linear {
 public:
  /// Weights and bias start uniform in ±√(1 / in_features), as PyTorch's do.
  Linear(Index in_features, Index out_features, const LinearOptions& options = {}, const B& backend = {}) {
    if (in_features < 1 || out_features < 1) {
      detail::fail("Linear", "expected at least 1 input and 1 output, got ", in_features, " and ", out_features);
    }
    const auto bound = static_cast<float>(1 / std::sqrt(static_cast<double>(in_features)));
    const detail::RandomStream stream = detail::RandomStream(options.seed).fork(in_features).fork(out_features);
    const auto initial = [&](std::string_view name, const Shape& shape) {
      const detail::Initializer initializer{stream.fork(name), -bound, bound, shape.numel(1)};
      return Tensor<float, B>(initialized_tensor(backend, {DType::float32, shape}, initializer));
    };
    weight_ = initial("weight", {out_features, in_features});
    if (options.bias) bias_ = initial("bias", {out_features});
  }

  /// A layer that shares a weight of [out, in] and a bias of [out].
  static Linear from_weights(const Tensor<float, B>& weight, std::optional<Tensor<float, B>> bias = std::nullopt) {
    if (weight.rank() != 2 || (bias && bias->type().shape != Shape{weight.type().shape[0]})) {
      detail::fail("Linear", "expected a weight of [out, in] and a bias of [out], got ", weight.type(), " and ",
                   bias ? bias->type() : TensorType{});
    }
    Linear layer;
    layer.weight_ = weight.contiguous();
    layer.bias_ = std::move(bias);
    return layer;
  }

  /// From [..., in] to [..., out].
  Tensor<float, B> operator()(const Tensor<float, B>& x) const { return linear(x, weight_, bias_); }

  /// On each row of a jagged tensor.
  template <std::same_as<JaggedTensor<float, B>> Jagged>
  Jagged operator()(const Jagged& x) const {
    return linear(x, weight_, bias_);
  }

  Index in_features() const { return weight_.type().shape[1]; }
  Index out_features() const { return weight_.type().shape[0]; }
  const Tensor<float, B>& weight() const { return weight_; }
  const std::optional<Tensor<float, B>>& bias() const { return bias_; }

 private:
  Linear() = default;

  Tensor<float, B> weight_;
  std::optional<Tensor<float, B>> bias_;
};

template <Backend B>
struct pytree::traits<Linear<B>> {
  static constexpr std::string_view name = "Linear";
  static std::monostate context(const Linear<B>& /*layer*/) { return {}; }
  static Keys child_names(std::monostate /*context*/) { return {"weight", "bias"}; }
  static auto children(const Linear<B>& layer) { return std::tie(layer.weight(), layer.bias()); }

  static Linear<B> assemble(std::monostate /*context*/, const Tensor<float, B>& weight,
                            std::optional<Tensor<float, B>> bias) {
    return Linear<B>::from_weights(weight, std::move(bias));
  }
};

}  // namespace jagrec
