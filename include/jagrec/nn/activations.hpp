#pragma once

#include "jagrec/ops/elementwise.hpp"
#include "jagrec/ops/normalize.hpp"

// The activations as modules, for a Sequential.
namespace jagrec {

/// It can also stand where a model has a Dropout, which jagrec lacks, so that the modules after it keep their numbers.
struct Identity {
  auto operator()(const auto& x) const { return x; }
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

/// A leaky ReLU that learns its slope: one for all elements, or one for each position along axis 1.
template <Backend B = Cpu>
struct PReLU {
  Tensor<float, B> weight{0.25F};
  JAGREC_FIELDS(weight)

  Tensor<float, B> operator()(const Tensor<float, B>& x) const {
    Tensor<float, B> slopes = weight;
    for (int axis = 2; axis < x.rank(); ++axis) slopes = unsqueeze(slopes, -1);
    return leaky_relu(x, slopes);
  }
};

}  // namespace jagrec
