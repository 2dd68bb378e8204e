#pragma once

#include <algorithm>
#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <system_error>
#include <utility>
#include <vector>

#include "jagrec/core/dtype.hpp"
#include "jagrec/core/error.hpp"
#include "jagrec/cpu/simd/unroll.hpp"

namespace jagrec::detail {

inline std::unique_ptr<std::istream> open_file(const std::filesystem::path& path) {
  auto file = std::make_unique<std::ifstream>(path, std::ios::binary);
  if (!file->is_open()) fail(path.string(), "cannot open it: ", std::generic_category().message(errno));
  return file;
}

/// Reads the rows of a file of numbers and names, in bounded memory. The delimiter is whichever of tab, comma and
/// semicolon the first row has most of. It accepts any line ending, a UTF-8 byte-order mark, Excel's `sep=` line,
/// blank lines, and quotes or spaces around a cell. A cell cannot span lines.
class DelimitedReader {
 public:
  static constexpr std::size_t max_line_bytes = std::size_t{1} << 20U;

  /// Errors call the stream `name`.
  DelimitedReader(std::istream& in, std::string name) : in_(&in), name_(std::move(name)), buffer_(max_line_bytes + 2) {}

  /// Moves to the next row that is not blank. False at the end.
  bool next_row() {
    while (const std::optional<std::string_view> line = next_line()) {
      std::string_view row = *line;
      if (row.starts_with("\xEF\xBB\xBF")) row.remove_prefix(3);  // On any line, since files get joined.
      if (delimiter_ == 0 && !find_delimiter(row)) continue;
      if (is_blank(row)) continue;
      is_plain(row) ? split_plain(row) : split(row);
      return true;
    }
    return false;
  }

  /// The cells of the current row, without their quotes and spaces. They are valid until the next.
  const std::vector<std::string_view>& cells() const { return cells_; }
  char delimiter() const { return delimiter_; }

  /// Throws an Error that names the file, the current line and this column. Both count from 1 in the message.
  template <class... Parts>
  [[noreturn]] void fail_at(std::size_t column, const Parts&... parts) const {
    fail(name_, "line ", line_number_, ", column ", column + 1, parts...);
  }

 private:
  std::optional<std::string_view> next_line() {
    while (true) {
      const std::string_view unread(buffer_.data() + begin_, end_ - begin_);
      // The search for a line feed is remembered, or a file with only carriage returns would take quadratic time.
      if (line_feed_ <= begin_) line_feed_ = begin_ + std::min(unread.find('\n'), unread.size());
      const std::size_t length = std::min(unread.substr(0, line_feed_ - begin_).find('\r'), line_feed_ - begin_);
      // A line is only whole once the byte after its ending has come, which may be the second half of a CRLF.
      if (length + 1 < unread.size() || (at_end_ && !unread.empty())) {
        begin_ = std::min(end_, begin_ + length + (unread.substr(length).starts_with("\r\n") ? 2 : 1));
        if (std::exchange(in_refused_line_, false)) continue;
        ++line_number_;
        return unread.substr(0, length);
      }
      if (at_end_) return std::nullopt;
      refill();
    }
  }

  void refill() {
    std::memmove(buffer_.data(), buffer_.data() + begin_, end_ - begin_);
    end_ -= begin_;
    begin_ = line_feed_ = 0;
    if (end_ == buffer_.size()) drop_long_line();
    errno = 0;
    in_->read(buffer_.data() + end_, static_cast<std::streamsize>(buffer_.size() - end_));
    at_end_ = in_->eof();
    // While std::cin is tied to stdio, it takes an error for the end.
    if (in_->bad() || (in_ == &std::cin && std::ferror(stdin) != 0) || (in_->fail() && !at_end_)) {
      fail(name_, "cannot read it", errno != 0 ? ": " + std::generic_category().message(errno) : "");
    }
    end_ += in_->gcount();
    if (line_number_ == 0) reject_other_encodings({buffer_.data(), end_});
  }

