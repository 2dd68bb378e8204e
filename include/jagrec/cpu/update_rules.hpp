#pragma once

#include <array>
#include <cmath>
#include <concepts>

#include "jagrec/cpu/cast.hpp"
#include "jagrec/cpu/eigen.hpp"
#include "jagrec/cpu/simd/sets.hpp"
#include "jagrec/ops/update.hpp"

namespace jagrec::detail {

/// One row's weights, gradient and optimizer state, and Adam's bias corrections.
struct RowStep {
  Index width = 0;
  float* weights = nullptr;
  const float* gradient = nullptr;
  std::array<float*, 2> state{};
  float mean_correction = 1;
  float variance_correction = 1;
};

}  // namespace jagrec::detail

// Not on Eigen, whose vectors are only as wide as the user's -m flags allow.
#define JAGREC_KERNELS "jagrec/cpu/update_rules.inc"
#include "jagrec/cpu/simd/for_each_set.inc"

namespace jagrec::detail {

/// Applies a rule to one row of a parameter at a time. Dense and sparse updates both come down to this.
template <class Rule>
class RowUpdater {
 public:
  /// `widened` has room for a row.
  RowUpdater(const Rule& rule, const ParameterUpdate& update, InstructionSet set, float* widened)
      : rule_(rule),
        apply_(JAGREC_KERNEL_FOR(set, apply_rule<Rule>)),
        weights_(update.weight),
        state_(update.state),
        step_{.width = weights_.shape.numel(1)},
        widened_(widened) {
    if constexpr (std::same_as<Rule, Adam>) {
      step_.mean_correction = bias_correction(rule.beta1, update.step);
      step_.variance_correction = bias_correction(rule.beta2, update.step);
    }
  }

  [[gnu::always_inline]] void prefetch(Index row, bool into_l1) const {
    prefetch_range(element_at(weights_, row * step_.width), step_.width * size_of(weights_.dtype), into_l1);
    for (const float* const state : state_) {
      if (state != nullptr) prefetch_range(state + row * state_width(), state_width() * Index{sizeof(float)}, into_l1);
    }
  }

  /// A row of 16-bit weights is widened, updated and rounded to nearest.
  void operator()(Index row, const float* gradient) {
    const Index width = step_.width;
    if (weights_.dtype == DType::float32) return apply(row, gradient, weights_.data<float>() + row * width);
    convert(weights_.dtype, element_at(weights_, row * width), DType::float32, widened_, width);
    apply(row, gradient, widened_);
    ArrayMap w(widened_, width);
    if (weights_.dtype == DType::float16) w = w.min(greatest_float16).max(-greatest_float16);
    convert(DType::float32, widened_, weights_.dtype, element_at(weights_, row * width), width);
  }

 private:
  void apply(Index row, const float* gradient, float* weights) {
    step_.weights = weights;
    step_.gradient = gradient;
    for (int i = 0; i < 2; ++i) step_.state[i] = state_[i] == nullptr ? nullptr : state_[i] + row * state_width();
    apply_(rule_, step_);
  }

  Index state_width() const { return std::same_as<Rule, RowWiseAdagrad> ? 1 : step_.width; }

  Rule rule_;
  void (*apply_)(const Rule&, const RowStep&);
  TensorRef weights_;
  std::array<float*, 2> state_;
  RowStep step_;
  float* widened_;
};

}  // namespace jagrec::detail
