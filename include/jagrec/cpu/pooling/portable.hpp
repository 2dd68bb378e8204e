#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <utility>

#include "jagrec/cpu/pooling/bag_run.hpp"
#include "jagrec/cpu/row_codec.hpp"

// Every instruction set's kernels have internal linkage. Otherwise a file built with wider -m flags could lend its copy
// of them to the whole program, and crash it on a processor that lacks those instructions.
namespace jagrec::detail {
namespace {
namespace portable {
#define JAGREC_TARGET

/// Four floats in the compiler's own vector type, which it lowers to whatever the target has.
struct Lanes {
  using Vector = float __attribute__((vector_size(16)));
  static constexpr Index count = 4;

  /// The numbers of vectors that have a kernel; a row is pooled in blocks of these. Each costs every user compile time.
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

  static ScaleAndBias load_half_scale_and_bias(const std::byte* from) { return load_scale_and_bias<Float16>(from); }
  static Vector multiply_add(Vector a, float b, Vector c) { return a * b + c; }
  static void store(float* to, Vector vector) { std::memcpy(to, &vector, sizeof vector); }

  /// Stores fewer than `count` lanes.
  static void store_first(float* to, Vector vector, Index lanes) {
    to[0] = vector[0];
    if (lanes > 1) to[1] = vector[1];
    if (lanes > 2) to[2] = vector[2];
  }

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

#include "jagrec/cpu/pooling/pool_bags.inc"
#undef JAGREC_TARGET
}  // namespace portable
}  // namespace
}  // namespace jagrec::detail
