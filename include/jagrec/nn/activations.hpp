#pragma once

#include <cstdint>
#include <string_view>

#include "jagrec/nn/module.hpp"
#include "jagrec/ops/elementwise.hpp"
#include "jagrec/ops/normalize.hpp"
#include "jagrec/sparse/jagged_math.hpp"

// The activations as modules, for a Sequential.
namespace jagrec {

struct Identity {
  auto operator()(const auto& x) const { return x; }
};

/// See `dropout`.
struct Dropout {
  float p = 0.5F;
  std::uint64_t seed = 0;
  JAGREC_FIELDS(p, seed)

  auto operator()(const auto& x) const { return dropout(x, p, seed); }
};

struct ReLU {
  auto operator()(const auto& x) const { return relu(x); }
};

struct Sigmoid {
  auto operator()(const auto& x) const { return sigmoid(x); }
};

struct Tanh {
  auto operator()(const auto& x) const { return tanh(x); }
};

struct GELU {
  auto operator()(const auto& x) const { return gelu(x); }
};

struct SiLU {
  auto operator()(const auto& x) const { return silu(x); }
};

struct LeakyReLU {
  float negative_slope = 0.01F;
  JAGREC_FIELDS(negative_slope)

  auto operator()(const auto& x) const { return leaky_relu(x, negative_slope); }
};

struct Softmax {
  int axis = -1;
  JAGREC_FIELDS(axis)

  auto operator()(const auto& x) const { return softmax(x, axis); }
};

namespace detail {

template <Backend B>
struct PReLUFields {
  Tensor<float, B> weight;
  JAGREC_FIELDS(weight)
};

}  // namespace detail

/// A leaky ReLU that learns its slope: one for all elements, or one for each position along axis 1.
template <Backend B = Cpu>
class PReLU : public detail::ModuleOf<detail::PReLUFields<B>> {
 public:
  static constexpr std::string_view pytree_name = "PReLU";
  using detail::ModuleOf<detail::PReLUFields<B>>::ModuleOf;

  PReLU(Index num_parameters = 1, float init = 0.25F, const B& backend = {})
      : PReLU(detail::PReLUFields<B>{detail::filled(pytree_name, {num_parameters}, init, backend)}) {}

  Tensor<float, B> operator()(const Tensor<float, B>& x) const {
    Tensor<float, B> slopes = this->fields().weight;
    for (int axis = 2; axis < x.rank(); ++axis) slopes = unsqueeze(slopes, -1);
    return leaky_relu(x, slopes);
  }

  JaggedTensor<float, B> operator()(const JaggedTensor<float, B>& x) const {
    return x.with_values((*this)(x.values()));
  }
};

}  // namespace jagrec
