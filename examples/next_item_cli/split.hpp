#pragma once

// Ratings as sequences, with each user's last held out.

#include <algorithm>
#include <cstdint>
#include <jagrec/datasets/movielens.hpp>
#include <jagrec/jagrec.hpp>
#include <random>
#include <span>
#include <string>
#include <utility>
#include <vector>

namespace next_item {

using jagrec::Index;
using Rating = jagrec::MovieLens::Rating;
/// Some of one user's ratings, oldest first.
using Ratings = std::span<const Rating>;

/// Sorts the ratings, and returns each user's. Those of one time stay in the order of the file.
inline std::vector<Ratings> sort_by_user(std::vector<Rating>& ratings) {
  std::ranges::stable_sort(ratings, {}, [](const Rating& rating) { return std::pair(rating.user, rating.timestamp); });
  std::vector<Ratings> users;
  for (auto first = ratings.begin(); first != ratings.end();) {
    const auto end = std::ranges::upper_bound(first, ratings.end(), first->user, {}, &Rating::user);
    users.emplace_back(std::exchange(first, end), end);
  }
  return users;
}

inline Ratings without_last(Ratings ratings) { return ratings.first(ratings.size() - 1); }

/// A bag for each of `histories`.
inline jagrec::ItemSequences<> as_sequences(std::span<const Ratings> histories) {
  std::vector<Index> movies;
  std::vector<Index> times;
  std::vector<Index> lengths;
  for (const Ratings history : histories) {
    for (const Rating& rating : history) {
      movies.push_back(rating.movie);
      times.push_back(rating.timestamp);
    }
    lengths.push_back(std::ssize(history));
  }
  const auto items = jagrec::JaggedTensor<Index>::from_lengths(std::move(movies), std::move(lengths));
  return {items, items.with_values(jagrec::Tensor(std::move(times)))};
}

/// Made-up ratings with a planted signal: films come in series, and a user mostly goes on to the next of one.
inline jagrec::MovieLens synthetic_ratings() {
  constexpr std::int64_t movies = 500;
  constexpr std::int64_t users = 200;
  std::mt19937_64 random(0);
  const auto below = [&](std::int64_t limit) { return static_cast<std::int64_t>(random() % limit); };
  jagrec::MovieLens data;
  for (std::int64_t movie = 0; movie < movies; ++movie) data.movies.push_back({movie, "Film " + std::to_string(movie)});
  for (std::int64_t user = 0; user < users; ++user) {
    const std::int64_t count = 5 + below(1 + below(100));
    for (std::int64_t i = 0, movie = below(movies), time = 0; i < count; ++i, time += below(100'000)) {
      data.ratings.push_back({user, movie, 5, time});
      movie = below(5) > 0 ? (movie + 1) % movies : below(1 + below(movies));
    }
  }
  return data;
}

}  // namespace next_item
