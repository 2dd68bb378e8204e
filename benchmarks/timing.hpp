#pragma once

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <functional>
#include <vector>

namespace benchmarks {

template <class Work>
double seconds(const Work& work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

/// The median seconds of each action, when they take turns.
inline std::vector<double> median_seconds(const std::vector<std::function<void()>>& actions, int rounds) {
  std::vector<std::vector<double>> times(actions.size());
  for (int round = 0; round < rounds; ++round) {
    for (std::size_t i = 0; i < actions.size(); ++i) times[i].push_back(seconds(actions[i]));
  }
  std::vector<double> medians;
  medians.reserve(times.size());
  for (std::vector<double>& each : times) {
    std::ranges::sort(each);
    medians.push_back(each[each.size() / 2]);
  }
  return medians;
}

}  // namespace benchmarks
