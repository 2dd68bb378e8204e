#pragma once

#include <cstdint>
#include <variant>

#include "jagrec/cuda/quads.cuh"
#include "jagrec/cuda/threads.cuh"
#include "jagrec/ops/update.hpp"

// Applies a rule to one row of a parameter, which a group of threads shares in quads of four numbers. Dense and sparse
// updates both come down to this.
namespace jagrec::detail::device {

enum class RuleKind : std::uint8_t { sgd, adagrad, row_wise_adagrad, adam };

/// The settings of any UpdateRule, at one step.
struct Rule {
  RuleKind kind;
  float learning_rate;
  float epsilon = 0;
  float weight_decay = 0;
  bool is_decay_l2 = false;
  float beta1 = 0;
  float beta2 = 0;
  float mean_correction = 1;
  float variance_correction = 1;

  __host__ __device__ void correct_bias(Index step) {
    if (kind != RuleKind::adam) return;
    mean_correction = bias_correction(beta1, step);
    variance_correction = bias_correction(beta2, step);
  }
};

inline Rule rule_of(const Sgd& rule) { return {RuleKind::sgd, rule.learning_rate}; }
inline Rule rule_of(const Adagrad& rule) { return {RuleKind::adagrad, rule.learning_rate, rule.epsilon}; }

inline Rule rule_of(const RowWiseAdagrad& rule) {
  return {RuleKind::row_wise_adagrad, rule.learning_rate, rule.epsilon, rule.weight_decay,
          rule.weight_decay_mode == WeightDecay::l2};
}

inline Rule rule_of(const Adam& rule) {
  return {RuleKind::adam, rule.learning_rate, rule.epsilon, rule.weight_decay, false, rule.beta1, rule.beta2};
}

/// A parameter, as rows, with its rule and state.
struct Parameter {
  Index start;  // Of its range among those of a list of parameters.
  std::byte* weights;
  float* state[2];
  Index rows;
  Index width;
  Rule rule;
  WeightRounding rounding;
  DType dtype;
  bool has_whole_quads;  // In its weights, its state and its gradient.
  bool has_table_rate;
  bool is_refused = false;  // By `begin_step`, and so not to be written.
};

/// A parameter with a dense gradient, which the blocks from `start` on update.
struct DenseParameter : Parameter {
  const float* gradient;
  int lanes;
};

inline Parameter parameter_of(const ParameterUpdate& update, Index start) {
  const Index width = update.weight.shape.numel(1);
  Rule rule = std::visit([](const auto& own) { return rule_of(own); }, update.rule);
  rule.correct_bias(update.step);
  return {.start = start,
          .weights = update.weight.data<std::byte>(),
          .state = {update.state[0], update.state[1]},
          .rows = row_count(update.weight.shape),
          .width = width,
          .rule = rule,
          .rounding = update.rounding,
          .dtype = update.weight.dtype,
          .has_whole_quads = width % quad_size == 0 && is_aligned(update.weight.address),
          .has_table_rate = update.has_table_rate};
}

/// One thread's share of the update of a row.
template <bool IsWhole>
class RowUpdate {
 public:
  __device__ RowUpdate(const Parameter& parameter, Index row, int lane, int lanes)
      : parameter_(parameter), quads_{parameter.width}, row_(row), lane_(lane), lanes_(lanes) {}

  /// `gradient(column)` gives that quad of the row's gradient. All the group's lanes must call this.
  template <class Gradient>
  __device__ void run(const Gradient& gradient) const {
    if (parameter_.is_refused) return;
    const Index first = lane_ * quad_size;
    const bool is_row_wise = parameter_.rule.kind == RuleKind::row_wise_adagrad;
    // These are on their way while the gradient is summed.
    const float state = is_row_wise && lane_ == 0 ? __ldca(parameter_.state[0] + row_) : 0;
    Quad w = first < quads_.width ? load_weights(first) : Quad{};
    Quad g = first < quads_.width ? gradient(first) : Quad{};
    const float rate = is_row_wise ? row_wise_rate(state, w, g, gradient) : parameter_.rule.learning_rate;
#pragma unroll 1
    for (Index column = first; column < quads_.width; column += lanes_ * quad_size) {
      if (column != first) {
        w = load_weights(column);
        g = gradient(column);
      }
      store_weights(column, stepped(w, g, rate, column));
    }
  }

