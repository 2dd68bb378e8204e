#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <limits>
#include <optional>
#include <string>
#include <string_view>
#include <system_error>
#include <unordered_map>
#include <utility>
#include <vector>

#include "jagrec/core/keys.hpp"
#include "jagrec/datasets/cells.hpp"
#include "jagrec/datasets/movielens_files.hpp"
#include "jagrec/datasets/named_columns.hpp"

namespace jagrec {

/// GroupLens's film ratings, in the order of their files.
struct MovieLens {
  struct Movie {
    std::int64_t id = 0;
    std::string title{};
    std::vector<std::string> genres{};
  };

  struct Rating {
    std::int64_t user = 0;
    Index movie = 0;  ///< Its place in `movies`, and not its id.
    float stars = 0;
    std::int64_t timestamp = 0;  ///< In seconds since 1970.
  };

  std::vector<Movie> movies{};
  std::vector<Rating> ratings{};
};

namespace detail {

/// What GroupLens calls each column, and then what RecBole, Recommenders, LensKit, Surprise and TFDS do.
struct MovieLensNames {
  Keys user{"userId", "user", "uid"};
  Keys movie{"movieId", "item_id", "movie", "item", "iid"};
  Keys rating{"rating", "user_rating"};
  Keys timestamp{"timestamp", "unix_timestamp"};
  Keys title{"title", "movie_title", "movie_name"};
  Keys genres{"genres", "genre", "movie_genres", "class", "type"};
  /// 100K has a column of 0 or 1 for each.
  Keys genre_flags{"unknown",     "Action", "Adventure", "Animation", "Children's", "Comedy",  "Crime",
                   "Documentary", "Drama",  "Fantasy",   "Film-Noir", "Horror",     "Musical", "Mystery",
                   "Romance",     "Sci-Fi", "Thriller",  "War",       "Western"};
};

inline const MovieLensNames& movielens_names() {
  static const MovieLensNames names;
  return names;
}

inline std::string latin1_to_utf8(std::string_view latin1) {
  const std::vector<unsigned char> code_points(latin1.begin(), latin1.end());
  const std::u8string utf8 = std::filesystem::path(std::u32string(code_points.begin(), code_points.end())).u8string();
  return {utf8.begin(), utf8.end()};
}

/// The columns that describe a movie, in a file of movies or joined to the ratings. All but the id may be absent.
class MovieColumns {
 public:
  explicit MovieColumns(const NamedColumns& table)
      : table_(table),
        id_(table.require(movielens_names().movie)),
        title_(table.find(movielens_names().title)),
        genres_(table.find(movielens_names().genres)) {
    if (genres_) return;
    for (const std::string& genre : movielens_names().genre_flags) {
      if (const std::optional<std::size_t> column = table.find({genre})) flags_.emplace_back(genre, *column);
    }
  }

  std::size_t id() const { return id_; }
  bool has_genres() const { return genres_ || !flags_.empty(); }

  /// Of the table's current row.
  MovieLens::Movie read() const {
    MovieLens::Movie movie{table_.integer(id_), std::string(title_ ? table_.cell(*title_) : "")};
    for (std::size_t at = 0; (at = movie.title.find("\"\"", at)) != std::string::npos;) movie.title.erase(at++, 1);
    if (genres_) movie.genres = listed_genres(*genres_);
    for (const auto& [genre, column] : flags_) {
      const std::int64_t flag = table_.integer(column, "0 or 1");
      if (flag != 0 && flag != 1) table_.reject(column, "0 or 1");
      if (flag == 1) movie.genres.push_back(genre);
    }
    return movie;
  }

 private:
  std::vector<std::string> listed_genres(std::size_t column) const {
    std::string_view rest = table_.cell(column);
    if (is_missing(rest) || lower_case(rest) == "(no genres listed)") return {};
    if (rest.starts_with('[')) table_.reject(column, "names of genres with bars between them");
    // RecBole's type token_seq has spaces between its words.
    const std::string_view separators =
        lower_case(table_.name_of(column)).find(":token") != std::string::npos ? "| " : "|";
    std::vector<std::string> genres;
    while (!rest.empty()) {
      const std::string_view genre = rest.substr(0, rest.find_first_of(separators));
      if (!genre.empty()) genres.emplace_back(genre);
      rest.remove_prefix(std::min(genre.size() + 1, rest.size()));
    }
    return genres;
  }

