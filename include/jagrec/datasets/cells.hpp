#pragma once

#include <algorithm>
#include <array>
#include <charconv>
#include <chrono>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <system_error>

// How people and their tools spell the cells of a table.
namespace jagrec {

/// What comes before a number's fraction. The other mark then separates thousands. If it is unstated, either may be the
/// decimal mark, and a number such as 1.000 or 1,000 is refused.
enum class DecimalMark : std::uint8_t { unstated, point, comma };

namespace detail {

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
/// than 16 digits. It is the common case of the parsers below, and several times as fast.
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

/// Whether `mark` could be separating thousands in all of `number`, as in 1,000 or -12,345,678.
inline bool is_grouped(std::string_view number, char mark) {
  if (number.starts_with('-') || number.starts_with('+')) number.remove_prefix(1);
  const std::size_t first = number.find(mark);
  if (first == 0 || first > 3 || number.starts_with('0') || (number.size() - first) % 4 != 0) return false;
  for (std::size_t at = 0; at < number.size(); ++at) {
    if (at % 4 == first ? number[at] != mark : number[at] < '0' || number[at] > '9') return false;
  }
  return true;
}

/// Whether the cell has one value if its mark separates thousands, and another if it starts a fraction.
inline bool needs_decimal_mark(std::string_view cell) { return is_grouped(cell, '.') || is_grouped(cell, ','); }

/// A number as `from_chars` takes it: with no plus sign, no thousands separators, and a decimal point. Nothing if
/// `mark` leaves its value in doubt.
inline std::optional<std::string> plain_spelling(std::string_view cell, DecimalMark mark) {
  std::string number(cell.starts_with('+') && !cell.starts_with("+-") ? cell.substr(1) : cell);
  const char thousands = mark == DecimalMark::comma ? '.' : ',';
  if (mark == DecimalMark::unstated) {
    if (needs_decimal_mark(number)) return std::nullopt;
  } else if (number.find(thousands) != std::string::npos) {
    const std::size_t fraction = number.find(mark == DecimalMark::comma ? ',' : '.');
    if (!is_grouped(number.substr(0, fraction), thousands) || number.rfind(thousands) > fraction) return std::nullopt;
    std::erase(number, thousands);
  }
  std::ranges::replace(number, ',', '.');
  return number;
}

/// Reads a finite number that is too small to have thousands, such as a label or a rating, with either decimal mark.
inline std::optional<double> parse_small_number(std::string_view cell) {
  std::string spelling(cell.starts_with('+') && !cell.starts_with("+-") ? cell.substr(1) : cell);
  std::ranges::replace(spelling, ',', '.');
  const std::optional<double> number = parse_exactly<double>(spelling);
  return number && std::isfinite(*number) ? number : std::nullopt;
}

/// Reads 12, +12, 12.0, 12,0 or 1.2e1.
inline std::optional<double> parse_whole_number(std::string_view cell, DecimalMark mark) {
  if (const auto integer = parse_exactly<std::int64_t>(cell)) return static_cast<double>(*integer);
  const std::optional<double> number = parse_exactly<double>(plain_spelling(cell, mark).value_or(""));
  return number && std::abs(*number) < 0x1p63 && *number == std::trunc(*number) ? number : std::nullopt;
}

/// Reads an id of up to 64 bits. In base 16 it may start with 0x, and in base 10 with a minus sign. An id with no
/// letters may have been taken for a number and given a fraction of zeros. An exponent is refused, since spreadsheets
/// drop digits when they write one.
inline std::optional<std::int64_t> parse_id(std::string_view cell, int base, DecimalMark mark) {
  std::string id = plain_spelling(cell, mark).value_or("");
  const std::size_t point = id.find_first_not_of("-0123456789");
  if (point != std::string::npos && id[point] == '.' && id.ends_with('0') && id.find_last_not_of('0') == point)
    id.resize(point);
  if (base == 16 && (id.starts_with("0x") || id.starts_with("0X"))) id.erase(0, 2);
  if (base == 10 && id.starts_with('-')) return parse_exactly<std::int64_t>(id);
  const std::optional<std::uint64_t> bits = parse_exactly<std::uint64_t>(id, base);
  return bits ? std::optional(static_cast<std::int64_t>(*bits)) : std::nullopt;
}

/// The seconds since 1970 of 2005-04-02, 2005-04-02 23:53:47 or 2005-04-02T23:53:47, in UTC, which Z or +00:00 may say.
inline std::optional<std::int64_t> parse_date(std::string_view cell) {
  namespace chrono = std::chrono;
  std::string layout(cell);
  std::ranges::replace_if(layout, [](char letter) { return letter >= '0' && letter <= '9'; }, '0');
  if (cell.ends_with('Z')) layout.pop_back();
  if (cell.ends_with("+00:00")) layout.resize(layout.size() - 6);
  if (layout != "0000-00-00" && layout != "0000-00-00 00:00:00" && layout != "0000-00-00T00:00:00") return std::nullopt;
  const auto field = [&](std::size_t at, std::size_t digits = 2) {
    return at < layout.size() ? parse_exactly<int>(cell.substr(at, digits)).value_or(0) : 0;
  };
  const chrono::year_month_day day = chrono::year(field(0, 4)) / field(5) / field(8);
  if (!day.ok() || field(11) > 23 || field(14) > 59 || field(17) > 59) return std::nullopt;
  const auto time = chrono::hours(field(11)) + chrono::minutes(field(14)) + chrono::seconds(field(17));
  return (chrono::sys_days(day) + time).time_since_epoch().count();
}

/// Reads true or false, in any case.
inline std::optional<bool> parse_truth(std::string_view cell) {
  const std::string word = lower_case(cell);
  return word == "true" || word == "false" ? std::optional(word == "true") : std::nullopt;
}

/// A cell as an error message shows it: in quotes, short, and with no control characters.
inline std::string quoted_cell(std::string_view cell) {
  constexpr std::size_t longest = 40;
  std::string shown(cell.substr(0, longest));
  std::replace_if(shown.begin(), shown.end(), [](char letter) { return letter < ' ' || letter > '~'; }, '?');
  return '"' + shown + (cell.size() > longest ? "...\"" : "\"");
}

}  // namespace detail
}  // namespace jagrec
