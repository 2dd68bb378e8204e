#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <istream>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "jagrec/core/keys.hpp"
#include "jagrec/datasets/cells.hpp"
#include "jagrec/datasets/delimited_reader.hpp"

namespace jagrec::detail {

/// A table whose columns are found by name, in any order and among others. Case, punctuation and a type after a colon
/// make no difference: userId, user_id and user_id:token are one name.
class NamedColumns {
 public:
  /// A file whose first row starts with a number, or is mostly numbers, has no header, and its columns are
  /// `usual_names`.
  NamedColumns(const std::filesystem::path& path, const Keys& usual_names)
      : file_(open_file(path)),
        rows_(*file_, path.string(), usual_names.size()),
        header_(usual_names.begin(), usual_names.end()) {
    if (!rows_.next_row()) return;
    const std::vector<std::string_view>& cells = rows_.cells();
    const auto is_number = [](std::string_view cell) { return parse_small_number(cell).has_value(); };
    has_header_ = !is_number(cells.front()) && 2 * std::ranges::count_if(cells, is_number) <= std::ssize(cells);
    is_at_unread_row_ =
        !has_header_ && !(are_column_numbers(cells, 0) && std::ranges::is_sorted(cells, {}, parse_digits<10>));
    if (has_header_) header_.assign(cells.begin(), cells.end());
    while (header_.back().empty()) header_.pop_back();
  }

  bool has_header() const { return has_header_; }
  const std::string& name_of(std::size_t column) const { return header_[column]; }

  /// The column that has the first of `names`, or else any other of them. Throws if there are two.
  std::optional<std::size_t> find(const Keys& names) const {
    std::vector<std::size_t> found;
    for (const std::string& name : names) {
      for (std::size_t column = 0; column < header_.size(); ++column) {
        if (simplified(header_[column]) == simplified(name)) found.push_back(column);
      }
      if (name == names[0] && !found.empty()) break;
    }
    if (found.size() > 1) {
      rows_.fail_at(found[1], ": expected one column for ", names[0], ", got ", quoted_cell(header_[found[0]]), " and ",
                    quoted_cell(header_[found[1]]));
    }
    return found.empty() ? std::nullopt : std::optional(found.front());
  }

  /// As `find`, but throws if there is none.
  std::size_t require(const Keys& names) const {
    if (const std::optional<std::size_t> column = find(names)) return *column;
    rows_.fail_at(0, ": expected a header with one of ", names, ", got none named ", names[0]);
  }

  bool next_row() {
    while (std::exchange(is_at_unread_row_, false) || rows_.next_row()) {
      const std::vector<std::string_view>& cells = rows_.cells();
      const std::size_t width = header_.size();
      if (cells.size() < width ||
          !std::all_of(cells.begin() + width, cells.end(), [](auto cell) { return cell.empty(); }))
        rows_.fail_at(std::min(cells.size(), width), ": expected ", width, " columns, got ", cells.size());
      if (!std::equal(header_.begin(), header_.end(), cells.begin()))
        return true;  // It recurs where files were joined.
    }
    return false;
  }

  std::string_view cell(std::size_t column) const { return rows_.cells()[column]; }

  /// Throws unless the cell is a whole number, saying that it `expected` one.
  std::int64_t integer(std::size_t column, std::string_view expected = "a whole number") const {
    if (const auto exact = parse_exactly<std::int64_t>(cell(column))) return *exact;
    if (needs_decimal_mark(cell(column))) reject(column, "a whole number with no mark that could separate thousands");
    const std::optional<double> number = parse_whole_number(cell(column), DecimalMark::unstated);
    if (!number || std::abs(*number) > 0x1p53) reject(column, expected);
    return static_cast<std::int64_t>(*number);
  }

  [[noreturn]] void reject(std::size_t column, std::string_view expected) const {
    rows_.fail_at(column, " (", header_[column], "): expected ", expected, ", got ", quoted_cell(cell(column)));
  }

 private:
  static std::string simplified(std::string_view name) {
    std::string letters = lower_case(name.substr(0, name.find(':')));
    std::erase_if(letters,
                  [](char letter) { return std::string_view(" _-.'").find(letter) != std::string_view::npos; });
    return letters;
  }

  std::unique_ptr<std::istream> file_;
  DelimitedReader rows_;
  std::vector<std::string> header_;
  bool has_header_ = false;
  bool is_at_unread_row_ = false;
};

}  // namespace jagrec::detail
