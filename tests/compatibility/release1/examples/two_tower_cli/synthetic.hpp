#pragma once

#include <cstdint>
#include <jagrec/datasets/movielens.hpp>
#include <random>
#include <string>

namespace two_tower {

/// Made-up ratings with a planted signal: each user takes most of their movies from one genre, and within a genre
/// some movies are more popular than others.
inline jagrec::MovieLens synthetic_ratings() {
  constexpr std::int64_t genres = 12;
  constexpr std::int64_t movies_per_genre = 100;
  constexpr std::int64_t users = 600;
  constexpr std::int64_t ratings_per_user = 40;
  std::mt19937_64 random(0);
  const auto below = [&](std::int64_t limit) { return static_cast<std::int64_t>(random() % limit); };

  jagrec::MovieLens data;
  for (std::int64_t movie = 0; movie < genres * movies_per_genre; ++movie) {
    data.movies.push_back(
        {movie, "Movie " + std::to_string(movie), {"Genre " + std::to_string(movie / movies_per_genre)}});
  }
  for (std::int64_t user = 0; user < users; ++user) {
    for (std::int64_t time = 0; time < ratings_per_user; ++time) {
      const std::int64_t genre = below(5) > 0 ? user % genres : below(genres);
      data.ratings.push_back({user, genre * movies_per_genre + below(1 + below(movies_per_genre)), 5, time});
    }
  }
  return data;
}

}  // namespace two_tower
