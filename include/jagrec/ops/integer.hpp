#pragma once

#include <cstdint>

#include "jagrec/core/dtype.hpp"

namespace jagrec::detail {

/// What elementwise formulas compute integers and bools in. Arithmetic wraps around, as PyTorch's does, where C++ would
/// leave it undefined.
struct Integer {
  Index value = 0;
  bool divided_by_zero = false;

  Integer() = default;
  constexpr Integer(Index number) : value(number) {}

  constexpr std::uint64_t bits() const { return static_cast<std::uint64_t>(value); }

  friend constexpr Integer operator+(Integer a, Integer b) { return static_cast<Index>(a.bits() + b.bits()); }
  friend constexpr Integer operator-(Integer a, Integer b) { return static_cast<Index>(a.bits() - b.bits()); }
  friend constexpr Integer operator*(Integer a, Integer b) { return static_cast<Index>(a.bits() * b.bits()); }
  friend constexpr Integer operator&(Integer a, Integer b) { return static_cast<Index>(a.bits() & b.bits()); }
  friend constexpr Integer operator|(Integer a, Integer b) { return static_cast<Index>(a.bits() | b.bits()); }
  friend constexpr Integer operator^(Integer a, Integer b) { return static_cast<Index>(a.bits() ^ b.bits()); }
  friend constexpr Integer operator-(Integer a) { return Integer() - a; }

  friend constexpr bool operator==(Integer a, Integer b) { return a.value == b.value; }
  friend constexpr bool operator<(Integer a, Integer b) { return a.value < b.value; }
  friend constexpr bool operator<=(Integer a, Integer b) { return a.value <= b.value; }
  friend constexpr bool operator>(Integer a, Integer b) { return a.value > b.value; }
  friend constexpr bool operator>=(Integer a, Integer b) { return a.value >= b.value; }

  friend constexpr Integer abs(Integer a) { return a.value < 0 ? -a : a; }
  friend constexpr Integer maximum(Integer a, Integer b) { return a < b ? b : a; }
  friend constexpr Integer minimum(Integer a, Integer b) { return b < a ? b : a; }

  /// These round down, as Python does.
  friend constexpr Integer floor_divide(Integer a, Integer b) {
    Integer quotient = -a;
    quotient.divided_by_zero = b.value == 0;
    if (b.value == 0 || b.value == -1) return quotient;
    return a.value / b.value - (a.value % b.value != 0 && (a.value < 0) != (b.value < 0) ? 1 : 0);
  }

  friend constexpr Integer remainder(Integer a, Integer b) {
    const Integer quotient = floor_divide(a, b);
    return quotient.divided_by_zero ? quotient : a - quotient * b;
  }
};

}  // namespace jagrec::detail
