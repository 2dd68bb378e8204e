#pragma once

#include <cstddef>
#include <cstdint>
#include <exception>
#include <filesystem>
#include <limits>
#include <nlohmann/json.hpp>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "jagrec/io/json.hpp"

namespace jagrec::detail {

inline void check_json_depth(Index depth) { expect_at_most("JSON", max_json_depth, "levels of nesting", depth); }

/// Allocates nothing. Items are counted by the punctuation before them, within strings too and however it is escaped,
/// so that one limit covers the JSON that a header's strings hold.
inline void check_json_size(std::string_view json) {
  expect_at_most("JSON", max_json_bytes, "bytes", std::ssize(json));
  Index items = 0;
  for (char previous = 0; const char letter : json) {
    if (letter == ',' || letter == ':' || letter == '[' || letter == '{' || (previous == '\\' && letter == 'u'))
      ++items;
    previous = letter;
  }
  expect_at_most("JSON", max_json_items, "items", items);
}

// With internal linkage, the compiler sees that the parser is never asked for CBOR and the like, and leaves those out.
namespace {

/// Makes an Attribute of the events of nlohmann's parser, which names these functions. Each returns true, to go on.
class AttributeBuilder {
 public:
  bool null() { return add({}); }
  bool boolean(bool value) { return add(Attribute(value)); }
  bool number_integer(std::int64_t value) { return add(Attribute(value)); }
  bool number_float(double value, const std::string& /*spelling*/) { return add(Attribute(value)); }
  bool string(const std::string& value) { return add(Attribute(value)); }

  static bool binary(const nlohmann::json::binary_t& /*bytes*/) { fail("JSON", "expected text, got binary data"); }

  bool number_unsigned(std::uint64_t value) {
    if (value > std::numeric_limits<std::int64_t>::max()) fail("JSON", "expected an integer below 2^63, got ", value);
    return number_integer(static_cast<std::int64_t>(value));
  }

  bool start_array(std::size_t /*size*/) { return open(); }
  bool end_array() {
    Attribute::List items = close().items;
    return add(items.empty() ? Attribute(Keys()) : Attribute(std::move(items)));
  }

  bool start_object(std::size_t /*size*/) { return open(); }
  bool key(const std::string& name) {
    open_.back().names.push_back(name);
    return true;
  }
  bool end_object() {
    Level level = close();
    const Keys names(std::move(level.names));
    names.expect_unique("JSON", "fields");  // Readers differ on which of two counts.
    return add(Attribute(Attribute::Record(names, std::move(level.items))));
  }

  static bool parse_error(std::size_t /*position*/, const std::string& /*token*/, const std::exception& error) {
    fail("JSON", std::string_view(error.what()).substr(0, 200));
  }

  const Attribute& result() const { return open_.front().items.front(); }

 private:
  struct Level {
    std::vector<std::string> names;
    Attribute::List items;
  };

  bool add(Attribute value) {
    open_.back().items.push_back(std::move(value));
    return true;
  }

  bool open() {
    check_json_depth(std::ssize(open_));
    open_.emplace_back();
    return true;
  }

  Level close() {
    Level level = std::move(open_.back());
    open_.pop_back();
    return level;
  }

  std::vector<Level> open_{1};  // The first holds the result.
};

}  // namespace

inline nlohmann::json attribute_to_json(const Attribute& attribute, Index depth) {
  if (attribute.is<bool>()) return attribute.boolean();
  if (attribute.is<std::int64_t>()) return attribute.integer();
  if (attribute.is<double>()) return attribute.number();
  if (attribute.is<std::string>()) return attribute.string();
  if (attribute.is_null()) return nullptr;
  check_json_depth(depth);
  if (attribute.is<Attribute::Record>()) {
    nlohmann::json::object_t object;
    for (const std::string& name : attribute.record().keys())
      object[name] = attribute_to_json(attribute[name], depth + 1);
    return object;
  }
  nlohmann::json::array_t array;
  for (const Attribute& item : attribute.list()) array.push_back(attribute_to_json(item, depth + 1));
  return array;
}

JAGREC_INLINE Attribute parse_json(std::string_view json) {
  check_json_size(json);
  AttributeBuilder builder;
  nlohmann::json::sax_parse(json.data(), json.data() + json.size(), &builder);
  return builder.result();
}

JAGREC_INLINE std::string read_json_text(const std::filesystem::path& path) {
  const InputFile file(path);
  if (file.size() == 0) fail("JSON", "expected text, got an empty file");
  expect_at_most("JSON", max_json_bytes, "bytes", file.size());
  return file.read_text(file.size());
}

JAGREC_INLINE std::string write_json(const Attribute& attribute) {
  try {
    std::string json = attribute_to_json(attribute, 1).dump();
    check_json_size(json);
    return json;
  } catch (const nlohmann::json::exception& error) {
    fail("JSON", "expected names in UTF-8: ", error.what());
  }
}

}  // namespace jagrec::detail
