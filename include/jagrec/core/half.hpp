#pragma once

#include <bit>
#include <cstdint>

// The 16-bit floats, as storage alone: they widen to float for arithmetic. C++20 has neither, and Eigen's would make
// <jagrec/sparse.hpp> depend on it. Narrowing rounds to nearest, with ties to even.
namespace jagrec {

namespace detail {

inline constexpr float greatest_float16 = 65504;
inline constexpr float greatest_bfloat16 = 0x1.FEp127F;

}  // namespace detail

/// IEEE 754 binary16. Its greatest finite value is 65,504.
class Float16 {
 public:
  Float16() = default;

  constexpr explicit Float16(float value) {
    const auto all = std::bit_cast<std::uint32_t>(value);
    const std::uint32_t magnitude = all & 0x7FFF'FFFFU;
    std::uint32_t bits = 0;
    if (magnitude >= std::bit_cast<std::uint32_t>(0x1p16F)) {
      bits = magnitude > 0x7F80'0000U ? 0x7E00U : 0x7C00U;
    } else if (magnitude < std::bit_cast<std::uint32_t>(0x1p-14F)) {
      // Floats near 0.5 lie as far apart as subnormal halves do, so the addition does the rounding.
      bits = std::bit_cast<std::uint32_t>(std::bit_cast<float>(magnitude) + 0.5F) - std::bit_cast<std::uint32_t>(0.5F);
    } else {
      bits = (magnitude - exponent_gap + 0xFFFU + ((magnitude >> 13U) & 1U)) >> 13U;
    }
    bits_ = static_cast<std::uint16_t>(((all >> 16U) & 0x8000U) | bits);
  }

  constexpr operator float() const {
    const std::uint32_t magnitude = bits_ & 0x7FFFU;
    std::uint32_t bits = (magnitude << 13U) + (magnitude >= 0x7C00U ? 2 * exponent_gap : exponent_gap);
    if (magnitude < 0x400U) bits = std::bit_cast<std::uint32_t>(static_cast<float>(magnitude) * 0x1p-24F);
    return std::bit_cast<float>(((bits_ & 0x8000U) << 16U) | bits);
  }

 private:
  static constexpr std::uint32_t exponent_gap = (127U - 15U) << 23U;  // Between the two formats' biases.

  std::uint16_t bits_;
};

/// The upper half of a float: the same range, with 8 bits of precision.
class BFloat16 {
 public:
  BFloat16() = default;

  constexpr explicit BFloat16(float value) {
    const auto all = std::bit_cast<std::uint32_t>(value);
    const bool is_nan = (all & 0x7FFF'FFFFU) > 0x7F80'0000U;
    bits_ = static_cast<std::uint16_t>((is_nan ? all | 0x40'0000U : all + 0x7FFFU + ((all >> 16U) & 1U)) >> 16U);
  }

  constexpr operator float() const { return std::bit_cast<float>(std::uint32_t{bits_} << 16U); }

 private:
  std::uint16_t bits_;
};

}  // namespace jagrec
