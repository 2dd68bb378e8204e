#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <istream>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "jagrec/core/error.hpp"
#include "jagrec/core/unroll.hpp"
#include "jagrec/datasets/cells.hpp"
#include "jagrec/datasets/line_reader.hpp"

namespace jagrec::detail {

/// Reads the rows of a table in a text file. Its first row shows the delimiter: a tab, comma, semicolon, bar or "::".
/// It passes over a UTF-8 byte-order mark, Excel's `sep=` line, titles above the table, rows with nothing in their
/// cells, and quotes or spaces around a cell. A cell cannot span lines.
class DelimitedReader {
 public:
  /// Errors call the stream `name`. The table is expected to have `fewest_columns` or more.
  DelimitedReader(std::istream& in, std::string name, std::size_t fewest_columns)
      : lines_(in, std::move(name)), fewest_columns_(fewest_columns) {}

  /// Moves to the next row of the table. False at the end.
  bool next_row() {
    while (const std::optional<std::string_view> line = lines_.next_line()) {
      std::string_view row = *line;
      if (row.starts_with("\xEF\xBB\xBF")) row.remove_prefix(3);  // On any line, since files get joined.
      if (row.find_first_not_of(" \t\x1A") == std::string_view::npos) continue;
      if (in_table_ ? read_cells(row) : starts_table(row)) return true;
    }
    if (!in_table_ && titles_ > 0) reject_titles();
    return false;
  }

  /// The cells of the current row, without their quotes and spaces. They are valid until the next.
  const std::vector<std::string_view>& cells() const { return cells_; }

  /// How an error starts: the file, the current line and this column. Both count from 1 in the message.
  std::string place_of(std::size_t column) const {
    return text(lines_.name(), ": line ", lines_.line_number(), ", column ", column + 1);
  }

  template <class... Parts>
  [[noreturn]] void fail_at(std::size_t column, const Parts&... parts) const {
    throw Error(ErrorKind::bad_file, "", text(place_of(column), parts...));
  }

 private:
  static constexpr int most_titles = 100;

  /// For each line up to the table's first row.
  bool starts_table(std::string_view row) {
    lines_.expect_text(row);
    if (row.size() == 5 && row.starts_with("sep=")) {
      delimiter_ = row.substr(4);
      delimiter_is_stated_ = true;
      return false;
    }
    if (!delimiter_is_stated_) delimiter_ = delimiter_of(row);
    if (!read_cells(row)) return false;
    in_table_ = !is_title();
    if (!in_table_ && titles_++ == 0) first_title_ = text(quoted_cell(row), " on line ", lines_.line_number());
    if (titles_ > most_titles) reject_titles();
    return in_table_;
  }

  /// What ends the first cell, since later ones may hold titles and lists. A comma there may be a decimal mark, so it
  /// must also outnumber the others.
  static std::string_view delimiter_of(std::string_view row) {
    std::string_view first = ",";
    const std::size_t start = row.find_first_not_of(" \t");
    for (const std::string_view other : {"\t", ";", "|", "::"}) {
      if (row.find(other, start) < row.find(first, start)) first = other;
    }
    if (first != ",") return first;
    const auto count = [&](std::string_view delimiter) { return std::ranges::count(row, delimiter.front()); };
    return std::ranges::max({"\t", ";", ","}, {}, count);
  }

  /// A title, or a note such as "Rows,20", starts with words and has far fewer cells than the table. Anything else is
  /// the table's, so that a bad first row is an error and is not lost.
  bool is_title() const {
    const std::string_view first = cells_.front();
    if (is_missing(first) || parse_small_number(first) || parse_truth(first)) return false;
    const auto filled = cells_.size() - std::ranges::count_if(cells_, &std::string_view::empty);
    return filled <= 2 || 4 * cells_.size() < fewest_columns_;
  }

  [[noreturn]] void reject_titles() {
    titles_ = 0;  // So that a caller who goes on comes to the end.
    fail(ErrorKind::bad_file, lines_.name(), "expected a table of ", fewest_columns_,
         " or more columns, separated by tabs, commas, semicolons, bars or \"::\", got only text, from ", first_title_);
  }

