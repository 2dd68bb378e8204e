#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <map>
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

inline double mean_log_loss(std::string_view metric, std::span<const float> probabilities,
                            std::span<const float> labels, double margin) {
  check_labels(metric, probabilities, labels);
  double total = 0;
  for (std::size_t i = 0; i < labels.size(); ++i) {
    const double probability = probabilities[i];
    if (probability < 0 || probability > 1) {
      fail(metric, "expected probabilities in [0, 1], got ", probability, " for sample ", i);
    }
    total -= std::log(std::clamp(labels[i] == 1 ? probability : 1 - probability, margin, 1 - margin));
  }
  return total / static_cast<double>(labels.size());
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
  return detail::mean_log_loss("log_loss", probabilities, labels, std::numeric_limits<float>::epsilon());
}

/// That loss over the loss of always predicting the share of positives, so below 1 is better than that. As in
/// TorchRec's NE, probabilities are moved only 1e-12 away from 0 and 1. Throws unless both labels occur.
inline double normalized_entropy(std::span<const float> probabilities, std::span<const float> labels) {
  const double loss = detail::mean_log_loss("normalized_entropy", probabilities, labels, 1e-12);
  const double share = static_cast<double>(std::ranges::count(labels, 1.0F)) / static_cast<double>(labels.size());
  if (share == 0 || share == 1) detail::fail("normalized_entropy", "expected both labels, got only ", labels.front());
  return loss / -(share * std::log(share) + (1 - share) * std::log(1 - share));
}

/// The mean of each group's `auc`, where `groups` has an id for each sample, such as its user's, in any order. As in
/// TorchRec's GAUC, a group is left out if its labels or its scores are all the same. Throws if all are left out.
inline double grouped_auc(std::span<const float> scores, std::span<const float> labels,
                          std::span<const std::int64_t> groups) {
  detail::check_labels("grouped_auc", scores, labels);
  if (groups.size() != scores.size())
    detail::fail("grouped_auc", "expected a group for each of ", scores.size(), " scores, got ", groups.size());
  struct Group {
    std::vector<float> scores;
    std::vector<float> labels;
  };
  std::map<std::int64_t, Group> by_id;
  for (std::size_t i = 0; i < scores.size(); ++i) {
    Group& group = by_id[groups[i]];
    group.scores.push_back(scores[i]);
    group.labels.push_back(labels[i]);
  }
  const auto varies = [](const std::vector<float>& all) { return std::ranges::min(all) != std::ranges::max(all); };
  double total = 0;
  double counted = 0;
  for (const auto& [id, group] : by_id) {
    if (!varies(group.labels) || !varies(group.scores)) continue;
    total += auc(group.scores, group.labels);
    ++counted;
  }
  if (counted == 0)
    detail::fail("grouped_auc", "expected a group with both labels and with different scores, got none");
  return total / counted;
}

}  // namespace jagrec
