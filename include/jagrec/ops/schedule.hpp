#pragma once

#include <cmath>
#include <cstdint>
#include <numbers>

#include "jagrec/core/linkage.hpp"
#include "jagrec/core/shape.hpp"

namespace jagrec {

/// How a learning rate falls after its warm-up.
enum class RateDecay : std::uint8_t {
  none,
  linear,       ///< To `final_factor` at `total_steps`, where it stays.
  cosine,       ///< Likewise, along half a cosine.
  inverse_sqrt  ///< As √(`warmup_steps` / step), but never below `final_factor`.
};

/// What an optimizer multiplies its learning rates by. It follows from the number of steps alone, so a run that resumes
/// from a checkpoint goes on where it was.
struct LearningRateSchedule {
  /// Step s of these, counted from 1, gets s / `warmup_steps`.
  Index warmup_steps = 0;
  RateDecay decay = RateDecay::none;
  /// For a linear or a cosine decay. It counts the warm-up.
  Index total_steps = 0;
  float final_factor = 0;

  /// For the step after `steps` have been taken. Throws if a setting is out of range.
  float factor(Index steps) const;
};

namespace detail {

/// Of a schedule whose settings are in range.
JAGREC_HOST_DEVICE inline float schedule_factor(const LearningRateSchedule& schedule, Index steps) {
  const auto [warmup_steps, decay, total_steps, final_factor] = schedule;
  const auto ratio = [](Index a, Index b) { return static_cast<double>(a) / static_cast<double>(b); };
  if (steps < warmup_steps) return static_cast<float>(ratio(steps + 1, warmup_steps));
  if (decay == RateDecay::none) return 1;
  if (decay == RateDecay::inverse_sqrt)
    return ::fmaxf(static_cast<float>(::sqrt(ratio(warmup_steps > 0 ? warmup_steps : 1, steps + 1))), final_factor);
  const double done = ::fmin(ratio(steps - warmup_steps, total_steps - warmup_steps), 1.0);
  const double left = decay == RateDecay::linear ? 1 - done : (1 + ::cos(std::numbers::pi * done)) / 2;
  return static_cast<float>(final_factor + (1 - final_factor) * left);
}

}  // namespace detail

inline float LearningRateSchedule::factor(Index steps) const {
  const bool ends = decay == RateDecay::linear || decay == RateDecay::cosine;
  const bool is_share = final_factor >= 0 && final_factor <= 1;
  if (warmup_steps < 0 || (ends && total_steps <= warmup_steps) || !is_share) {
    detail::fail("LearningRateSchedule",
                 "expected 0 or more warmup_steps, more total_steps, and a final_factor from 0 to 1, got ",
                 warmup_steps, ", ", total_steps, " and ", final_factor);
  }
  return detail::schedule_factor(*this, steps);
}

}  // namespace jagrec
