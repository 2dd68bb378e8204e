#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <limits>
#include <span>
#include <string_view>
#include <vector>

#include "jagrec/core/error.hpp"

namespace jagrec {
namespace detail {

inline void check_labels(std::string_view metric, std::span<const float> scores, std::span<const float> labels) {
  if (scores.size() != labels.size())
    fail(metric, "expected a label for each of ", scores.size(), " scores, got ", labels.size());
  if (scores.empty()) fail(metric, "expected at least one sample, got none");
  for (std::size_t i = 0; i < labels.size(); ++i) {
    if (labels[i] != 0 && labels[i] != 1) fail(metric, "expected labels of 0 or 1, got ", labels[i], " for sample ", i);
    if (std::isnan(scores[i])) fail(metric, "expected scores that are numbers, got NaN for sample ", i);
  }
}

}  // namespace detail

/// The exact area under the ROC curve: the chance that a positive sample outscores a negative one, where a tie counts
/// half. Labels are 0 or 1. Throws unless both occur.
inline double auc(std::span<const float> scores, std::span<const float> labels) {
  detail::check_labels("auc", scores, labels);
  std::vector<float> positives;
  std::vector<float> negatives;
  for (std::size_t i = 0; i < scores.size(); ++i) (labels[i] == 1 ? positives : negatives).push_back(scores[i]);
  if (positives.empty() || negatives.empty()) detail::fail("auc", "expected both labels, got only ", labels.front());
  std::sort(positives.begin(), positives.end());
  std::sort(negatives.begin(), negatives.end());

  double wins = 0;
  std::size_t below = 0;
  std::size_t not_above = 0;
  for (const float score : positives) {
    while (below < negatives.size() && negatives[below] < score) ++below;
    while (not_above < negatives.size() && negatives[not_above] <= score) ++not_above;
    wins += static_cast<double>(below + not_above) / 2;
  }
  return wins / static_cast<double>(positives.size()) / static_cast<double>(negatives.size());
}

/// The mean negative log-likelihood of labels of 0 or 1. Probabilities are first moved at least a float's epsilon away
/// from 0 and 1, so one confident mistake is costly but not infinite.
inline double log_loss(std::span<const float> probabilities, std::span<const float> labels) {
  detail::check_labels("log_loss", probabilities, labels);
  constexpr double margin = std::numeric_limits<float>::epsilon();
  double total = 0;
  for (std::size_t i = 0; i < labels.size(); ++i) {
    const double probability = probabilities[i];
    if (probability < 0 || probability > 1) {
      detail::fail("log_loss", "expected probabilities in [0, 1], got ", probability, " for sample ", i);
    }
    total -= std::log(std::clamp(labels[i] == 1 ? probability : 1 - probability, margin, 1 - margin));
  }
  return total / static_cast<double>(labels.size());
}

}  // namespace jagrec