  /// Throws once for each such line, so that a caller may go on to the next.
  void drop_long_line() {
    buffer_.front() = buffer_.back();  // It may be the line's ending.
    end_ = 1;
    if (std::exchange(in_refused_line_, true)) return;
    ++line_number_;
    fail_at(0, ": expected a line of at most ", max_line_bytes, " bytes, got a longer one");
  }

  void reject_other_encodings(std::string_view start) const {
    if (start.starts_with("\x1F\x8B")) fail(name_, "expected text, got a gzip file; pipe it through zcat");
    if (start.starts_with("\xFF\xFE") || start.starts_with("\xFE\xFF")) {
      fail(name_, "expected UTF-8 text, got UTF-16; convert it with iconv -f UTF-16 -t UTF-8");
    }
  }

  /// False if this line holds no row.
  bool find_delimiter(std::string_view row) {
    if (row.size() == 5 && row.starts_with("sep=")) {
      delimiter_ = row.back();
      return false;
    }
    if (is_blank(row)) return false;
    delimiter_ = std::max({'\t', ';', ','}, [&](char a, char b) {
      return std::count(row.begin(), row.end(), a) < std::count(row.begin(), row.end(), b);
    });
    return true;
  }

  /// A line of many tabs is a row of empty cells, which is for the caller to judge. A few are stray white space.
  static bool is_blank(std::string_view row) {
    constexpr std::size_t most_stray_tabs = 8;
    return row.find_first_not_of(" \t\x1A") == std::string_view::npos &&
           static_cast<std::size_t>(std::count(row.begin(), row.end(), '\t')) <= most_stray_tabs;
  }

  /// Whether it has nothing to trim or unquote.
  bool is_plain(std::string_view row) const {
    const auto has = [&](char letter) { return letter != delimiter_ && row.find(letter) != std::string_view::npos; };
    return !has('"') && !has(' ') && !has('\t');
  }

  /// Without a branch for each letter, since the processor cannot guess where a cell ends.
  void split_plain(std::string_view row) {
    if (cell_ends_.size() <= row.size()) cell_ends_.resize(row.size() + 1);
    std::uint32_t* end = cell_ends_.data();
    const char delimiter = delimiter_;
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
    const char* at = row.data();
    const char* const end = at + row.size();
    const auto is_space = [&](char letter) { return (letter == ' ' || letter == '\t') && letter != delimiter_; };
    const auto trimmed = [&](const char* first, const char* last) {
      while (first < last && is_space(*first)) ++first;
      while (first < last && is_space(last[-1])) --last;
      return std::string_view(first, last);
    };
    for (;; ++at) {
      while (at < end && is_space(*at)) ++at;
      const char* const first = at;
      if (at < end && *at == '"') {
        at = closing_quote(at, end);
        cells_.push_back(trimmed(first + 1, at++));
        while (at < end && is_space(*at)) ++at;
        if (at < end && *at != delimiter_) fail_at(cells_.size() - 1, ": expected a delimiter after the closing quote");
      } else {
        while (at < end && *at != delimiter_) ++at;
        cells_.push_back(trimmed(first, at));
      }
      if (at == end) return;
    }
  }

  /// Two quotes in a row do not close a cell.
  const char* closing_quote(const char* opening, const char* end) const {
    for (const char* at = opening + 1; (at = std::find(at, end, '"')) != end; at += 2) {
      if (at + 1 == end || at[1] != '"') return at;
    }
    fail_at(cells_.size(), ": expected a closing quote before the end of the line");
  }

  std::istream* in_;
  std::string name_;
  std::vector<char> buffer_;
  std::size_t begin_ = 0;
  std::size_t end_ = 0;
  std::size_t line_feed_ = 0;
  bool at_end_ = false;
  bool in_refused_line_ = false;
  Index line_number_ = 0;
  char delimiter_ = 0;
  std::vector<std::uint32_t> cell_ends_;
  std::vector<std::string_view> cells_;
};

}  // namespace jagrec::detail
