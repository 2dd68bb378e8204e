#pragma once

// Reads a recording of this folder that has a named case on each line.

#include <fstream>
#include <nlohmann/json.hpp>
#include <stdexcept>
#include <string>
#include <vector>

namespace test {

using Json = nlohmann::ordered_json;

inline std::vector<Json> read_recording(const std::string& name) {
  std::ifstream file("tests/torchrec/" + name);
  std::vector<Json> cases;
  for (std::string line; std::getline(file, line);) cases.push_back(Json::parse(line));
  return cases;
}

inline const Json& case_named(const std::vector<Json>& cases, const std::string& name) {
  for (const Json& recorded : cases) {
    if (recorded.at("name") == name) return recorded;
  }
  throw std::runtime_error("the recording has no case named " + name);
}

}  // namespace test
