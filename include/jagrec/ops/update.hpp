#pragma once

#include <array>
#include <cmath>
#include <cstdint>
#include <span>
#include <string_view>
#include <variant>

#include "jagrec/core/any_tensor.hpp"
#include "jagrec/graph/backward.hpp"

namespace jagrec {

// In these rules w is a weight, g its gradient, η the learning rate, ε epsilon and λ the weight decay. State starts at
// zero. The rules and their defaults are those of FBGEMM's fused optimizers.

/// w ← w − ηg
struct Sgd {
  float learning_rate = 0.01F;
};

/// s ← s + g²;  w ← w − ηg / (√s + ε)
struct Adagrad {
  float learning_rate = 0.01F;
  float epsilon = 1e-8F;
};

enum class WeightDecay : std::uint8_t {
  l2,        ///< g ← g + λw, before anything else.
  decoupled  ///< w ← (1 − ηλ)w, beside the step.
};

/// Adagrad with one s for each row:  s ← s + mean(g²);  w ← w − ηg / (√s + ε)
struct RowWiseAdagrad {
  float learning_rate = 0.01F;
  float epsilon = 1e-8F;
  float weight_decay = 0;
  WeightDecay weight_decay_mode = WeightDecay::l2;
};

/// m ← β₁m + (1 − β₁)g;  v ← β₂v + (1 − β₂)g²;  w ← w − η(m̂ / (√v̂ + ε) + λw), where m̂ and v̂ correct the bias by the
/// number of steps that the optimizer has taken.
struct Adam {
  float learning_rate = 0.01F;
  float beta1 = 0.9F;
  float beta2 = 0.999F;
  float epsilon = 1e-8F;
  float weight_decay = 0;
};

using UpdateRule = std::variant<Sgd, Adagrad, RowWiseAdagrad, Adam>;

namespace detail {

/// One parameter's part in an optimizer step. A backend's `apply_updates` takes all of a step's at once, and either
/// throws with nothing written or writes them all.
struct ParameterUpdate {
  std::string_view name{};
  UpdateRule rule{};
  Index step = 1;
  TensorRef weight{};
  std::array<float*, 2> state{};
  /// The gradient is `dense` if that is present. Otherwise it is the sum of `sparse`, and only its rows are touched.
  TensorRef dense{};
  std::span<const SparseTerm<TensorRef>> sparse{};
  /// The greatest norm among the sparse terms' output gradients, from which the backend bounds each row's gradient.
  float sparse_norm = 0;
};

/// Throws unless a bound on a gradient is far enough inside float's range that the rules can sum its squares.
inline void check_gradient_bound(std::string_view parameter, double bound) {
  constexpr double limit = 1e15;
  if (std::isnan(bound) || bound >= limit) {
    fail("Optimizer", "expected a finite gradient for ", parameter, ", with a norm below ", limit, ", got ", bound);
  }
}

/// What RowWiseAdagrad counts as rows: a scalar is one, and each element of a vector is one.
inline Index row_count(const Shape& shape) { return shape.rank() == 0 ? 1 : shape[0]; }

}  // namespace detail
}  // namespace jagrec
