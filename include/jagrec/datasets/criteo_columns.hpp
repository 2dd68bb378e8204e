#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <numeric>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "jagrec/core/keys.hpp"
#include "jagrec/datasets/cells.hpp"
#include "jagrec/datasets/delimited_reader.hpp"

namespace jagrec::detail {

/// Where a file keeps Criteo's label, 13 counts and 26 categories.
struct CriteoColumns {
  static constexpr std::size_t dense_count = 13;
  static constexpr std::size_t sparse_count = 26;
  static constexpr std::size_t feature_count = dense_count + sparse_count;

  std::size_t count = 0;
  std::optional<std::size_t> label{};
  /// A lone column before the features, with no name that says whether it is a label or an id.
  bool label_may_be_id = false;
  /// Whether the last cell of each row is no column but only follows a delimiter.
  bool ends_with_delimiter = false;
  std::array<std::size_t, feature_count> features{};
  /// The first row, if it was one of names.
  std::vector<std::string> header{};

  /// Kaggle's name for a feature.
  static std::string name_of(std::size_t feature) {
    return feature < dense_count ? text('I', feature + 1) : text('C', feature - dense_count + 1);
  }
};

/// The feature that a header names, as Kaggle does (I1, C1) or as TorchRec does (int_0, cat_0).
inline std::optional<std::size_t> feature_named(std::string_view name) {
  struct Family {
    std::string_view prefix;
    std::size_t first_number, first_feature, count;
  };
  constexpr std::size_t dense = CriteoColumns::dense_count;
  constexpr std::size_t sparse = CriteoColumns::sparse_count;
  for (const Family& family : {Family{"i", 1, 0, dense}, Family{"c", 1, dense, sparse}, Family{"int_", 0, 0, dense},
                               Family{"cat_", 0, dense, sparse}}) {
    if (!name.starts_with(family.prefix)) continue;
    const auto number = parse_exactly<std::size_t>(name.substr(family.prefix.size()));
    if (number && *number - family.first_number < family.count)
      return family.first_feature + *number - family.first_number;
  }
  return std::nullopt;
}

inline bool names_a_label(std::string_view name) {
  static const Keys names{"label", "labels", "click", "clicked", "is_click", "is_clicked", "target", "class", "y"};
  return names.contains(name);
}

inline bool names_an_id(std::string_view name) {
  return name.empty() || name == "id" || name == "index" || name == "unnamed: 0";
}

/// A row of names, or of the column numbers that pandas writes when it has none. A row with any other number in it is
/// data, so that a bad first row is an error and never silently a header.
inline bool is_header(const std::vector<std::string_view>& cells) {
  const std::size_t skipped = cells.front().empty() ? 1 : 0;
  bool numbered = cells.size() >= CriteoColumns::feature_count;
  for (std::size_t i = skipped; numbered && i < cells.size(); ++i) numbered = cells[i] == std::to_string(i - skipped);
  const auto is_number = [](std::string_view cell) { return parse_whole_number(cell, true).has_value(); };
  const auto names = cells.size() - std::count_if(cells.begin(), cells.end(), is_missing);
  return numbered || (names >= CriteoColumns::feature_count && std::none_of(cells.begin(), cells.end(), is_number));
}

/// Whether a header could be describing Criteo's own order in its last 39 columns: any of them that has one of Criteo's
/// names, perhaps numbered from another start, is in order and among its own kind.
inline bool fits_standard_order(const std::vector<std::string>& header) {
  constexpr std::size_t dense = CriteoColumns::dense_count;
  const std::size_t end = header.size() - (header.back().empty() ? 1 : 0);
  const std::size_t first = end - CriteoColumns::feature_count;
  std::optional<std::size_t> previous;
  for (std::size_t column = 0; column < end; ++column) {
    const std::string name = lower_case(header[column]);
    if (column >= first && (names_a_label(name) || names_an_id(name))) return false;
    const std::optional<std::size_t> feature = feature_named(name);
    if (!feature) continue;
    if (column < first || feature <= previous || (*feature < dense) != (column - first < dense)) return false;
    previous = feature;
  }
  return true;
}

/// Finds the columns by their names, in any order and among any others. False if the header does not name every feature
/// but the columns can go by position.
inline bool find_columns_by_name(const DelimitedReader& reader, CriteoColumns& columns) {
  std::array<std::vector<std::size_t>, CriteoColumns::feature_count> found;
  std::vector<std::size_t> labels;
  for (std::size_t column = 0; column < columns.count; ++column) {
    const std::string name = lower_case(columns.header[column]);
    if (const std::optional<std::size_t> feature = feature_named(name)) {
      found[*feature].push_back(column);
    } else if (names_a_label(name)) {
      labels.push_back(column);
    }
  }
  const auto is_unnamed = [](const auto& places) { return places.empty(); };
  if (std::any_of(found.begin(), found.end(), is_unnamed) && fits_standard_order(columns.header)) return false;
  for (std::size_t feature = 0; feature < found.size(); ++feature) {
    if (found[feature].size() != 1) {
      reader.fail_at(found[feature].empty() ? columns.count : found[feature][1], ": expected one column named ",
                     CriteoColumns::name_of(feature), " in the header, got ", found[feature].size());
    }
    columns.features[feature] = found[feature].front();
  }
  if (labels.size() > 1) reader.fail_at(labels[1], ": expected one label column in the header, got ", labels.size());
  if (!labels.empty()) columns.label = labels.front();
  return true;
}

/// Whether an empty last cell is not C26. It is not if the last count would then be what can only be a category.
inline bool ends_with_delimiter(const std::vector<std::string_view>& cells) {
  constexpr std::size_t id_digits = 8;
  if (cells.size() <= CriteoColumns::feature_count || !cells.back().empty()) return false;
  const std::string_view last_count = cells[cells.size() - CriteoColumns::sparse_count - 1];
  return cells.size() == CriteoColumns::feature_count + 3 ||
         (last_count.size() == id_digits && parse_hexadecimal(last_count));
}

/// Works out the columns from the reader's current row, which is its first. Without names, they are an optional id, an
/// optional label, and the features.
inline CriteoColumns find_criteo_columns(const DelimitedReader& reader) {
  const std::vector<std::string_view>& cells = reader.cells();
  CriteoColumns columns{.count = cells.size()};
  if (is_header(cells)) {
    columns.header.assign(cells.begin(), cells.end());
    if (find_columns_by_name(reader, columns)) return columns;
  }
  columns.ends_with_delimiter = columns.header.empty() ? ends_with_delimiter(cells) : cells.back().empty();
  const std::size_t filled = cells.size() - (columns.ends_with_delimiter ? 1 : 0);
  if (filled < CriteoColumns::feature_count || filled > CriteoColumns::feature_count + 2) {
    reader.fail_at(
        std::min(filled, CriteoColumns::feature_count + 2),
        ": expected 39 features after an optional id and label, separated by tabs, commas or semicolons, got ", filled,
        filled == 1 ? " column" : " columns");
  }
  const std::size_t leading = filled - CriteoColumns::feature_count;
  columns.label_may_be_id = leading == 1 && !names_a_label(lower_case(cells.front()));
  std::iota(columns.features.begin(), columns.features.end(), leading);
  if (leading == 2 || (leading == 1 && (columns.header.empty() || !names_an_id(lower_case(cells.front()))))) {
    columns.label = leading - 1;
  }
  return columns;
}

}  // namespace jagrec::detail
