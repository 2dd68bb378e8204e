#pragma once

// Training, and recall on the held-out ratings.

#include <algorithm>
#include <cstdint>
#include <functional>
#include <iostream>
#include <numeric>
#include <random>
#include <span>
#include <utility>
#include <vector>

#include "examples/two_tower_cli/model.hpp"

namespace two_tower {

/// Teaches the model to tell each movie that a user saw next from a few that are drawn at random.
inline void train(const TwoTower<jagrec::Cpu>& model, const Catalogue& catalogue, const std::vector<History>& histories,
                  int epochs, std::uint64_t seed) {
  constexpr std::size_t viewings_per_step = 128;
  constexpr int negatives = 8;
  std::vector<std::span<const Index>> viewings;  // Each is the last of its span.
  for (const History& history : histories) {
    for (std::size_t count = 2; count <= history.seen.size(); ++count)
      viewings.emplace_back(history.seen.data(), count);
  }

  jagrec::TrainPipeline pipeline(ViewingLoss<jagrec::Cpu>{model}, jagrec::Adagrad{.learning_rate = 0.05F});
  std::mt19937_64 random(seed);
  BatchMaker maker(catalogue);
  for (int epoch = 1; epoch <= epochs; ++epoch) {
    std::ranges::shuffle(viewings, random);
    double total_loss = 0;
    for (std::size_t first = 0; first < viewings.size(); first += viewings_per_step) {
      const auto step = std::span(viewings).subspan(first, std::min(viewings_per_step, viewings.size() - first));
      std::vector<float> was_seen;
      for (const std::span<const Index> viewing : step) {
        Movies candidates{viewing.back()};
        for (int i = 0; i < negatives; ++i)
          candidates.push_back(static_cast<Index>(random() % catalogue.movie_count()));
        maker.add(viewing.first(viewing.size() - 1), candidates);
        was_seen.push_back(1);
        was_seen.resize(was_seen.size() + negatives, 0);
      }
      const float loss = pipeline.step(maker.build(), jagrec::Tensor(std::move(was_seen))).item();
      total_loss += loss * static_cast<double>(step.size());
    }
    std::cerr << "epoch " << epoch << ": loss " << total_loss / static_cast<double>(viewings.size()) << '\n';
  }
}

/// The movies that a user has not seen.
inline Movies unseen_by(const History& history, Index movie_count) {
  std::vector<bool> is_seen(movie_count);
  for (const Index movie : history.seen) is_seen[movie] = true;
  Movies unseen;
  for (Index movie = 0; movie < movie_count; ++movie) {
    if (!is_seen[movie]) unseen.push_back(movie);
  }
  return unseen;
}

/// The `count` best of `movies`, best first. Of two with one score, the earlier wins.
inline Movies best_of(const Movies& movies, const std::vector<float>& scores, Index count) {
  Movies best(movies.size());
  std::iota(best.begin(), best.end(), 0);
  count = std::min(count, std::ssize(movies));
  std::ranges::partial_sort(best, best.begin() + count, {}, [&](Index i) { return std::pair(-scores[i], i); });
  best.resize(count);
  for (Index& place : best) place = movies[place];
  return best;
}

/// Gives a user's score for each of some movies.
using Scorer = std::function<std::vector<float>(const History&, const Movies&)>;

/// Scores a movie by how many users saw it, the held-out ratings aside.
inline Scorer most_popular(const std::vector<History>& histories, Index movie_count) {
  std::vector<float> viewers(movie_count);
  for (const History& history : histories) {
    for (const Index movie : history.seen) ++viewers[movie];
  }
  return [viewers](const History& /*history*/, const Movies& movies) {
    std::vector<float> scores;
    for (const Index movie : movies) scores.push_back(viewers[movie]);
    return scores;
  };
}

/// The share of held-out movies that are among their user's `top` best, out of all that the user has not seen.
inline double recall(const Scorer& scorer, const std::vector<History>& histories, Index movie_count, Index top) {
  double found = 0;
  double held_out = 0;
  for (const History& history : histories) {
    if (history.held_out.empty()) continue;
    const Movies unseen = unseen_by(history, movie_count);
    const Movies best = best_of(unseen, scorer(history, unseen), top);
    for (const Index movie : history.held_out) found += static_cast<double>(std::ranges::count(best, movie));
    held_out += static_cast<double>(history.held_out.size());
  }
  return found / held_out;
}

}  // namespace two_tower
