#pragma once

// A keyed batch as nested vectors, and random ones in each of the forms that jagrec stores.

#include <random>

#include "tests/support/batches.hpp"

namespace test {

struct NaiveValue {
  Ints row;
  float weight;  // 1 in a batch without weights.
  bool operator==(const NaiveValue&) const = default;
  friend std::ostream& operator<<(std::ostream& out, const NaiveValue& value) {
    for (const auto element : value.row) out << element << ' ';
    return out << '*' << value.weight;
  }
};

using NaiveBag = std::vector<NaiveValue>;

struct NaiveKey {
  std::string name;
  std::vector<NaiveBag> samples;
  bool operator==(const NaiveKey&) const = default;
  friend std::ostream& operator<<(std::ostream& out, const NaiveKey& key) {
    out << key.name << ':';
    for (const NaiveBag& bag : key.samples) out << doctest::toString(bag);
    return out;
  }
};

using Naive = std::vector<NaiveKey>;

/// Reads the stored tensors, after a round trip through the pytree has checked that they fit together.
inline Naive naive_of(const Ids& given) {
  const auto flat = jagrec::pytree::flatten(given);
  const auto batch = jagrec::pytree::unflatten<Ids>(flat.spec, flat.leaves);
  REQUIRE(batch == given);
  const std::int64_t width = batch.values().shape().numel(1);
  const std::int64_t* offsets = batch.offsets().data();
  Naive naive;
  for (const std::int64_t stored : batch.stride_per_key()) {
    const auto key = std::ssize(naive);
    naive.push_back({batch.keys()[key], {}});
    const auto& inverse = batch.inverse_indices();
    for (std::int64_t sample = 0; sample < (inverse ? inverse->size(1) : stored); ++sample) {
      const std::int64_t* bag = offsets + (inverse ? inverse->data()[key * inverse->size(1) + sample] : sample);
      NaiveBag& values = naive.back().samples.emplace_back();
      for (std::int64_t i = bag[0]; i < bag[1]; ++i) {
        const std::int64_t* row = batch.values().data() + i * width;
        values.push_back({{row, row + width}, batch.weights_or_none() ? batch.weights().data()[i] : 1});
      }
    }
    offsets += stored;
  }
  return naive;
}

/// One seed's choice of sizes and form, from which any number of batches can be drawn.
struct Scenario {
  enum class Form : std::uint8_t { fixed, variable, deduplicated };

  Scenario(unsigned seed, bool only_ids) : random(seed), width(only_ids || below(2) == 0 ? -1 : below(4)) {}

  std::int64_t below(std::int64_t limit) { return static_cast<std::int64_t>(random() % limit); }

  /// A batch, and what it must hold. Values are few, so that bags repeat.
  std::pair<Ids, Naive> draw(const std::string& prefix, std::int64_t batch_size) {
    Strings keys;
    Naive naive;
    Ints values;
    Floats weights;
    Ints lengths;
    Ints strides;
    Ints inverse;
    for (std::int64_t key = 0; key < key_count; ++key) {
      std::vector<NaiveBag> stored(form == Form::deduplicated ? below(4) + (batch_size > 0 ? 1 : 0) : batch_size);
      for (NaiveBag& bag : stored) {
        lengths.push_back(below(longest + 1));
        for (std::int64_t i = 0; i < lengths.back(); ++i) {
          bag.push_back({Ints(width < 0 ? 1 : width), weighted ? 0.5F + static_cast<float>(below(2)) : 1});
          for (std::int64_t& element : bag.back().row) values.push_back(element = below(4) - 1);
          weights.push_back(bag.back().weight);
        }
      }
      for (std::int64_t rank = 1, left = std::ssize(stored); rank <= ranks; ++rank, left -= strides.back()) {
        strides.push_back(rank == ranks ? left : below(left + 1));
      }
      keys.push_back(text(prefix, key));
      naive.push_back({keys.back(), {}});
      for (std::int64_t sample = 0; sample < batch_size; ++sample) {
        inverse.push_back(form == Form::deduplicated ? below(std::ssize(stored)) : sample);
        naive.back().samples.push_back(stored[inverse.back()]);
      }
    }
    const auto rows = width < 0 ? jagrec::Tensor(values) : jagrec::Tensor(values).reshape({std::ssize(weights), width});
    Ids batch = form == Form::fixed ? Ids::from_lengths(keys, rows, lengths)
                                    : Ids::from_variable_batch(keys, rows, lengths,
                                                               jagrec::Tensor(strides).reshape({key_count, ranks}));
    if (form == Form::deduplicated)
      batch = batch.with_inverse_indices(jagrec::Tensor(inverse).reshape({key_count, batch_size}));
    return {weighted ? batch.with_weights(weights) : batch, naive};
  }

  /// Whether `batch` is weighted, variable and deduplicated as those that are drawn.
  bool has_form(const Ids& batch) const {
    return batch.weights_or_none().has_value() == weighted &&
           batch.variable_stride_per_key() == (form != Form::fixed) &&
           batch.inverse_indices().has_value() == (form == Form::deduplicated);
  }

  std::mt19937 random;
  std::int64_t width;  // Of a value; -1 for a scalar.
  std::int64_t key_count = below(4);
  std::int64_t samples = below(6);
  std::int64_t longest = below(4);
  std::int64_t ranks = 1 + below(3);
  Form form = static_cast<Form>(below(3));
  bool weighted = below(2) == 1;
};

inline void for_each_scenario(bool only_ids,
                              jagrec::detail::FunctionRef<void(Scenario&, const Ids&, const Naive&)> check) {
  for (unsigned seed = 0; seed < 600; ++seed) {
    CAPTURE(seed);
    Scenario scenario(seed, only_ids);
    const auto [batch, naive] = scenario.draw("k", scenario.samples);
    REQUIRE(naive_of(batch) == naive);
    check(scenario, batch, naive);
  }
}

}  // namespace test
