#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <map>
#include <numeric>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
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
  /// Of every id that Criteo publishes.
  static constexpr std::size_t id_digits = 8;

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

inline bool names_a_label(std::string_view name) {
  static const Keys names{"label", "labels", "click", "clicked", "is_click", "is_clicked", "target", "class", "y"};
  return names.contains(name);
}

inline bool names_an_id(std::string_view name) {
  return name.empty() || name == "id" || name == "index" || name == "unnamed";
}

/// A row of names or of column numbers. A row with any other number in it is data, so that a bad first row is an error
/// and never silently a header.
inline bool is_header(const std::vector<std::string_view>& cells) {
  const auto is_number = [](std::string_view cell) { return parse_small_number(cell).has_value(); };
  const auto names = cells.size() - std::ranges::count_if(cells, is_missing);
  return names >= CriteoColumns::feature_count &&
         (std::ranges::none_of(cells, is_number) || are_column_numbers(cells, 0) || are_column_numbers(cells, 1));
}

/// What a header's names say of its columns. Names that differ only in one number, such as dense_1 and dense_10,
/// are a family, and the numbers give their order.
class CriteoHeader {
 public:
  /// The reader's current row is the header.
  explicit CriteoHeader(const DelimitedReader& reader) : reader_(reader), feature_of_(reader.cells().size()) {
    for (const std::string_view cell : reader.cells()) {
      names_.push_back(lower_case(cell.substr(0, cell.find(':'))));  // RecBole adds a type, as in I1:float.
      join_families(lower_case(cell), names_.size() - 1);
    }
    while (names_.back().empty() && names_.size() > Columns::feature_count) names_.pop_back();
    for (auto& [stem, members] : families_) std::ranges::sort(members);
  }

  /// Kaggle's and TorchRec's names come first, then any others that are numbered, then the columns' positions.
  CriteoColumns find_columns() {
    Columns columns{.count = feature_of_.size(), .header = {reader_.cells().begin(), reader_.cells().end()}};
    name_features("i#", 1, 0, Columns::dense_count);
    name_features("c#", 1, Columns::dense_count, Columns::sparse_count);
    name_features("int_#", 0, 0, Columns::dense_count);
    name_features("cat_#", 0, Columns::dense_count, Columns::sparse_count);
    const bool has_standard_names = names_every_feature();
    if (!has_standard_names) name_features_by_runs();
    if (!names_every_feature() && fits_standard_order()) {
      for (std::size_t i = 0; i < Columns::feature_count; ++i) feature_of_[leading() + i] = i;
    }
    for (std::size_t i = 0; i < Columns::feature_count; ++i) columns.features[i] = column_of(i);
    columns.label = named_label();
    if (!columns.label && !has_standard_names) find_label_by_position(columns);
    return columns;
  }

 private:
  using Columns = CriteoColumns;
  struct Member {
    std::size_t number, column;
    auto operator<=>(const Member&) const = default;
  };

  static bool is_run(const std::vector<Member>& members) {
    const auto has_gap = [](const Member& a, const Member& b) { return b.number != a.number + 1; };
    return std::ranges::adjacent_find(members, has_gap) == members.end();
  }

  /// Whether columns are out of their numbers' order, where those count them or have been sorted as text. Other
  /// numbers, as in clicks_30d, clicks_7d and clicks_1d, say nothing of the order.
  static bool is_reordered(std::vector<Member> members) {
    if (std::ranges::is_sorted(members, {}, &Member::column)) return false;
    if (is_run(members)) return true;
    std::ranges::sort(members, {}, &Member::column);
    return std::ranges::is_sorted(members, {}, [](const Member& member) { return text(member.number); });
  }

  /// One for each of the name's first few numbers.
  void join_families(const std::string& name, std::size_t column) {
    constexpr int most_numbers = 8;
    constexpr std::string_view digits = "0123456789";
    std::size_t first = name.find_first_of(digits);
    for (int i = 0; i < most_numbers && first != std::string::npos; ++i) {
      const std::size_t end = std::min(name.find_first_not_of(digits, first), name.size());
      if (const auto number = parse_exactly<std::size_t>(name.substr(first, end - first)))
        families_[std::string(name).replace(first, end - first, "#")].push_back({*number, column});
      first = name.find_first_of(digits, end);
    }
  }

  void name_features(const std::string& stem, std::size_t first_number, std::size_t first_feature, std::size_t count) {
    const auto family = families_.find(stem);
    if (family == families_.end()) return;
    for (const auto& [number, column] : family->second) {
      if (number - first_number < count) feature_of_[column] = first_feature + number - first_number;
    }
  }

