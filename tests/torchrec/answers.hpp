#pragma once

// Reads answers.jsonl onto a backend, and compares jagrec's values with those in it. The includer names the backend
// first, as `test::Tested`.

#include <fstream>
#include <jagrec/sparse.hpp>
#include <nlohmann/json.hpp>

#include "tests/support/batches.hpp"

namespace test {

using Json = nlohmann::ordered_json;

template <class T>
using On = jagrec::Tensor<T, Tested>;

/// Arithmetic may differ from TorchRec's by this much, relative to the value where that is above 1. Whatever is only
/// moved, rounded or counted must match exactly.
inline constexpr double arithmetic_tolerance = 1e-6;
inline constexpr double exactly = 0;

/// Calls `replay` for each case of a kind, of which there must be `count`.
inline void for_each_case(const std::string& kind, int count, jagrec::detail::FunctionRef<void(const Json&)> replay) {
  std::ifstream file("tests/torchrec/answers.jsonl");
  for (std::string line; std::getline(file, line);) {
    if (!line.starts_with(text(R"({"kind":")", kind, '"'))) continue;
    const Json recorded = Json::parse(line);
    const int seed = recorded["seed"];
    CAPTURE(seed);
    replay(recorded);
    --count;
  }
  REQUIRE(count == 0);
}

template <class T = float>
On<T> tensor_of(const Json& json) {
  return On<T>(json.at("data").get<std::vector<T>>()).reshape(jagrec::Shape(json.at("shape").get<Ints>()));
}

inline std::vector<On<float>> tensors_of(const Json& json) {
  std::vector<On<float>> tensors;
  for (const Json& item : json) tensors.push_back(tensor_of(item));
  return tensors;
}

inline jagrec::Keys keys_of(const Json& json) { return json.get<Strings>(); }

template <class T = float>
jagrec::JaggedTensor<T, Tested> jagged_of(const Json& json) {
  const auto bags = jagrec::JaggedTensor<T, Tested>::from_lengths(tensor_of<T>(json["values"]),
                                                                  tensor_of<jagrec::Index>(json["lengths"]));
  return json["weights"].is_null() ? bags : bags.with_weights(tensor_of(json["weights"]));
}

template <class T = std::int64_t>
jagrec::KeyedJaggedTensor<T, Tested> batch_of(const Json& json) {
  using Batch = jagrec::KeyedJaggedTensor<T, Tested>;
  const jagrec::Keys keys = keys_of(json["keys"]);
  const auto values = tensor_of<T>(json["values"]);
  const auto lengths = tensor_of<jagrec::Index>(json["lengths"]);
  Batch batch = Batch::from_lengths({}, {}, {});
  if (json["strides"].is_null()) {
    batch = Batch::from_lengths(keys, values, lengths);
  } else {
    Ints strides;
    for (const Json& row : json["strides"]) strides.insert(strides.end(), row.begin(), row.end());
    const jagrec::Index ranks = keys.empty() ? 1 : jagrec::dynamic;
    batch = Batch::from_variable_batch(keys, values, lengths, On<jagrec::Index>(strides).reshape({keys.size(), ranks}));
  }
  if (!json["inverse"].is_null()) batch = batch.with_inverse_indices(tensor_of<jagrec::Index>(json["inverse"]));
  return json["weights"].is_null() ? batch : batch.with_weights(tensor_of(json["weights"]));
}

inline jagrec::KeyedTensor<float, Tested> keyed_of(const Json& json) {
  return {keys_of(json["keys"]), json["widths"].get<Ints>(), tensor_of(json["values"]), json["key_dim"]};
}

inline void check_tensor(const On<float>& actual, const Json& recorded, double tolerance) {
  const On<float> expected = tensor_of(recorded);
  CAPTURE(actual);
  CAPTURE(expected);
  CHECK(actual.shape() == expected.shape());
  CHECK(distance(actual.to_vector(), expected.to_vector()) <= tolerance);
}

inline void check_tensors(const std::vector<On<float>>& actual, const Json& recorded, double tolerance) {
  REQUIRE(actual.size() == recorded.size());
  for (std::size_t i = 0; i < actual.size(); ++i) check_tensor(actual[i], recorded[i], tolerance);
}

}  // namespace test
