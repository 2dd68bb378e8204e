#pragma once

#include <bit>
#include <cstdint>
#include <string_view>

#include "jagrec/core/dtype.hpp"
#include "jagrec/core/random.hpp"

namespace jagrec::detail {

/// Where a rank's block of a table lies among the elements of the whole, in row-major order.
struct PlaceInTable {
  Index first = 0;
  Index row_stride = 0;
};

/// How one step's new values for a 16-bit parameter come down from float, on every backend. Stochastic rounding picks
/// one of a number's two neighbours, the nearer more often, so that steps too small to show still count on average. Its
/// random bits follow from the parameter's path, the step and the element's place in the whole parameter.
class WeightRounding {
 public:
  /// To nearest.
  WeightRounding() = default;

  /// Stochastic.
  WeightRounding(std::string_view path, Index step, const PlaceInTable& place)
      : of_path_(RandomStream(0).fork(path)), noise_(of_path_.fork(step)), place_(place), is_stochastic_(true) {}

  constexpr void set_step(Index step) { noise_ = of_path_.fork(step); }

  /// `T` is Float16 or BFloat16. A number that it holds stays as it is, and one beyond its range stops at the end.
  template <class T>
  constexpr T round(float weight, Index row, Index column) const {
    constexpr bool is_half = dtype_of<T> == DType::float16;
    constexpr float greatest = is_half ? greatest_float16 : greatest_bfloat16;
    const auto sign = (std::bit_cast<std::uint32_t>(weight) >> 16U) & 0x8000U;
    const auto magnitude = std::bit_cast<float>(std::bit_cast<std::uint32_t>(weight) & 0x7FFF'FFFFU);
    if (is_stochastic_ && magnitude < greatest) {
      const auto noise = static_cast<std::uint32_t>(noise_.bits(place_.first + row * place_.row_stride + column));
      const std::uint32_t bits = is_half ? float16_bits(magnitude, noise) : bfloat16_bits(magnitude, noise);
      return std::bit_cast<T>(static_cast<std::uint16_t>(sign | bits));
    }
    return T(weight > greatest ? greatest : weight < -greatest ? -greatest : weight);
  }

 private:
  // Noise is added to the bits that are dropped, and so carries as often as they are near to doing so.
  static constexpr std::uint32_t bfloat16_bits(float magnitude, std::uint32_t noise) {
    return (std::bit_cast<std::uint32_t>(magnitude) + (noise & 0xFFFFU)) >> 16U;
  }

  static constexpr std::uint32_t float16_bits(float magnitude, std::uint32_t noise) {
    // Subnormal halves lie as far apart as the least normal ones, so they are rounded among those.
    constexpr float least_normal = 0x1p-14F;
    const bool is_subnormal = magnitude < least_normal;
    const auto bits = std::bit_cast<std::uint32_t>(is_subnormal ? magnitude + least_normal : magnitude);
    const auto above_least_normal = (bits - std::bit_cast<std::uint32_t>(least_normal) + (noise & 0x1FFFU)) >> 13U;
    return above_least_normal + (is_subnormal ? 0 : 0x400U);
  }

  RandomStream of_path_{0};
  RandomStream noise_{0};
  PlaceInTable place_;
  bool is_stochastic_ = false;
};

}  // namespace jagrec::detail