  /// A family of 13 consecutive numbers is the counts, and one of 26 the categories. One of 39 is both, and may start
  /// with two more, for an id and a label.
  void name_features_by_runs() {
    for (const auto& [stem, members] : families_) {
      if (!is_run(members)) continue;
      const std::size_t size = members.size();
      const std::size_t first = members.front().number;
      if (size == Columns::dense_count) name_features(stem, first, 0, size);
      if (size == Columns::sparse_count) name_features(stem, first, Columns::dense_count, size);
      if (const std::size_t extra = size - Columns::feature_count; extra <= 2)
        name_features(stem, first + extra, 0, Columns::feature_count);
    }
  }

  bool names_every_feature() const {
    for (std::size_t feature = 0; feature < Columns::feature_count; ++feature) {
      if (std::ranges::find(feature_of_, feature) == feature_of_.end()) return false;
    }
    return true;
  }

  /// How many columns there are before the last 39.
  std::size_t leading() const { return names_.size() - Columns::feature_count; }

  /// Whether nothing in the names speaks against the last 39 columns being the features, in Criteo's order.
  bool fits_standard_order() const {
    for (std::size_t column = 0; column < names_.size(); ++column) {
      if (column >= leading() && (names_a_label(names_[column]) || names_an_id(names_[column]))) return false;
      if (feature_of_[column] && *feature_of_[column] + leading() != column) return false;
    }
    return leading() <= 2 &&
           std::ranges::none_of(families_, [](const auto& family) { return is_reordered(family.second); });
  }

  std::size_t column_of(std::size_t feature) const {
    const auto count = std::ranges::count(feature_of_, feature);
    const auto found = std::ranges::find(feature_of_, feature);
    if (count == 1) return found - feature_of_.begin();
    const auto blamed = count == 0 ? found : std::find(found + 1, feature_of_.end(), feature);
    reader_.fail_at(blamed - feature_of_.begin(), ": expected one column named ", Columns::name_of(feature),
                    " in the header, got ", count,
                    ". Other names must be numbered from first to last, or be in Criteo's order: an optional id and "
                    "label, 13 counts, 26 categories");
  }

  std::optional<std::size_t> named_label() const {
    const auto found = std::ranges::find_if(names_, names_a_label);
    if (found == names_.end()) return std::nullopt;
    if (const auto second = std::find_if(found + 1, names_.end(), names_a_label); second != names_.end())
      reader_.fail_at(second - names_.begin(), ": expected one label column in the header, got a second");
    return found - names_.begin();
  }

  /// It is just before the features, if they come last and at most an id is before it.
  void find_label_by_position(Columns& columns) const {
    if (leading() == 0 || leading() > 2 || std::ranges::min(columns.features) != leading()) return;
    if (names_an_id(names_[leading() - 1])) return;
    columns.label = leading() - 1;
    columns.label_may_be_id = leading() == 1;
  }

  const DelimitedReader& reader_;
  /// In lower case, without the empty ones at the end.
  std::vector<std::string> names_;
  /// By their name with # for the number, each in the order of its numbers.
  std::map<std::string, std::vector<Member>> families_;
  std::vector<std::optional<std::size_t>> feature_of_;
};

/// Whether an empty last cell is not C26. It is not if the last count would then be what can only be a category.
inline bool ends_with_delimiter(const std::vector<std::string_view>& cells) {
  if (cells.size() <= CriteoColumns::feature_count || !cells.back().empty()) return false;
  const std::string_view last_count = cells[cells.size() - CriteoColumns::sparse_count - 1];
  return cells.size() == CriteoColumns::feature_count + 3 ||
         (last_count.size() == CriteoColumns::id_digits && parse_digits<16>(last_count));
}

/// Works out the columns from the reader's current row, which is its first. Without names, they are an optional id, an
/// optional label, and the features.
inline CriteoColumns find_criteo_columns(const DelimitedReader& reader) {
  const std::vector<std::string_view>& cells = reader.cells();
  if (is_header(cells)) return CriteoHeader(reader).find_columns();
  CriteoColumns columns{.count = cells.size(), .ends_with_delimiter = ends_with_delimiter(cells)};
  const std::size_t filled = cells.size() - (columns.ends_with_delimiter ? 1 : 0);
  if (filled < CriteoColumns::feature_count || filled > CriteoColumns::feature_count + 2) {
    reader.fail_at(
        std::min(filled, CriteoColumns::feature_count + 2),
        ": expected 39 features after an optional id and label, separated by tabs, commas or semicolons, got ", filled,
        filled == 1 ? " column" : " columns");
  }
  const std::size_t leading = filled - CriteoColumns::feature_count;
  std::iota(columns.features.begin(), columns.features.end(), leading);
  if (leading > 0) columns.label = leading - 1;
  columns.label_may_be_id = leading == 1;
  return columns;
}

}  // namespace jagrec::detail
