#pragma once

#include <cmath>
#include <cstdint>
#include <string_view>
#include <tuple>
#include <utility>
#include <variant>
#include <vector>

#include "jagrec/nn/linear.hpp"
#include "jagrec/ops/elementwise.hpp"

namespace jagrec {

struct CrossNetOptions {
  Index num_layers = 1;
  Index low_rank = 1;
  std::uint64_t seed = 0;
};

/// The cross layers of DCN v2 (Wang et al., 2021). Each computes x ← x₀ ⊙ (W(Vx) + b) + x, where V has `low_rank` rows.
/// Copies share their weights.
template <Backend B = Cpu>
class LowRankCrossNet {
 public:
  /// The biases start at 0, and W and V uniform, with the variance of TorchRec's Xavier-normal ones.
  LowRankCrossNet(Index in_features, const CrossNetOptions& options, const B& backend = {}) {
    const auto& [layers, rank, seed] = options;
    if (in_features < 1 || layers < 1 || rank < 1) {
      detail::fail("LowRankCrossNet", "expected at least 1 input, layer and rank, got ", in_features, ", ", layers,
                   " and ", rank);
    }
    const auto bound =
        static_cast<float>(std::sqrt(6 / (static_cast<double>(in_features) + static_cast<double>(rank))));
    const auto initial = [&](const detail::RandomStream& stream, const Shape& shape) {
      const detail::Initializer initializer{stream, -bound, bound, shape[1]};
      return Tensor<float, B>(initialized_tensor(backend, {DType::float32, shape}, initializer));
    };
    for (Index layer = 0; layer < layers; ++layer) {
      const detail::RandomStream stream = detail::RandomStream(seed).fork(layer);
      up_.push_back(initial(stream.fork("W"), {in_features, rank}));
      down_.push_back(initial(stream.fork("V"), {rank, in_features}));
      biases_.push_back(Tensor<float, B>::zeros({in_features}, backend));
    }
  }

  /// From [B, in_features] to the same.
  Tensor<float, B> operator()(const Tensor<float, B>& input) const {
    Tensor<float, B> x = input;
    for (Index i = 0; i < std::ssize(up_); ++i) x = input * linear(linear(x, down_[i]), up_[i], biases_[i]) + x;
    return x;
  }

 private:
  using Tensors = std::vector<Tensor<float, B>>;
  friend pytree::traits<LowRankCrossNet>;

  LowRankCrossNet() = default;

  Tensors up_;
  Tensors down_;
  Tensors biases_;
};

template <Backend B>
struct pytree::traits<LowRankCrossNet<B>> {
  using Net = LowRankCrossNet<B>;
  using Tensors = typename Net::Tensors;

  static constexpr std::string_view name = "LowRankCrossNet";
  static std::monostate context(const Net& /*net*/) { return {}; }
  static Keys child_names(std::monostate /*context*/) { return {"W_kernels", "V_kernels", "bias"}; }
  static auto children(const Net& net) { return std::tie(net.up_, net.down_, net.biases_); }

  static Net assemble(std::monostate /*context*/, Tensors up, Tensors down, Tensors biases) {
    if (down.size() != up.size() || biases.size() != up.size()) {
      detail::fail(name, "expected a W, a V and a bias for each layer, got ", up.size(), ", ", down.size(), " and ",
                   biases.size());
    }
    Net net;
    net.up_ = std::move(up);
    net.down_ = std::move(down);
    net.biases_ = std::move(biases);
    return net;
  }
};

}  // namespace jagrec