 private:
  /// Updates the row's state, which lane 0 has. A row of more than one quad a lane has the others summed twice, and not
  /// stored.
  template <class Gradient>
  __device__ float row_wise_rate(float state, Quad w, Quad g, const Gradient& gradient) const {
    const Rule& rule = parameter_.rule;
    const bool decays = rule.is_decay_l2 && rule.weight_decay != 0;
    const Index first = lane_ * quad_size;
    float squares = 0;
#pragma unroll 1
    for (Index column = first; column < quads_.width; column += lanes_ * quad_size) {
      if (column != first && decays) w = load_weights(column);
      if (column != first) g = gradient(column);
      if (decays) g.add(rule.weight_decay, w);
#pragma unroll
      for (const float number : g.numbers) squares += number * number;
    }
    state += group_sum(squares, lanes_) / static_cast<float>(quads_.width);
    if (lane_ == 0) parameter_.state[0][row_] = state;
    return rule.learning_rate / (sqrtf(__shfl_sync(group_mask(lanes_), state, 0, lanes_)) + rule.epsilon);
  }

  __device__ Quad stepped(Quad w, const Quad& g, float rate, Index column) const {
    const Rule& rule = parameter_.rule;
    if (rule.kind == RuleKind::adagrad) return adagrad_step(w, g, column);
    if (rule.kind == RuleKind::adam) return adam_step(w, g, column);
    const float kept = 1 - (rule.is_decay_l2 ? rate : rule.learning_rate) * rule.weight_decay;
#pragma unroll
    for (int i = 0; i < quad_size; ++i) w.numbers[i] = kept * w.numbers[i] - rate * g.numbers[i];
    return w;
  }

  __device__ Quad adagrad_step(Quad w, const Quad& g, Index column) const {
    const Rule& rule = parameter_.rule;
    Quad s = quads_.load(state_row(0), column);
#pragma unroll
    for (int i = 0; i < quad_size; ++i) {
      s.numbers[i] += g.numbers[i] * g.numbers[i];
      w.numbers[i] -= rule.learning_rate * g.numbers[i] / (sqrtf(s.numbers[i]) + rule.epsilon);
    }
    quads_.store(state_row(0), column, s);
    return w;
  }

  __device__ Quad adam_step(Quad w, const Quad& g, Index column) const {
    const Rule& rule = parameter_.rule;
    Quad m = quads_.load(state_row(0), column);
    Quad v = quads_.load(state_row(1), column);
#pragma unroll
    for (int i = 0; i < quad_size; ++i) {
      m.numbers[i] = rule.beta1 * m.numbers[i] + (1 - rule.beta1) * g.numbers[i];
      v.numbers[i] = rule.beta2 * v.numbers[i] + (1 - rule.beta2) * (g.numbers[i] * g.numbers[i]);
      const float deviation = sqrtf(v.numbers[i] * rule.variance_correction) + rule.epsilon;
      w.numbers[i] -=
          rule.learning_rate * (m.numbers[i] * rule.mean_correction / deviation + rule.weight_decay * w.numbers[i]);
    }
    quads_.store(state_row(0), column, m);
    quads_.store(state_row(1), column, v);
    return w;
  }

  __device__ float* state_row(int i) const { return parameter_.state[i] + row_ * quads_.width; }
  __device__ void* weight_row() const { return parameter_.weights + row_ * quads_.width * size_of(parameter_.dtype); }

  __device__ Quad load_weights(Index column) const {
    if (parameter_.dtype == DType::float32) return quads_.load(static_cast<const float*>(weight_row()), column);
    return quads_.load_each(weight_row(), parameter_.dtype, column);
  }

  __device__ void store_weights(Index column, const Quad& w) const {
    if (parameter_.dtype == DType::float32) return quads_.store(static_cast<float*>(weight_row()), column, w);
    parameter_.dtype == DType::float16 ? store_rounded<Float16>(column, w) : store_rounded<BFloat16>(column, w);
  }

  template <class T>
  __device__ void store_rounded(Index column, const Quad& w) const {
    T* const weights = static_cast<T*>(weight_row());
#pragma unroll
    for (int i = 0; i < quad_size; ++i) {
      const Index at = column + i;
      if (at < quads_.width) weights[at] = parameter_.rounding.round<T>(w.numbers[i], row_, at);
    }
  }

  const Parameter& parameter_;
  QuadAccess<IsWhole> quads_;
  Index row_;
  int lane_;
  int lanes_;
};

}  // namespace jagrec::detail::device
