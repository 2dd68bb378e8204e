#pragma once

#include <cstdint>
#include <limits>
#include <nlohmann/json.hpp>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "jagrec/pytree/attribute.hpp"

namespace jagrec::detail {

/// Deeper JSON is refused, since walks over it recurse. A pytree takes two levels for each of its own.
inline constexpr int max_json_depth = 128;

inline void check_json_depth(int depth) {
  if (depth > max_json_depth) fail("JSON", "expected at most ", max_json_depth, " levels of nesting, got more");
}

inline Attribute attribute_from_json(const nlohmann::json& json, int depth) {
  using Json = nlohmann::json;
  check_json_depth(depth);
  if (const auto* value = json.get_ptr<const Json::number_unsigned_t*>()) {
    if (*value > std::numeric_limits<std::int64_t>::max()) fail("JSON", "expected an integer below 2^63, got ", *value);
    return Attribute(static_cast<std::int64_t>(*value));
  }
  if (const auto* value = json.get_ptr<const Json::number_integer_t*>()) return Attribute(*value);
  if (const auto* value = json.get_ptr<const Json::number_float_t*>()) return Attribute(*value);
  if (const auto* value = json.get_ptr<const Json::boolean_t*>()) return Attribute(*value);
  if (const auto* value = json.get_ptr<const Json::string_t*>()) return Attribute(*value);
  Attribute::List items;
  if (const auto* array = json.get_ptr<const Json::array_t*>()) {
    for (const Json& item : *array) items.push_back(attribute_from_json(item, depth + 1));
    return Attribute(std::move(items));
  }
  if (const auto* object = json.get_ptr<const Json::object_t*>()) {
    std::vector<std::string> names;
    for (const auto& [name, item] : *object) {
      names.push_back(name);
      items.push_back(attribute_from_json(item, depth + 1));
    }
    return Attribute(Attribute::Record(std::move(names), std::move(items)));
  }
  return {};
}

inline nlohmann::json attribute_to_json(const Attribute& attribute, int depth) {
  check_json_depth(depth);
  if (attribute.is<bool>()) return attribute.boolean();
  if (attribute.is<std::int64_t>()) return attribute.integer();
  if (attribute.is<double>()) return attribute.number();
  if (attribute.is<std::string>()) return attribute.string();
  if (attribute.is_null()) return nullptr;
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

inline Attribute parse_json(std::string_view json) {
  try {
    return attribute_from_json(nlohmann::json::parse(json.data(), json.data() + json.size()), 1);
  } catch (const nlohmann::json::exception& error) {
    fail("JSON", std::string_view(error.what()).substr(0, 200));
  }
}

inline std::string write_json(const Attribute& attribute) {
  try {
    return attribute_to_json(attribute, 1).dump();
  } catch (const nlohmann::json::exception& error) {
    fail("JSON", "expected names in UTF-8: ", error.what());
  }
}

}  // namespace jagrec::detail
