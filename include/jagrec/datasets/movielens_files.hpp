#pragma once

#include <algorithm>
#include <array>
#include <filesystem>
#include <iterator>
#include <optional>
#include <string>
#include <string_view>
#include <system_error>
#include <vector>

#include "jagrec/core/error.hpp"
#include "jagrec/core/keys.hpp"
#include "jagrec/datasets/cells.hpp"

// Which files of a folder are MovieLens's ratings and movies.
namespace jagrec::detail {

struct MovieLensForm {
  std::string_view ratings, movies;
};

/// RecBole's NAME.inter and NAME.item come besides these.
inline constexpr std::array<MovieLensForm, 4> movielens_forms{{
    {"ratings.csv", "movies.csv"},  // 20M and every later release
    {"rating.csv", "movie.csv"},    // Kaggle's copy of 20M
    {"ratings.dat", "movies.dat"},  // 1M and 10M
    {"u.data", "u.item"},           // 100K
}};

inline std::string lower_name(const std::filesystem::path& path) { return lower_case(path.filename().string()); }

/// The entries of a folder whose names, in lower case, are wanted. It leaves out hidden ones, such as macOS adds.
template <class Predicate>
std::vector<std::filesystem::path> entries_of(const std::filesystem::path& folder, const Predicate& is_wanted) {
  std::vector<std::filesystem::path> entries;
  std::error_code unreadable;
  for (const auto& entry : std::filesystem::directory_iterator(folder.empty() ? "." : folder, unreadable)) {
    const std::string name = lower_name(entry.path());
    if (!name.starts_with('.') && is_wanted(name)) entries.push_back(entry.path());
  }
  std::ranges::sort(entries);
  return entries;
}

inline Keys names_of(const std::vector<std::filesystem::path>& paths) {
  return std::vector<std::string>(paths.begin(), paths.end());
}

inline std::vector<std::filesystem::path> ratings_files_in(const std::filesystem::path& folder) {
  if (std::error_code absent; exists(folder / "ratings.csv", absent) && exists(folder / "movies.csv", absent))
    return {folder / "ratings.csv"};
  return entries_of(folder, [](std::string_view name) {
    return name.ends_with(".inter") || std::ranges::count(movielens_forms, name, &MovieLensForm::ratings) > 0;
  });
}

/// The one file of ratings in a folder, or in a folder within it, where unpacking often leaves it.
inline std::filesystem::path find_ratings_file(const std::filesystem::path& folder) {
  std::vector<std::filesystem::path> found = ratings_files_in(folder);
  if (found.empty()) {
    for (const std::filesystem::path& inner : entries_of(folder, [](std::string_view) { return true; }))
      std::ranges::copy(ratings_files_in(inner), std::back_inserter(found));
  }
  if (found.empty()) {
    fail(ErrorKind::bad_file, folder.string(),
         "expected a folder with ratings.csv, rating.csv, ratings.dat, u.data or NAME.inter, got none. "
         "Unpack the download, or give the path of the file of ratings");
  }
  if (found.size() > 1)
    fail(ErrorKind::bad_file, folder.string(), "expected one file of ratings, got ", names_of(found),
         ". Give the path of the one to read");
  return found.front();
}

/// The file of movies beside `ratings`: the one of its form, or for a name such as u1.base, the only one there.
/// Throws if there is none, its form has one, and `may_be_absent` is false.
inline std::optional<std::filesystem::path> find_movies_file(const std::filesystem::path& ratings, bool may_be_absent) {
  const auto* const form = std::ranges::find(movielens_forms, lower_name(ratings), &MovieLensForm::ratings);
  const bool has_form = form != movielens_forms.end();
  const std::string partner = has_form ? std::string(form->movies) : lower_name(ratings.stem()) + ".item";
  auto found = entries_of(ratings.parent_path(), [&](std::string_view name) { return name == partner; });
  if (found.empty() && !has_form) {
    found = entries_of(ratings.parent_path(), [](std::string_view name) {
      return name.ends_with(".item") || std::ranges::count(movielens_forms, name, &MovieLensForm::movies) > 0;
    });
  }
  if (found.size() > 1)
    fail(ErrorKind::bad_file, ratings.string(), "expected one file of movies beside it, got ", names_of(found));
  if (found.empty() && has_form && !may_be_absent) {
    fail(ErrorKind::bad_file, (ratings.parent_path() / partner).string(),
         "cannot open it: there is no such file. To do without titles and "
         "genres, give the path of ",
         ratings.filename().string());
  }
  return found.empty() ? std::nullopt : std::optional(found.front());
}

/// GroupLens published 100K and 1M in Latin-1, and the rest in UTF-8. Of 1M and 10M, only 1M has users.dat.
inline bool is_published_in_latin1(const std::filesystem::path& movies) {
  const auto is_users = [](std::string_view name) { return name == "users.dat"; };
  return lower_name(movies) == "u.item" ||
         (lower_name(movies) == "movies.dat" && !entries_of(movies.parent_path(), is_users).empty());
}

}  // namespace jagrec::detail
