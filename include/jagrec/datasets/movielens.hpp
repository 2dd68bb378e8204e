#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <utility>
#include <vector>

#include "jagrec/core/keys.hpp"
#include "jagrec/datasets/cells.hpp"
#include "jagrec/datasets/delimited_reader.hpp"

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
    std::int64_t timestamp = 0;
  };

  std::vector<Movie> movies{};
  std::vector<Rating> ratings{};
};

namespace detail {

/// A file whose columns are found by name in its header, in any case and order. Without a header they are in the
/// order given, and the first is a number.
class NamedColumns {
 public:
  NamedColumns(const std::filesystem::path& path, Keys names)
      : file_(open_file(path)), rows_(*file_, path.string()), names_(std::move(names)) {}

  bool next_row() {
    while (rows_.next_row()) {
      const std::vector<std::string_view>& cells = rows_.cells();
      if (std::ranges::all_of(cells, &std::string_view::empty)) continue;
      if (places_.empty() && read_header()) continue;
      if (cells.size() < width_ ||
          !std::all_of(cells.begin() + width_, cells.end(), [](auto cell) { return cell.empty(); })) {
        rows_.fail_at(std::min(cells.size(), width_), ": expected ", width_, " columns, got ", cells.size());
      }
      return true;
    }
    return false;
  }

  std::string_view cell(std::string_view name) const { return rows_.cells()[place_of(name)]; }

  std::int64_t integer(std::string_view name) const {
    if (const auto exact = parse_exactly<std::int64_t>(cell(name))) return *exact;
    const std::optional<double> number = parse_whole_number(cell(name), rows_.delimiter() != ',');
    if (!number || std::abs(*number) > 0x1p53) reject(name, "a whole number");
    return static_cast<std::int64_t>(*number);
  }

  float number(std::string_view name) const {
    std::string spelling(cell(name));
    std::ranges::replace(spelling, ',', '.');
    const std::optional<float> value = parse_exactly<float>(spelling);
    if (!value || !std::isfinite(*value)) reject(name, "a number");
    return *value;
  }

  [[noreturn]] void reject(std::string_view name, std::string_view expected) const {
    rows_.fail_at(place_of(name), " (", name, "): expected ", expected, ", got ", quoted_cell(cell(name)));
  }

 private:
  std::size_t place_of(std::string_view name) const { return places_[names_.index_of(name)]; }

  /// False if the first row is not one.
  bool read_header() {
    const std::vector<std::string_view>& cells = rows_.cells();
    const bool is_header = !parse_whole_number(cells.front(), /*decimal_comma=*/true);
    for (const std::string& name : names_) {
      const auto found = std::ranges::find(cells, lower_case(name), lower_case);
      if (is_header && found == cells.end())
        rows_.fail_at(0, ": expected a header with ", names_, ", got none named ", name);
      places_.push_back(is_header ? found - cells.begin() : places_.size());
    }
    width_ = is_header ? cells.size() : places_.size();
    while (is_header && cells[width_ - 1].empty()) --width_;
    return is_header;
  }

  std::unique_ptr<std::istream> file_;
  DelimitedReader rows_;
  Keys names_;
  std::vector<std::size_t> places_;
  std::size_t width_ = 0;
};

inline MovieLens::Movie read_movie(const NamedColumns& row) {
  MovieLens::Movie movie{row.integer("movieId"), std::string(row.cell("title"))};
  for (std::size_t at = 0; (at = movie.title.find("\"\"", at)) != std::string::npos;) movie.title.erase(at++, 1);
  for (std::string_view rest = row.cell("genres"); !rest.empty();) {
    const std::string_view genre = rest.substr(0, rest.find('|'));
    if (!genre.empty() && lower_case(genre) != "(no genres listed)") movie.genres.emplace_back(genre);
    rest.remove_prefix(std::min(genre.size() + 1, rest.size()));
  }
  return movie;
}

}  // namespace detail

/// Reads `movies.csv` and `ratings.csv` of a folder. Throws, naming the file, line and column, for a malformed row, a
/// movie that is listed twice, or a rating of one that is not listed.
inline MovieLens read_movielens(const std::filesystem::path& folder) {
  MovieLens data;
  std::unordered_map<std::int64_t, Index> places;
  for (detail::NamedColumns row(folder / "movies.csv", {"movieId", "title", "genres"}); row.next_row();) {
    if (!places.emplace(row.integer("movieId"), std::ssize(data.movies)).second) row.reject("movieId", "a new movie");
    data.movies.push_back(detail::read_movie(row));
  }
  for (detail::NamedColumns row(folder / "ratings.csv", {"userId", "movieId", "rating", "timestamp"});
       row.next_row();) {
    const auto movie = places.find(row.integer("movieId"));
    if (movie == places.end()) row.reject("movieId", "a movie of movies.csv");
    data.ratings.push_back({row.integer("userId"), movie->second, row.number("rating"), row.integer("timestamp")});
  }
  return data;
}

}  // namespace jagrec
