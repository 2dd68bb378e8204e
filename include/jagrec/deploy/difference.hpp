#pragma once

// The one rule by which results are compared, in C++ and in Python.

#include <algorithm>
#include <cmath>
#include <limits>

#include "jagrec/runtime/any_value.hpp"

namespace jagrec::detail {

/// The difference between things that no tolerance should let pass.
inline constexpr double unlike = std::numeric_limits<double>::infinity();

inline double difference(double actual, double expected) {
  if (actual == expected || (std::isnan(actual) && std::isnan(expected))) return 0;
  if (!std::isfinite(actual) || !std::isfinite(expected)) return unlike;
  return std::abs(actual - expected) / (1 + std::abs(expected));
}

/// The largest |actual - expected| / (1 + |expected|). It is infinite if the types, or any integers, differ.
inline double largest_difference(const AnyTensor<Cpu>& actual, const AnyTensor<Cpu>& expected) {
  if (actual.type() != expected.type()) return unlike;
  if (!actual.type().present()) return 0;
  const AnyTensor<Cpu> packed_actual = actual.contiguous();
  const AnyTensor<Cpu> packed_expected = expected.contiguous();
  const TensorRef a = ref_of(packed_actual);
  const TensorRef b = ref_of(packed_expected);
  if (!is_floating(a.dtype)) {
    return std::equal(a.data<char>(), a.data<char>() + a.bytes(), b.data<char>()) ? 0 : unlike;
  }
  return with_floating_type(a.dtype, [&]<class T>(T /*tag*/) {
    double largest = 0;
    for (Index i = 0, count = a.shape.numel(); i < count; ++i) {
      largest = std::max(largest, difference(static_cast<double>(a.data<T>()[i]), static_cast<double>(b.data<T>()[i])));
    }
    return largest;
  });
}

/// As above, over all their tensors. It is also infinite if their kinds or keys differ.
inline double largest_difference(const ValueParts<Cpu>& actual, const ValueParts<Cpu>& expected) {
  if (actual.kind != expected.kind || actual.keys != expected.keys || actual.layout != expected.layout) return unlike;
  double largest = 0;
  for (Index slot = 0; slot < JaggedSlot::count; ++slot) {
    largest = std::max(largest, largest_difference(actual.slots[slot], expected.slots[slot]));
  }
  return largest;
}

}  // namespace jagrec::detail
