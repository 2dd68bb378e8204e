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
/// names, which holds every use of each. Every row starts within the first `most_float_terms` uses, so only the last
/// can have more than that.
struct UpdateTask {
  const ParameterUpdate* update = nullptr;
  Index begin = 0;
  Index end = 0;
  Uses uses{};
};

/// A task's uses, unpacked. So a kernel has few instructions for each row, and the processor has more rows in flight.
struct UseList {
  /// How many rows, and how many contributions, a kernel prefetches ahead. Both lists are padded by as many.
  static constexpr Index lookahead = 8;

  Index row_count;
  std::array<Index, most_float_terms + lookahead> rows;
  /// Of each row's contributions.
  std::array<Index, most_float_terms> ends;
  /// The last row may have as many as all the others.
  std::array<Contribution, 2 * most_float_terms + lookahead> contributions;

  /// Leaves out the last row if it has too many uses to sum in float. Returns how many it has listed.
  [[gnu::noinline]] Index fill(const Uses uses) {
    Index last = 0;
    rows[0] = uses.row(0);
    for (Index use = 1; use < std::min(uses.size(), most_float_terms); ++use) {
      ends[last] = use;
      last += uses.row(use) != uses.row(use - 1) ? 1 : 0;
      rows[last] = uses.row(use);
    }
    ends[last] = uses.size();
    std::fill_n(&rows[last + 1], lookahead, rows[last]);
    const Index last_begin = last > 0 ? ends[last - 1] : 0;
    const bool is_last_long = uses.size() - last_begin > most_float_terms;
    row_count = is_last_long ? last : last + 1;
    const Index listed = is_last_long ? last_begin : uses.size();
    if (listed > 0) list_contributions(uses.part(0, listed));
    return listed;
  }

  [[gnu::noinline]] void list_contributions(const Uses uses) {
    for (Index use = 0; use < uses.size(); ++use) contributions[use] = uses.contribution(use);
    std::fill_n(&contributions[uses.size()], lookahead, uses.contribution(uses.size() - 1));
  }
};

/// A thread's scratch. The first three have room for one row, in whole cache lines.
struct RowBuffers {
  float* sum = nullptr;
  float* widened = nullptr;
  double* totals = nullptr;
  UseList* list = nullptr;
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

/// A parameter and its state, as a rule sees them: one row of floats at a time. A `Width` other than `dynamic` is that
/// of fp32 weights.
template <class Rule, Index Width = dynamic>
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

  Index width() const { return Width != dynamic ? Width : width_; }

  /// A row of 16-bit weights is widened, and stays as it was until `close`.
  [[gnu::always_inline]] RowStep open(Index row, const float* gradient) const {
    RowStep step{width(), widened_, gradient, {}, mean_correction_, variance_correction_};
    for (int i = 0; i < state_count; ++i) step.state[i] = state_[i] + (is_row_wise ? row : row * width());
    if (is_narrow()) {
      convert(weights_.dtype, element_at(weights_, row * width_), DType::float32, widened_, width_);
    } else {
      step.weights = weights_.data<float>() + row * width();
    }
    return step;
  }

  void close(Index row) const {
    if (is_narrow()) weights_.dtype == DType::float16 ? narrow<Float16>(row) : narrow<BFloat16>(row);
  }

  /// Asks for a row, and for its state.
  [[gnu::always_inline]] void prefetch_row(Index row) const {
    prefetch_numbers(weights_.address, row, is_narrow() ? sizeof(std::uint16_t) : sizeof(float));
    if constexpr (is_row_wise) {
      prefetch(reinterpret_cast<std::uintptr_t>(state_[0] + row), into_l1_);
    } else {
      for (int i = 0; i < state_count; ++i) prefetch_numbers(state_[i], row, sizeof(float));
    }
  }

 private:
  static constexpr bool is_row_wise = std::same_as<Rule, RowWiseAdagrad>;
  static constexpr int state_count = std::same_as<Rule, Sgd> ? 0 : std::same_as<Rule, Adam> ? 2 : 1;

  bool is_narrow() const { return Width == dynamic && weights_.dtype != DType::float32; }

  [[gnu::always_inline]] void prefetch_numbers(const void* rows, Index row, Index number_bytes) const {
    const std::uintptr_t first = reinterpret_cast<std::uintptr_t>(rows) + row * width() * number_bytes;
    if constexpr (Width == dynamic) {
      prefetch_range(first, width_ * number_bytes, into_l1_);
    } else {
      prefetch<Width * sizeof(float)>(first, into_l1_);
    }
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
