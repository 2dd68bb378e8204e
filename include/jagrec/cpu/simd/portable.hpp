#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <utility>

#include "jagrec/formats/row_codec.hpp"

// Every instruction set's kernels have internal linkage. Otherwise a file built with wider -m flags could lend its copy
// of them to the whole program, and crash it on a processor that lacks those instructions.
namespace jagrec::detail {
namespace {

/// Four floats in the compiler's own vector type, which it lowers to whatever the target has.
using Quad = float __attribute__((vector_size(16)));

[[gnu::always_inline]] inline void transpose(Quad (&rows)[4]) {
  const auto& [a, b, c, d] = rows;
  const Quad ab_low{a[0], b[0], a[1], b[1]};
  const Quad ab_high{a[2], b[2], a[3], b[3]};
  const Quad cd_low{c[0], d[0], c[1], d[1]};
  const Quad cd_high{c[2], d[2], c[3], d[3]};
  rows[0] = Quad{ab_low[0], ab_low[1], cd_low[0], cd_low[1]};
  rows[1] = Quad{ab_low[2], ab_low[3], cd_low[2], cd_low[3]};
  rows[2] = Quad{ab_high[0], ab_high[1], cd_high[0], cd_high[1]};
  rows[3] = Quad{ab_high[2], ab_high[3], cd_high[2], cd_high[3]};
}

/// Two floats, and two zeros.
[[gnu::always_inline]] inline Quad load_pair(const std::byte* from) {
  using Halves = std::uint64_t __attribute__((vector_size(16)));
  return __builtin_bit_cast(Quad, Halves{load_unaligned<std::uint64_t>(from), 0});
}

namespace portable {

struct Lanes {
  using Vector = Quad;
  using Bits = std::int32_t __attribute__((vector_size(16)));
  static constexpr Index count = 4;
  static constexpr int registers = 16;

  /// The numbers of vectors in which a row is pooled. Each has a kernel, which costs every user compile time.
  using Blocks = std::integer_sequence<int, 4, 1>;
  using UnweightedBlocks = Blocks;

  /// `count` numbers of a row, or their codes.
  template <DataType Format>
  static Vector load(const std::byte* from) {
    if constexpr (Format == DataType::fp32) return load_as<float>(from);
    if constexpr (Format == DataType::fp16) return load_as<Float16>(from);
    if constexpr (Format == DataType::bf16) return load_as<BFloat16>(from);
    if constexpr (Format == DataType::int8) return load_as<std::uint8_t>(from);
    constexpr std::byte low{15};
    const std::array codes{from[0] & low, from[0] >> 4U, from[1] & low, from[1] >> 4U};
    return load_as<std::uint8_t>(codes.data());
  }

  /// As `load_pair`, from two Float16.
  static Quad load_half_pair(const std::byte* from) {
    const auto [scale, bias] = load_scale_and_bias<Float16>(from);
    return Quad{scale, bias, 0, 0};
  }

  static Vector load(const float* from) { return load_unaligned<Vector>(reinterpret_cast<const std::byte*>(from)); }

  /// Loads 1 to `count` lanes, and zeros the rest.
  static Vector load_first(const float* from, Index lanes) {
    return lanes == count ? load(from) : Vector{from[0], lanes > 1 ? from[1] : 0, lanes > 2 ? from[2] : 0, 0};
  }

  static Vector broadcast(float number) { return Vector{number, number, number, number}; }
  static Vector multiply_add(Vector a, Vector b, Vector c) { return a * b + c; }

  /// A NaN in `x` stays.
  static Vector at_least(Vector x, Vector bound) { return bound > x ? bound : x; }
  static Vector at_most(Vector x, Vector bound) { return bound < x ? bound : x; }

  static Vector sqrt(Vector a) { return Vector{std::sqrt(a[0]), std::sqrt(a[1]), std::sqrt(a[2]), std::sqrt(a[3])}; }

  /// Rounds toward zero. The numbers must be in range.
  static Bits to_integers(Vector a) {
    return Bits{static_cast<int>(a[0]), static_cast<int>(a[1]), static_cast<int>(a[2]), static_cast<int>(a[3])};
  }

  static Vector to_floats(Bits a) {
    return Vector{static_cast<float>(a[0]), static_cast<float>(a[1]), static_cast<float>(a[2]),
                  static_cast<float>(a[3])};
  }

  /// A bit for each lane, from the lowest up. A NaN is not 0.
  static unsigned non_zero_lanes(Vector a) {
    const Bits bits = (a != 0) & Bits{1, 2, 4, 8};
    return static_cast<unsigned>(bits[0] | bits[1] | bits[2] | bits[3]);
  }

  /// Four numbers with the same sum.
  static Quad fold(Vector vector) { return vector; }

  static void store(float* to, Vector vector) { std::memcpy(to, &vector, sizeof vector); }

  /// Stores 1 to `count` lanes.
  static void store_first(float* to, Vector vector, Index lanes) {
    if (lanes == count) return store(to, vector);
    to[0] = vector[0];
    if (lanes > 1) to[1] = vector[1];
    if (lanes > 2) to[2] = vector[2];
  }

  /// Stores around the cache, where the set can. `to` is aligned.
  static void stream(float* to, Vector vector) { store(to, vector); }

 private:
  template <class T>
  static Vector load_as(const std::byte* from) {
    std::array<T, count> items;
    std::memcpy(items.data(), from, sizeof items);
    return Vector{static_cast<float>(items[0]), static_cast<float>(items[1]), static_cast<float>(items[2]),
                  static_cast<float>(items[3])};
  }
};

}  // namespace portable
}  // namespace
}  // namespace jagrec::detail
