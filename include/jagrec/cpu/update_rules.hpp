#pragma once

#include <array>
#include <cmath>
#include <concepts>

#include "jagrec/cpu/eigen.hpp"
#include "jagrec/ops/update.hpp"

namespace jagrec::detail {

/// Applies a rule to one row of a parameter at a time. Dense and sparse updates both come down to this.
template <class Rule>
class RowUpdater {
 public:
  RowUpdater(const Rule& rule, const ParameterUpdate& update)
      : rule_(rule), weights_(update.weight.data<float>()), state_(update.state), width_(update.weight.shape.numel(1)) {
    if constexpr (std::same_as<Rule, Adam>) {
      const auto step = static_cast<double>(update.step);
      mean_correction_ = static_cast<float>(1 / (1 - std::pow(rule.beta1, step)));
      variance_correction_ = static_cast<float>(1 / (1 - std::pow(rule.beta2, step)));
    }
  }

  void prefetch(Index row) const {
    for (Index at = row * width_; at < (row + 1) * width_; at += 16) {
      __builtin_prefetch(weights_ + at, 1);
      if constexpr (std::same_as<Rule, Adagrad> || std::same_as<Rule, Adam>) __builtin_prefetch(state_[0] + at, 1);
      if constexpr (std::same_as<Rule, Adam>) __builtin_prefetch(state_[1] + at, 1);
    }
    if constexpr (std::same_as<Rule, RowWiseAdagrad>) __builtin_prefetch(state_[0] + row, 1);
  }

  void operator()(Index row, const float* gradient) const {
    apply(rule_, row, row_of(weights_, row), ConstArrayMap(gradient, width_));
  }

 private:
  ArrayMap row_of(float* matrix, Index row) const { return {matrix + row * width_, width_}; }

  static void apply(const Sgd& rule, Index /*row*/, ArrayMap w, const ConstArrayMap& g) { w -= rule.learning_rate * g; }

  void apply(const Adagrad& rule, Index row, ArrayMap w, const ConstArrayMap& g) const {
    ArrayMap s = row_of(state_[0], row);
    s += g.square();
    w -= rule.learning_rate * g / (s.sqrt() + rule.epsilon);
  }

  void apply(const RowWiseAdagrad& rule, Index row, ArrayMap w, const ConstArrayMap& g) const {
    const bool l2 = rule.weight_decay_mode == WeightDecay::l2;
    const float s = state_[0][row] += (g + (l2 ? rule.weight_decay : 0) * w).square().mean();
    const float step = rule.learning_rate / (std::sqrt(s) + rule.epsilon);
    w = (1 - (l2 ? step : rule.learning_rate) * rule.weight_decay) * w - step * g;
  }

  void apply(const Adam& rule, Index row, ArrayMap w, const ConstArrayMap& g) const {
    ArrayMap m = row_of(state_[0], row);
    ArrayMap v = row_of(state_[1], row);
    m = rule.beta1 * m + (1 - rule.beta1) * g;
    v = rule.beta2 * v + (1 - rule.beta2) * g.square();
    w -= rule.learning_rate *
         (m * mean_correction_ / ((v * variance_correction_).sqrt() + rule.epsilon) + rule.weight_decay * w);
  }

  Rule rule_;
  float* weights_;
  std::array<float*, 2> state_;
  Index width_;
  float mean_correction_ = 1;
  float variance_correction_ = 1;
};

}  // namespace jagrec::detail
