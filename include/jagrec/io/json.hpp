#pragma once

#include <cstddef>
#include <cstdint>
#include <exception>
#include <limits>
#include <nlohmann/json.hpp>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <variant>
#include <vector>

#include "jagrec/pytree/attribute.hpp"

namespace jagrec::detail {

/// Deeper JSON is refused, since walks over it recurse. A pytree takes two levels for each of its own.
inline constexpr std::size_t max_json_depth = 128;

/// Builds an Attribute from the events of nlohmann's parser.
class AttributeBuilder {
 public:
  bool null() { return add({}); }
  bool boolean(bool value) { return add(Attribute(value)); }
  bool number_integer(std::int64_t value) { return add(Attribute(value)); }
  bool number_float(double value, const std::string& /*spelling*/) { return add(Attribute(value)); }
  bool string(std::string& value) { return add(Attribute(std::move(value))); }
  static bool binary(nlohmann::json::binary_t& /*value*/) { return false; }  // Text has none.
  bool start_object(std::size_t /*size*/) { return open(); }
  bool start_array(std::size_t /*size*/) { return open(); }

  bool number_unsigned(std::uint64_t value) {
    if (value > std::numeric_limits<std::int64_t>::max()) fail("JSON", "expected an integer below 2^63, got ", value);
    return number_integer(static_cast<std::int64_t>(value));
  }

  bool key(std::string& name) {
    open_.back().names.push_back(std::move(name));
    return true;
  }

  bool end_object() {
    Container object = close();
    return add(Attribute(Attribute::Record(std::move(object.names), std::move(object.items))));
  }

  bool end_array() { return add(Attribute(close().items)); }

  static bool parse_error(std::size_t position, const std::string& /*token*/, const std::exception& /*error*/) {
    fail("JSON", "expected valid JSON, got an error at byte ", position);
  }

  const Attribute& result() const { return open_.front().items.front(); }

 private:
  struct Container {
    std::vector<std::string> names;
    Attribute::List items;
  };

  bool add(Attribute value) {
    open_.back().items.push_back(std::move(value));
    return true;
  }

  bool open() {
    if (open_.size() > max_json_depth) fail("JSON", "expected at most ", max_json_depth, " levels of nesting, got more");
    open_.emplace_back();
    return true;
  }

  Container close() {
    Container last = std::move(open_.back());
    open_.pop_back();
    return last;
  }

  std::vector<Container> open_ = std::vector<Container>(1);
};

inline Attribute parse_json(std::string_view json) {
  AttributeBuilder builder;
  nlohmann::json::sax_parse(json.data(), json.data() + json.size(), &builder);
  return builder.result();
}

inline nlohmann::json json_tree(const Attribute& attribute, std::size_t depth = 0) {
  if (depth >= max_json_depth) fail("JSON", "expected at most ", max_json_depth, " levels of nesting, got more");
  return attribute.visit([&]<class T>(const T& value) -> nlohmann::json {
    if constexpr (std::is_same_v<T, std::monostate>) {
      return nullptr;
    } else if constexpr (std::is_same_v<T, Attribute::Record>) {
      nlohmann::json object = nlohmann::json::object();
      for (Index i = 0; i < value.size(); ++i) object[value.keys()[i]] = json_tree(value.values()[i], depth + 1);
      return object;
    } else if constexpr (std::is_same_v<T, Keys> || std::is_same_v<T, Attribute::List>) {
      nlohmann::json array = nlohmann::json::array();
      for (const Attribute& item : attribute.list()) array.push_back(json_tree(item, depth + 1));
      return array;
    } else {
      return value;
    }
  });
}

inline std::string write_json(const Attribute& attribute) {
  try {
    return json_tree(attribute).dump();
  } catch (const nlohmann::json::type_error& error) {
    fail("JSON", "expected names in UTF-8: ", error.what());
  }
}

}  // namespace jagrec::detail
