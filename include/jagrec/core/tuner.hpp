#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdint>

#include "jagrec/core/dtype.hpp"

namespace jagrec::detail {

/// Finds the fastest of a few settings that give the same results, by timing the calls that are made anyway. A trial
/// gives each setting a few calls in turn. Trials recur, since traffic changes and a first one may meet cold memory.
/// Any number of threads may use it at once.
class Tuner {
 public:
  static constexpr int most_settings = 6;
  static constexpr int rounds = 5;
  /// A trial then takes under 1% of the calls.
  static constexpr std::uint32_t calls_between_trials = 4096;

  /// The setting for one call. Only the calls of a trial have a round.
  struct Turn {
    int setting = 0;
    int round = -1;
  };

  /// Calls `body(setting)`, with a setting below `settings`. `work` is anything in proportion to its usual time.
  template <class Body>
  void run(int settings, Index work, const Body& body) {
    using Clock = std::chrono::steady_clock;
    const Turn turn = next_turn(settings);
    if (turn.round < 0) return body(turn.setting);
    const Clock::time_point start = Clock::now();
    body(turn.setting);
    const std::chrono::duration<float> elapsed = Clock::now() - start;
    report(settings, turn, elapsed.count() / static_cast<float>(std::max<Index>(work, 1)));
  }

  Turn next_turn(int settings) {
    // The first call of all also allocates, so it is not timed.
    const auto call = static_cast<int>((calls_.fetch_add(1, std::memory_order_relaxed) - 1) % calls_between_trials);
    if (call >= settings * rounds) return {best_.load(std::memory_order_relaxed)};
    // Each round starts one further on, so that no setting keeps step with a pattern in the calls.
    return {(call + call / settings) % settings, call / settings};
  }

  /// The best setting stays unless another is clearly faster. A median leaves out calls that were interrupted.
  [[gnu::noinline]] void report(int settings, Turn turn, float cost) {
    constexpr float margin = 0.98F;
    costs_[turn.setting][turn.round].store(cost, std::memory_order_relaxed);
    if (turn.round + 1 < rounds || turn.setting != (settings - 1 + turn.round) % settings) return;
    int best = best_.load(std::memory_order_relaxed);
    float least = margin * median_of(best);
    for (int setting = 0; setting < settings; ++setting) {
      if (const float own = median_of(setting); own > 0 && own < least) {
        least = own;
        best = setting;
      }
    }
    best_.store(best, std::memory_order_relaxed);
  }

 private:
  /// A call that threw, or has yet to end, has its cost from the last trial, or 0.
  float median_of(int setting) const {
    std::array<float, rounds> own{};
    std::ranges::copy(costs_[setting], own.begin());
    std::ranges::sort(own);
    return own[rounds / 2];
  }

  std::atomic<std::uint32_t> calls_{0};
  std::atomic<int> best_{0};
  std::array<std::array<std::atomic<float>, rounds>, most_settings> costs_{};
};

}  // namespace jagrec::detail
