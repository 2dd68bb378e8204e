#pragma once

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <system_error>

// How people and their tools spell the cells of a click log.
namespace jagrec::detail {

inline std::string lower_case(std::string_view cell) {
  std::string lower(cell);
  for (char& letter : lower) letter = letter >= 'A' && letter <= 'Z' ? static_cast<char>(letter - 'A' + 'a') : letter;
  return lower;
}

/// The number that all of `cell` spells, if any.
template <class T, class... Format>
std::optional<T> parse_exactly(std::string_view cell, Format... format) {
  T value{};
  const auto [end, error] = std::from_chars(cell.data(), cell.data() + cell.size(), value, format...);
  return error == std::errc() && end == cell.data() + cell.size() ? std::optional(value) : std::nullopt;
}

/// The number that a cell of only digits spells, which is 0 if it is empty. Nothing for any other cell, or one of more
/// than 16 digits. It is the common case of the two parsers below, and several times as fast.
template <unsigned Base>
std::optional<std::int64_t> parse_digits(std::string_view cell) {
  static constexpr std::array<std::uint8_t, 256> digits = [] {
    std::array<std::uint8_t, 256> table{};
    table.fill(0xFF);
    for (unsigned digit = 0; digit < Base; ++digit) {
      table["0123456789abcdef"[digit]] = table["0123456789ABCDEF"[digit]] = static_cast<std::uint8_t>(digit);
    }
    return table;
  }();
  std::uint64_t number = 0;
  unsigned seen = 0;
  for (const char letter : cell) {
    const unsigned digit = digits[static_cast<unsigned char>(letter)];
    number = number * Base + digit;
    seen |= digit;
  }
  return seen < 16 && cell.size() <= 16 ? std::optional(static_cast<std::int64_t>(number)) : std::nullopt;
}

/// Empty, or what pandas, R or a database writes for a missing value.
inline bool is_missing(std::string_view cell) {
  const std::string word = lower_case(cell);
  return word.empty() || word == "na" || word == "n/a" || word == "nan" || word == "null" || word == "\\n";
}

/// Reads 12, +12, 12.0 or 1.2e1. Where `decimal_comma` is possible it reads 12,0 too, but neither 1,000 nor 1.000,
/// which could then be one or a thousand.
inline std::optional<double> parse_whole_number(std::string_view cell, bool decimal_comma) {
  if (const auto integer = parse_exactly<std::int64_t>(cell)) return static_cast<double>(*integer);
  std::string spelling(cell.starts_with('+') && !cell.starts_with("+-") ? cell.substr(1) : cell);
  if (const std::size_t mark = spelling.find_last_of(".,"); decimal_comma && mark != std::string::npos) {
    if (spelling.size() - mark == 4 && spelling.find_first_of("eE") == std::string::npos) return std::nullopt;
    spelling[mark] = '.';
  }
  const std::optional<double> number = parse_exactly<double>(spelling);
  return number && std::abs(*number) < 0x1p63 && *number == std::trunc(*number) ? number : std::nullopt;
}

/// Reads up to 64 bits in hexadecimal, in either case and with or without 0x. An id that happens to have no letters
/// may have been taken for a number and given a fraction of zeros.
inline std::optional<std::int64_t> parse_hexadecimal(std::string_view cell) {
  std::optional<std::uint64_t> bits = parse_exactly<std::uint64_t>(cell, 16);
  if (!bits && (cell.starts_with("0x") || cell.starts_with("0X")))
    bits = parse_exactly<std::uint64_t>(cell.substr(2), 16);
  if (const std::size_t mark = bits ? std::string_view::npos : cell.find_first_not_of("0123456789");
      mark != std::string_view::npos && (cell[mark] == '.' || cell[mark] == ',') && mark + 1 < cell.size() &&
      cell.find_first_not_of('0', mark + 1) == std::string_view::npos) {
    bits = parse_exactly<std::uint64_t>(cell.substr(0, mark), 16);
  }
  return bits ? std::optional(static_cast<std::int64_t>(*bits)) : std::nullopt;
}

/// A cell as an error message shows it: in quotes, short, and with no control characters.
inline std::string quoted_cell(std::string_view cell) {
  constexpr std::size_t longest = 40;
  std::string shown(cell.substr(0, longest));
  std::replace_if(shown.begin(), shown.end(), [](char letter) { return letter < ' ' || letter > '~'; }, '?');
  return '"' + shown + (cell.size() > longest ? "...\"" : "\"");
}

}  // namespace jagrec::detail
