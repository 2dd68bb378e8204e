#pragma once

#include <doctest/doctest.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <jagrec/core/tensor.hpp>
#include <limits>
#include <ostream>
#include <random>
#include <string>
#include <vector>

/// Checks that the statement throws a jagrec::Error whose message holds `words`.
#define CHECK_ERROR(words, ...) \
  CHECK(test::error_of([&] { static_cast<void>(__VA_ARGS__); }) == doctest::Contains(words))

template <class T>
struct doctest::StringMaker<std::vector<T>> {
  static doctest::String convert(const std::vector<T>& items) {
    std::ostringstream out;
    jagrec::detail::print_list(out, std::ssize(items), [&](jagrec::Index i) {
      if constexpr (requires { out << items[i]; }) {
        out << items[i];
      } else {
        out << doctest::toString(items[i]);
      }
    });
    return out.str().c_str();
  }
};

namespace test {

using Floats = std::vector<float>;
using Ints = std::vector<std::int64_t>;
using Strings = std::vector<std::string>;
using jagrec::detail::text;

inline constexpr float nan = std::numeric_limits<float>::quiet_NaN();
inline constexpr float infinity = std::numeric_limits<float>::infinity();

template <class Action>
doctest::String error_of(const Action& action) {
  try {
    action();
  } catch (const jagrec::Error& error) {
    return error.what();
  }
  return "(nothing was thrown)";
}

inline jagrec::Tensor<float> matrix(jagrec::Index rows, Floats elements) {
  return jagrec::Tensor<float>(std::move(elements)).reshape({rows, jagrec::dynamic});
}

inline jagrec::Tensor<float> random_tensor(const jagrec::Shape& shape, unsigned seed, float low = -1, float high = 1) {
  std::mt19937 random(seed);
  Floats elements(shape.numel());
  for (float& element : elements) element = std::uniform_real_distribution(low, high)(random);
  return jagrec::Tensor<float>(std::move(elements)).reshape(shape);
}

/// The largest difference between two lists, relative to the expected value where that is above 1. Infinite if their
/// sizes differ or one has a NaN.
template <class T = float>
double distance(const Floats& actual, const std::vector<T>& expected) {
  double largest = actual.size() == expected.size() ? 0 : infinity;
  for (std::size_t i = 0; i < std::min(actual.size(), expected.size()); ++i) {
    const double wanted = expected[i];
    const double difference = std::abs(actual[i] - wanted) / std::max(1.0, std::abs(wanted));
    largest = std::isnan(difference) ? infinity : std::max(largest, difference);
  }
  return largest;
}

}  // namespace test
