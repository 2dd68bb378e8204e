#pragma once

#include <algorithm>
#include <cerrno>
#include <cstddef>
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

namespace jagrec::detail {

inline std::unique_ptr<std::istream> open_file(const std::filesystem::path& path) {
  auto file = std::make_unique<std::ifstream>(path, std::ios::binary);
  if (!file->is_open())
    fail(ErrorKind::bad_file, path.string(), "cannot open it: ", std::generic_category().message(errno));
  return file;
}

/// Reads lines that end in LF, CRLF or CR, in bounded memory.
class LineReader {
 public:
  static constexpr std::size_t max_line_bytes = std::size_t{1} << 20U;

  /// Errors call the stream `name`.
  LineReader(std::istream& in, std::string name) : in_(&in), name_(std::move(name)), buffer_(max_line_bytes + 2) {}

  /// The next line, without its ending, or nothing at the end. It is valid until the next call.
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

  const std::string& name() const { return name_; }
  /// Of the last line, counting from 1.
  Index line_number() const { return line_number_; }

  /// Throws if `line` has a control character, as the first lines of any archive or binary file do.
  void expect_text(std::string_view line) const {
    const auto is_control = [](unsigned char byte) { return byte < ' ' && byte != '\t'; };
    if (std::ranges::none_of(line, is_control)) return;
    fail(ErrorKind::bad_file, name_, "this is not text: line ", line_number_,
         " has control characters. Unpack a compressed file, and save any other as UTF-8 text");
  }

 private:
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
      fail(ErrorKind::bad_file, name_, "cannot read it",
           errno != 0 ? ": " + std::generic_category().message(errno) : "");
    }
    end_ += in_->gcount();
  }

  /// Throws once for each such line, so that a caller may go on to the next.
  void drop_long_line() {
    buffer_.front() = buffer_.back();  // It may be the line's ending.
    end_ = 1;
    if (std::exchange(in_refused_line_, true)) return;
    ++line_number_;
    expect_text({buffer_.data() + 1, max_line_bytes});
    fail(ErrorKind::bad_file, name_, "line ", line_number_, ", column 1: expected a line of at most ", max_line_bytes,
         " bytes, got a longer one");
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
};

}  // namespace jagrec::detail
