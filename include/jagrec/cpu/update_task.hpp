#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <concepts>
#include <cstdint>
#include <span>

#include "jagrec/cpu/occurrences.hpp"
#include "jagrec/cpu/simd/sets.hpp"
#include "jagrec/formats/convert.hpp"
#include "jagrec/ops/update.hpp"

namespace jagrec::detail {

/// Rows of one parameter that a thread updates: [begin, end) if its gradient is dense, otherwise those that `uses`
/// names, which holds every use of each.
struct UpdateTask {
  static constexpr Index most_rows = 2048;  // That `uses` may name.

  const ParameterUpdate* update = nullptr;
  Index begin = 0;
  Index end = 0;
  Uses uses{};
};

/// A thread's scratch. Each has room for one row, in whole cache lines.
struct RowBuffers {
  float* sum = nullptr;
  float* widened = nullptr;
  double* totals = nullptr;
};

/// Adds to `sum`, which is of one piece of a row's uses, the total of any earlier pieces, and keeps the new total.
[[gnu::noinline]] inline void add_up_pieces(const RowBuffers& buffers, Index width, bool has_earlier) {
  for (Index i = 0; i < width; ++i) {
    buffers.totals[i] = (has_earlier ? buffers.totals[i] : 0) + buffers.sum[i];
    buffers.sum[i] = static_cast<float>(buffers.totals[i]);
  }
}

/// One row's weights, gradient and optimizer state, and Adam's bias corrections.
struct RowStep {
  Index width = 0;
  float* weights = nullptr;
  const float* gradient = nullptr;
  std::array<float*, 2> state{};
  float mean_correction = 1;
  float variance_correction = 1;
};

/// A parameter and its state, as a rule sees them: one row of floats at a time.
template <class Rule>
class ParameterRows {
 public:
  /// `widened` has room for a row.
  ParameterRows(const Rule& rule, const ParameterUpdate& update, float* widened)
      : weights_(update.weight),
        state_(update.state),
        width_(weights_.shape.numel(1)),
        widened_(widened),
        rounding_(update.rounding) {
    if constexpr (std::same_as<Rule, Adam>) {
      mean_correction_ = bias_correction(rule.beta1, update.step);
      variance_correction_ = bias_correction(rule.beta2, update.step);
    }
  }

  Index width() const { return width_; }

  /// A row of 16-bit weights is widened, and stays as it was until `close`.
  RowStep open(Index row, const float* gradient) const {
    RowStep step{width_, widened_, gradient, {}, mean_correction_, variance_correction_};
    for (int i = 0; i < state_count; ++i) step.state[i] = state_[i] + (is_row_wise ? row : row * width_);
    if (is_narrow()) {
      convert(weights_.dtype, element_at(weights_, row * width_), DType::float32, widened_, width_);
    } else {
      step.weights = weights_.data<float>() + row * width_;
    }
    return step;
  }

  void close(Index row) const {
    if (is_narrow()) weights_.dtype == DType::float16 ? narrow<Float16>(row) : narrow<BFloat16>(row);
  }

  /// Asks for a row, and for its state.
  [[gnu::always_inline]] void prefetch_row(Index row) const {
    prefetch_part(weights_.address, row, width_ * (is_narrow() ? sizeof(std::uint16_t) : sizeof(float)));
    for (int i = 0; i < state_count; ++i) prefetch_part(state_[i], row, (is_row_wise ? 1 : width_) * sizeof(float));
  }

 private:
  static constexpr bool is_row_wise = std::same_as<Rule, RowWiseAdagrad>;
  static constexpr int state_count = std::same_as<Rule, Sgd> ? 0 : std::same_as<Rule, Adam> ? 2 : 1;

  bool is_narrow() const { return weights_.dtype != DType::float32; }

  [[gnu::always_inline]] void prefetch_part(const void* rows, Index row, Index row_bytes) const {
    prefetch_range(reinterpret_cast<std::uintptr_t>(rows) + row * row_bytes, row_bytes, into_l1_);
  }

  template <class T>
  [[gnu::noinline]] void narrow(Index row) const {
    T* const weights = weights_.data<T>() + row * width_;
    const WeightRounding rounding = rounding_;  // A copy stays in registers.
    for (Index i = 0; i < width_; ++i) weights[i] = rounding.round<T>(widened_[i], row, i);
  }

  TensorRef weights_;
  std::array<float*, 2> state_;
  Index width_;
  float* widened_;
  WeightRounding rounding_;
  float mean_correction_ = 1;
  float variance_correction_ = 1;
  bool into_l1_ = prefers_prefetch_into_l1();
};

}  // namespace jagrec::detail

// Not on Eigen, whose vectors are only as wide as the user's -m flags allow.
#define JAGREC_KERNELS "jagrec/cpu/update_rules.inc"
#include "jagrec/cpu/simd/for_each_set.inc"

#define JAGREC_KERNELS "jagrec/cpu/update_task.inc"
#include "jagrec/cpu/simd/for_each_set.inc"