  /// False if every cell is empty.
  bool read_cells(std::string_view row) {
    is_plain(row) ? split_plain(row) : split(row);
    return !std::ranges::all_of(cells_, &std::string_view::empty);
  }

  /// Whether its delimiter is one letter, and it has nothing to trim or unquote.
  bool is_plain(std::string_view row) const {
    const auto has = [&](char letter) { return letter != delimiter_[0] && row.find(letter) != std::string_view::npos; };
    return delimiter_.size() == 1 && !has('"') && !has(' ') && !has('\t');
  }

  /// Without a branch for each letter, since the processor cannot guess where a cell ends.
  void split_plain(std::string_view row) {
    if (cell_ends_.size() <= row.size()) cell_ends_.resize(row.size() + 1);
    std::uint32_t* end = cell_ends_.data();
    const char delimiter = delimiter_.front();
    JAGREC_UNROLL_4 for (std::size_t at = 0; at < row.size(); ++at) {
      *end = static_cast<std::uint32_t>(at);
      end += row[at] == delimiter ? 1 : 0;
    }
    *end = static_cast<std::uint32_t>(row.size());
    cells_.resize(end - cell_ends_.data() + 1);
    for (std::size_t i = 0, first = 0; i < cells_.size(); first = cell_ends_[i++] + 1) {
      cells_[i] = std::string_view(row.data() + first, cell_ends_[i] - first);
    }
  }

  void split(std::string_view row) {
    cells_.clear();
    while (true) {
      row = trimmed(row);
      const std::size_t quoted = quoted_length(row);
      const std::size_t end = row.find(delimiter_, quoted);
      cells_.push_back(trimmed(quoted > 0 ? row.substr(1, quoted - 2) : row.substr(0, end)));
      if (end == std::string_view::npos) return;
      row.remove_prefix(end + delimiter_.size());
    }
  }

  std::string_view trimmed(std::string_view cell) const {
    const auto is_space = [&](char letter) { return (letter == ' ' || letter == '\t') && letter != delimiter_[0]; };
    while (!cell.empty() && is_space(cell.front())) cell.remove_prefix(1);
    while (!cell.empty() && is_space(cell.back())) cell.remove_suffix(1);
    return cell;
  }

  /// The length, with its quotes, of the quoted cell that `rest` starts with, or 0. Two quotes in a row do not close
  /// it. Quotes around only part of a cell belong to its text, as in the titles of files that never quote.
  std::size_t quoted_length(std::string_view rest) const {
    if (!rest.starts_with('"')) return 0;
    for (std::size_t at = 1; (at = rest.find('"', at)) != std::string_view::npos; at += 2) {
      if (rest.substr(at + 1).starts_with('"')) continue;
      const std::string_view after = trimmed(rest.substr(at + 1));
      return after.empty() || after.starts_with(delimiter_) ? at + 1 : 0;
    }
    fail_at(cells_.size(), ": expected a closing quote before the end of the line");
  }

  LineReader lines_;
  std::size_t fewest_columns_;
  std::string delimiter_;
  bool delimiter_is_stated_ = false;
  bool in_table_ = false;
  int titles_ = 0;
  std::string first_title_;
  std::vector<std::uint32_t> cell_ends_;
  std::vector<std::string_view> cells_;
};

/// Whether the cells count from `start`, in any order. From 0, that is the header that pandas writes when it has no
/// names. The first may be the empty name of its index.
inline bool are_column_numbers(const std::vector<std::string_view>& cells, std::size_t start) {
  const std::size_t skipped = cells.front().empty() ? 1 : 0;
  std::vector<bool> seen(cells.size() - skipped);
  for (std::size_t column = skipped; column < cells.size(); ++column) {
    const std::optional<std::size_t> number = parse_exactly<std::size_t>(cells[column]);
    if (!number || *number - start >= seen.size() || seen[*number - start]) return false;
    seen[*number - start] = true;
  }
  return true;
}

}  // namespace jagrec::detail