  const NamedColumns& table_;
  std::size_t id_;
  std::optional<std::size_t> title_;
  std::optional<std::size_t> genres_;
  std::vector<std::pair<std::string, std::size_t>> flags_;
};

/// Each movie's place in `MovieLens::movies`, by its id.
using MoviePlaces = std::unordered_map<std::int64_t, Index>;

inline std::vector<MovieLens::Movie> read_movies(const std::filesystem::path& file, MoviePlaces& places) {
  const MovieLensNames& names = movielens_names();
  std::vector<std::string> usual_names{"movieId", "title", "genres"};
  if (lower_name(file) == "u.item") {
    usual_names = {"movieId", "title", "release date", "video release date", "IMDb URL"};
    usual_names.insert(usual_names.end(), names.genre_flags.begin(), names.genre_flags.end());
  }
  NamedColumns table(file, usual_names);
  const MovieColumns columns(table);
  table.require(names.title);
  if (!columns.has_genres()) table.require(names.genres);

  const bool is_latin1 = is_published_in_latin1(file);
  std::vector<MovieLens::Movie> movies;
  while (table.next_row()) {
    MovieLens::Movie movie = columns.read();
    if (!places.emplace(movie.id, std::ssize(movies)).second) table.reject(columns.id(), "a new movie");
    if (is_latin1) movie.title = latin1_to_utf8(movie.title);
    movies.push_back(std::move(movie));
  }
  return movies;
}

inline float read_stars(const NamedColumns& table, std::size_t column) {
  const std::optional<double> stars = parse_small_number(table.cell(column));
  if (!stars || std::abs(*stars) > std::numeric_limits<float>::max()) table.reject(column, "a number");
  constexpr double top_of_any_scale = 100;
  if (!table.has_header() && *stars > top_of_any_scale)
    table.reject(column, "a rating, since without a header the columns are user, movie, rating and timestamp");
  return static_cast<float>(*stars);
}

inline std::int64_t read_timestamp(const NamedColumns& table, std::size_t column) {
  const std::string_view cell = table.cell(column);
  const std::optional<std::int64_t> date = cell.find('-') == 4 ? parse_date(cell) : std::nullopt;
  return date ? *date : table.integer(column, "whole seconds since 1970, or a time in UTC such as 2005-04-30 23:59:00");
}

}  // namespace detail

/// Reads MovieLens from a folder as it was downloaded and unpacked: any release of GroupLens's, Kaggle's copy, or
/// RecBole's. `path` may instead be a file of ratings. Its movies then come from the file of movies beside it, or if
/// there is none, from its own rows, in the order of their first ratings.
///
/// Throws if a folder has no file of ratings or several. Throws, naming the file, line and column, for a malformed row,
/// a movie that is listed twice, or a rating of one that is not listed.
inline MovieLens read_movielens(const std::filesystem::path& path) {
  std::error_code absent;
  const bool is_folder = std::filesystem::is_directory(path.empty() ? "." : path, absent);
  const std::filesystem::path ratings_file = is_folder ? detail::find_ratings_file(path) : path;
  detail::NamedColumns table(ratings_file, {"userId", "movieId", "rating", "timestamp"});
  const detail::MovieLensNames& names = detail::movielens_names();
  const std::size_t user = table.require(names.user);
  const std::size_t movie = table.require(names.movie);
  const std::size_t stars = table.require(names.rating);
  const std::size_t timestamp = table.require(names.timestamp);

  MovieLens data;
  detail::MoviePlaces places;
  const auto movies_file = detail::find_movies_file(ratings_file, !is_folder || table.find(names.title));
  const auto joined = movies_file ? std::nullopt : std::optional(detail::MovieColumns(table));
  if (movies_file) data.movies = detail::read_movies(*movies_file, places);
  while (table.next_row()) {
    const auto [place, is_new] = places.try_emplace(table.integer(movie), std::ssize(data.movies));
    if (is_new && movies_file) table.reject(movie, "a movie of " + movies_file->filename().string());
    if (is_new && joined) data.movies.push_back(joined->read());
    data.ratings.push_back({table.integer(user), place->second, detail::read_stars(table, stars),
                            detail::read_timestamp(table, timestamp)});
  }
  return data;
}

}  // namespace jagrec
