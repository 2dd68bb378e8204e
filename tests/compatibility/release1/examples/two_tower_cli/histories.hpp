#pragma once

// Ratings as the model sees them: what each user watched, in order.

#include <algorithm>
#include <cstdint>
#include <jagrec/datasets/movielens.hpp>
#include <map>
#include <string>
#include <tuple>
#include <vector>

namespace two_tower {

using jagrec::Index;
using Movies = std::vector<Index>;

struct History {
  std::int64_t user = 0;
  Movies seen{};      // Oldest first.
  Movies held_out{};  // The latest, which training never sees.
};

struct Catalogue {
  std::vector<std::vector<Index>> genres_of{};  // For each movie.
  Index genre_count = 0;

  Index movie_count() const { return std::ssize(genres_of); }
};

inline Catalogue catalogue_of(const jagrec::MovieLens& data) {
  Catalogue catalogue;
  std::map<std::string, Index> numbers;
  for (const jagrec::MovieLens::Movie& movie : data.movies) {
    std::vector<Index>& genres = catalogue.genres_of.emplace_back();
    for (const std::string& genre : movie.genres)
      genres.push_back(numbers.emplace(genre, numbers.size()).first->second);
  }
  catalogue.genre_count = std::max<Index>(std::ssize(numbers), 1);
  return catalogue;
}

/// Every rating counts as a viewing, whatever its stars; a movie's first counts alone. A user keeps at least as many
/// as are held out, and one with too few for that has none held out.
inline std::vector<History> split_histories(const jagrec::MovieLens& data, Index held_out) {
  std::vector<jagrec::MovieLens::Rating> ratings = data.ratings;
  std::ranges::sort(ratings, {},
                    [](const auto& rating) { return std::tie(rating.user, rating.timestamp, rating.movie); });
  std::vector<History> histories;
  std::vector<std::size_t> last_seen_by(data.movies.size());
  for (const jagrec::MovieLens::Rating& rating : ratings) {
    if (histories.empty() || histories.back().user != rating.user) histories.push_back({rating.user});
    if (last_seen_by[rating.movie] != histories.size()) histories.back().seen.push_back(rating.movie);
    last_seen_by[rating.movie] = histories.size();
  }
  for (History& history : histories) {
    if (std::ssize(history.seen) < 2 * held_out) continue;
    history.held_out.assign(history.seen.end() - held_out, history.seen.end());
    history.seen.resize(history.seen.size() - held_out);
  }
  return histories;
}

}  // namespace two_tower
