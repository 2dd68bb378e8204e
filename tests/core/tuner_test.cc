// The costs are made up, so nothing here is timed.

#include <functional>
#include <jagrec/core/tuner.hpp>

#include "tests/support/checks.hpp"

using jagrec::detail::Tuner;

namespace {

constexpr int settings = 4;

/// The setting of the last of so many calls.
int after(Tuner& tuner, unsigned calls, const std::function<float(Tuner::Turn)>& cost_of) {
  Tuner::Turn turn;
  for (unsigned call = 0; call < calls; ++call) {
    turn = tuner.next_turn(settings);
    if (turn.round >= 0) tuner.report(settings, turn, cost_of(turn));
  }
  return turn.setting;
}

}  // namespace

TEST_CASE("a tuner settles on the fastest setting despite interruptions, and later finds that another is") {
  Tuner tuner;
  const auto third_is_best = [](Tuner::Turn turn) { return turn.setting != 2 ? 1.0F : turn.round < 2 ? 50.0F : 0.9F; };
  CHECK(after(tuner, settings * Tuner::rounds + 2, third_is_best) == 2);
  const auto second_is_best = [](Tuner::Turn turn) { return turn.setting == 1 ? 1.0F : 2.0F; };
  CHECK(after(tuner, Tuner::calls_between_trials / 2, second_is_best) == 2);
  CHECK(after(tuner, Tuner::calls_between_trials, second_is_best) == 1);
}

TEST_CASE("a tuner keeps its setting when the others are level with it") {
  Tuner tuner;
  CHECK(after(tuner, 100, [](Tuner::Turn turn) { return turn.setting == 0 ? 1.0F : 0.99F; }) == 0);
}
