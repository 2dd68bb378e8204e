#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <concepts>
#include <cstdint>
#include <span>
#include <string_view>
#include <variant>
#include <vector>

#include "jagrec/core/any_tensor.hpp"
#include "jagrec/graph/backward.hpp"
#include "jagrec/ops/rejections.hpp"
#include "jagrec/ops/schedule.hpp"
#include "jagrec/ops/weight_rounding.hpp"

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
  /// Whether the gradient must pass `check_gradient_bound`. A dense one is bounded by its norm. A sparse one is bounded
  /// by the greatest norm of its terms' output gradients, times the sum of the scales of all its uses.
  bool must_be_bounded = true;
  /// For a weight of 16 bits.
  WeightRounding rounding{};
  /// Which of a StepOnDevice's rates is this parameter's.
  bool has_table_rate = false;

  /// Calls `visit` for each tensor whose norm bounds the gradient.
  template <class Visit>
  void for_each_bounding_tensor(const Visit& visit) const {
    if (!must_be_bounded) return;
    if (dense.present()) visit(dense);
    for (const SparseTerm<TensorRef>& term : sparse) visit(term.output_gradient);
  }
};

/// All that changes from one step to the next, in a GPU's memory. It takes the place of each update's step and rate.
struct StepOnDevice {
  Index* steps;        // That have succeeded.
  const float* rates;  // Of dense parameters, and of tables.
  LearningRateSchedule schedule;
};

/// Updates every parameter, or throws with none changed: all that can fail comes before the first write. It is a
/// template so that a program which only serves does not compile it.
template <std::same_as<Cpu> B>
void apply_updates(const B& cpu, std::span<const ParameterUpdate> updates, Scratch& scratch);

JAGREC_PRECOMPILED(void apply_updates<Cpu>(const Cpu&, std::span<const ParameterUpdate>, Scratch&));

/// The sum of the squares of a sparse gradient, once each row's uses have been added up. It reads only the weight's
/// shape.
template <std::same_as<Cpu> B>
double sparse_squared_norm(const B& cpu, const ParameterUpdate& update, Scratch& scratch);

JAGREC_PRECOMPILED(double sparse_squared_norm<Cpu>(const Cpu&, const ParameterUpdate&, Scratch&));

/// The most uses of a row that the CPU sums in float. A million equal terms would be off by 1%.
inline constexpr Index most_float_terms = 1024;

/// What Adam multiplies a moment by after `step` steps.
JAGREC_HOST_DEVICE inline float bias_correction(float beta, Index step) {
  return static_cast<float>(1 / (1 - ::pow(double{beta}, static_cast<double>(step))));
}

/// Whether two terms come from one lookup's batch.
inline bool share_batch(const SparseTerm<TensorRef>& a, const SparseTerm<TensorRef>& b) {
  const auto same = [](const TensorRef& x, const TensorRef& y) { return x.address == y.address && x.shape == y.shape; };
  return a.feature.key_count == b.feature.key_count && std::equal(a.bags.begin(), a.bags.end(), b.bags.begin(), same);
}

/// False for NaN.
constexpr bool is_gradient_bounded(double bound) { return bound < gradient_limit; }

inline void check_gradient_bound(std::string_view parameter, double bound) {
  if (!is_gradient_bounded(bound)) reject_gradient(parameter, bound);
}

/// Throws unless a scalar of float is finite.
inline void check_loss(const Cpu& /*cpu*/, const TensorRef& loss) {
  if (!std::isfinite(*loss.data<const float>())) reject_loss(*loss.data<const float>());
}

/// What RowWiseAdagrad counts as rows: a scalar is one, and each element of a vector is one.
inline Index row_count(const Shape& shape) { return shape.rank() == 0 ? 1 : shape[0]; }

/// The shapes of the state that a rule keeps for a parameter.
inline std::vector<Shape> state_shapes(const UpdateRule& rule, const Shape& parameter) {
  if (std::holds_alternative<Adagrad>(rule)) return {parameter};
  if (std::holds_alternative<RowWiseAdagrad>(rule)) return {Shape{row_count(parameter)}};
  if (std::holds_alternative<Adam>(rule)) return {parameter, parameter};
  return {};
}

inline std::string_view name_of(const UpdateRule& rule) {
  return std::to_array<std::string_view>({"Sgd", "Adagrad", "RowWiseAdagrad", "Adam"})[rule.index()];
}

}  // namespace detail
}  // namespace jagrec
