#pragma once

#include <array>
#include <cmath>
#include <concepts>

#include "jagrec/cpu/cast.hpp"
#include "jagrec/cpu/eigen.hpp"
#include "jagrec/cpu/simd/prefetch.hpp"
#include "jagrec/ops/update.hpp"

namespace jagrec::detail {

/// Applies a rule to one row of a parameter at a time. Dense and sparse updates both come down to this.
template <class Rule>
class RowUpdater {
 public:
  /// `widened` has room for a row.
  RowUpdater(const Rule& rule, const ParameterUpdate& update, float* widened)
      : rule_(rule), weights_(update.weight), state_(update.state), width_(weights_.shape.numel(1)), widened_(widened) {
    if constexpr (std::same_as<Rule, Adam>) {
      mean_correction_ = bias_correction(rule.beta1, update.step);
      variance_correction_ = bias_correction(rule.beta2, update.step);
    }
  }

  [[gnu::always_inline]] void prefetch(Index row, bool into_l1) const {
    prefetch_range(element_at(weights_, row * width_), width_ * size_of(weights_.dtype), into_l1);
    const Index state_width = std::same_as<Rule, RowWiseAdagrad> ? 1 : width_;
    for (const float* const state : state_) {
      if (state != nullptr) prefetch_range(state + row * state_width, state_width * Index{sizeof(float)}, into_l1);
    }
  }

  /// A row of 16-bit weights is widened, updated and rounded to nearest.
  void operator()(Index row, const float* gradient) const {
    const ConstArrayMap g(gradient, width_);
    if (weights_.dtype == DType::float32) return apply(row, g, row_of(weights_.data<float>(), row));
    convert(weights_.dtype, element_at(weights_, row * width_), DType::float32, widened_, width_);
    ArrayMap w(widened_, width_);
    apply(row, g, w);
    if (weights_.dtype == DType::float16) w = w.min(greatest_float16).max(-greatest_float16);
    convert(DType::float32, widened_, weights_.dtype, element_at(weights_, row * width_), width_);
  }

 private:
  void apply(Index row, const ConstArrayMap& g, ArrayMap w) const {
    const auto rate = rule_.learning_rate;
    if constexpr (std::same_as<Rule, Sgd>) {
      w -= rate * g;
    } else if constexpr (std::same_as<Rule, Adagrad>) {
      ArrayMap s = row_of(state_[0], row);
      s += g.square();
      w -= rate * g / (s.sqrt() + rule_.epsilon);
    } else if constexpr (std::same_as<Rule, RowWiseAdagrad>) {
      const bool l2 = rule_.weight_decay_mode == WeightDecay::l2;
      const float s = state_[0][row] += (g + (l2 ? rule_.weight_decay : 0) * w).square().mean();
      const float step = rate / (std::sqrt(s) + rule_.epsilon);
      w = (1 - (l2 ? step : rate) * rule_.weight_decay) * w - step * g;
    } else {
      ArrayMap m = row_of(state_[0], row);
      ArrayMap v = row_of(state_[1], row);
      m = rule_.beta1 * m + (1 - rule_.beta1) * g;
      v = rule_.beta2 * v + (1 - rule_.beta2) * g.square();
      w -= rate * (m * mean_correction_ / ((v * variance_correction_).sqrt() + rule_.epsilon) + rule_.weight_decay * w);
    }
  }

  ArrayMap row_of(float* matrix, Index row) const { return {matrix + row * width_, width_}; }

  Rule rule_;
  TensorRef weights_;
  std::array<float*, 2> state_;
  Index width_;
  float* widened_;
  float mean_correction_ = 1;
  float variance_correction_ = 1;
};

}  // namespace jagrec::detail
