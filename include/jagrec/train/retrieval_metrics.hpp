#pragma once

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "jagrec/ops/scalars.hpp"
#include "jagrec/sparse/jagged_tensor.hpp"

// Metrics of ranked lists. `ranked` is [B, k], with each user's best id first, as `top_items` gives them. `relevant`
// has a bag of ids for each user, or one id. Their weights, if any, are their gains, which otherwise are 1. As in
// torchmetrics, a user without a relevant id counts as 0. Each throws if there are no users.
namespace jagrec {
namespace detail {

/// The mean of `measure(found, all)`: the gain at each rank of a user's list, and the gains of all their relevant ids.
inline double mean_over_users(std::string_view metric, const Tensor<Index>& ranked, const JaggedTensor<Index>& relevant,
                              double (*measure)(const std::vector<float>&, std::vector<float>)) {
  const Index users = relevant.bag_count();
  if (ranked.rank() != 2 || ranked.size(0) != users || users == 0 || relevant.values().rank() != 1) {
    fail(metric, "expected ranked ids of [B, k] for 1 or more users, and relevant ids for each, got ", ranked.type(),
         " and ", users, " bags of ", relevant.values().type());
  }
  double total = 0;
  for (Index user = 0; user < users; ++user) {
    const Bag<Index> bag = relevant[user];
    std::unordered_map<Index, float> gains;
    std::vector<float> all;
    for (Index i = 0; i < bag.length(); ++i) {
      const float gain = bag.weights().empty() ? 1 : bag.weights()[i];
      if (!(gain >= 0) || !std::isfinite(gain))
        fail(metric, "expected gains of 0 or more, got ", gain, " for user ", user);
      if (gains.emplace(bag[i], gain).second) all.push_back(gain);
    }
    // An id that a list repeats counts once, and −1 only fills a list up.
    std::vector<float> found = {};
    for (const Index id : std::span(ranked.data() + user * ranked.row_stride(), ranked.size(1))) {
      const auto entry = gains.extract(id);
      found.push_back(entry && id != -1 ? entry.mapped() : 0);
    }
    total += measure(found, std::move(all));
  }
  return total / static_cast<double>(users);
}

inline double discounted_gain(std::span<const float> gains) {
  double sum = 0;
  for (double rank = 1; const float gain : gains) sum += gain / std::log2(++rank);
  return sum;
}

inline JaggedTensor<Index> as_bags_of_one(const Tensor<Index>& ids) {
  return JaggedTensor<Index>::from_offsets(ids, arange(ids.numel() + 1));
}

}  // namespace detail

namespace no_adl {

/// The share of users who have a relevant id in their list.
inline double hit_rate(const Tensor<Index>& ranked, const JaggedTensor<Index>& relevant) {
  // NOLINTNEXTLINE(performance-unnecessary-value-param)
  return detail::mean_over_users("hit_rate", ranked, relevant, [](const std::vector<float>& found, std::vector<float>) {
    return std::ranges::any_of(found, [](float gain) { return gain > 0; }) ? 1.0 : 0.0;
  });
}

inline double hit_rate(const Tensor<Index>& ranked, const Tensor<Index>& relevant) {
  return hit_rate(ranked, detail::as_bags_of_one(relevant));
}

/// The mean over users of Σ gain / log₂(rank + 1), divided by that of the best list of k.
inline double ndcg(const Tensor<Index>& ranked, const JaggedTensor<Index>& relevant) {
  return detail::mean_over_users("ndcg", ranked, relevant, [](const std::vector<float>& found, std::vector<float> all) {
    std::ranges::sort(all, std::greater());
    all.resize(found.size());
    const double best = detail::discounted_gain(all);
    return best > 0 ? detail::discounted_gain(found) / best : 0;
  });
}

inline double ndcg(const Tensor<Index>& ranked, const Tensor<Index>& relevant) {
  return ndcg(ranked, detail::as_bags_of_one(relevant));
}

}  // namespace no_adl
}  // namespace jagrec
