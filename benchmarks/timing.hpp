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

/// The sample that a `share` of them lie below.
inline double quantile(std::vector<double> samples, double share) {
  std::ranges::sort(samples);
  return samples.at(static_cast<std::size_t>(share * static_cast<double>(samples.size())));
}

inline double median(const std::vector<double>& samples) { return quantile(samples, 0.5); }

/// The median seconds of each action, when they take turns.
inline std::vector<double> median_seconds(const std::vector<std::function<void()>>& actions, int rounds) {
  std::vector<std::vector<double>> times(actions.size());
  for (int round = 0; round < rounds; ++round) {
    for (std::size_t i = 0; i < actions.size(); ++i) times[i].push_back(seconds(actions[i]));
  }
  std::vector<double> medians;
  medians.reserve(times.size());
  for (const std::vector<double>& each : times) medians.push_back(median(each));
  return medians;
}

}  // namespace benchmarks
