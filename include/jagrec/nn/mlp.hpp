#pragma once

#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "jagrec/nn/linear.hpp"
#include "jagrec/ops/elementwise.hpp"

namespace jagrec {

/// Linear layers with a ReLU after each, the last included, as in TorchRec. Copies share their weights.
template <Backend B = Cpu>
class MLP {
 public:
  /// `layer_sizes` gives each layer's outputs. Each layer gets its own seed from that of `options`.
  MLP(Index in_size, const std::vector<Index>& layer_sizes, const LinearOptions& options = {}, const B& backend = {}) {
    const detail::RandomStream seeds(options.seed);
    for (const Index out_size : layer_sizes) {
      layers_.emplace_back(in_size, out_size, LinearOptions{options.bias, seeds.bits(layers_.size())}, backend);
      in_size = out_size;
    }
  }

  Tensor<float, B> operator()(Tensor<float, B> x) const {
    for (const Linear<B>& layer : layers_) x = relu(layer(x));
    return x;
  }

  /// On each row of a jagged tensor.
  template <std::same_as<JaggedTensor<float, B>> Jagged>
  Jagged operator()(const Jagged& x) const {
    return x.with_values((*this)(detail::rows_for("MLP", x)));
  }

  const std::vector<Linear<B>>& layers() const { return layers_; }

 private:
  friend pytree::traits<MLP>;

  explicit MLP(std::vector<Linear<B>> layers) : layers_(std::move(layers)) {}

  std::vector<Linear<B>> layers_;
};

template <Backend B>
struct pytree::traits<MLP<B>> {
  static constexpr std::string_view name = "MLP";
  static Index context(const MLP<B>& mlp) { return std::ssize(mlp.layers()); }
  static const std::vector<Linear<B>>& children(const MLP<B>& mlp) { return mlp.layers(); }
  static MLP<B> assemble(Index /*layer_count*/, std::vector<Linear<B>> layers) { return MLP<B>(std::move(layers)); }

  static Keys child_names(Index layer_count) {
    std::vector<std::string> names(layer_count);
    for (Index i = 0; i < layer_count; ++i) names[i] = detail::text("_mlp.", i, "._linear");
    return {std::move(names)};
  }
};

}  // namespace jagrec
