#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>
#include <utility>

#include "jagrec/core/dtype.hpp"
#include "jagrec/core/error.hpp"

// The format strings of Arrow's C data interface.
namespace jagrec::detail {

/// Whether it is one of Arrow's integer or floating types, each of which is one letter.
constexpr bool is_arrow_number(std::string_view format) {
  return format.size() == 1 && std::string_view("cCsSiIlLefg").find(format) != std::string_view::npos;
}

/// Calls `body(T{})` with the type of such a letter.
template <class Body>
decltype(auto) with_arrow_number(char format, const Body& body) {
  switch (format) {
    case 'c':
      return body(std::int8_t{});
    case 'C':
      return body(std::uint8_t{});
    case 's':
      return body(std::int16_t{});
    case 'S':
      return body(std::uint16_t{});
    case 'i':
      return body(std::int32_t{});
    case 'I':
      return body(std::uint32_t{});
    case 'l':
      return body(std::int64_t{});
    case 'L':
      return body(std::uint64_t{});
    case 'e':
      return body(Float16{});
    case 'f':
      return body(float{});
    default:
      return body(double{});
  }
}

/// What an array of this format holds, for a message.
inline std::string describe_arrow_format(std::string_view format) {
  // Each by how its format begins.
  static constexpr auto names = std::to_array<std::pair<std::string_view, std::string_view>>(
      {{"c", "int8"},         {"C", "uint8"},
       {"s", "int16"},        {"S", "uint16"},
       {"i", "int32"},        {"I", "uint32"},
       {"l", "int64"},        {"L", "uint64"},
       {"e", "float16"},      {"f", "float32"},
       {"g", "float64"},      {"n", "nulls"},
       {"b", "booleans"},     {"u", "strings"},
       {"U", "strings"},      {"vu", "strings"},
       {"z", "binary data"},  {"Z", "binary data"},
       {"vz", "binary data"}, {"w:", "binary data"},
       {"d:", "decimals"},    {"td", "dates"},
       {"tt", "times"},       {"ts", "timestamps"},
       {"tD", "durations"},   {"ti", "intervals"},
       {"+l", "lists"},       {"+L", "lists"},
       {"+w", "lists"},       {"+v", "list views"},
       {"+s", "structs"},     {"+m", "maps"},
       {"+u", "unions"},      {"+r", "run-end encoded values"},
       {"_pli128", "int128"}, {"_plu128", "uint128"}});
  for (const auto& [start, name] : names) {
    if (format.starts_with(start)) return std::string(name);
  }
  return text("the unknown format \"", format, '"');
}

}  // namespace jagrec::detail
