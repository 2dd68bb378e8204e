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
      : noise_(RandomStream(0).fork(path).fork(step)), place_(place), is_stochastic_(true) {}

  /// `T` is Float16 or BFloat16. A number that it holds stays as it is, and one beyond its range stops at the end.
  template <class T>
  constexpr T round(float weight, Index row, Index column) const {
    constexpr bool is_half = dtype_of<T> == DType::float16;
    constexpr float greatest = is_half ? greatest_float16 : greatest_bfloat16;
    constexpr std::uint32_t dropped_bits = is_half ? 0x1FFFU : 0xFFFFU;
    constexpr std::uint32_t sign_bit = 0x8000'0000U;
    const std::uint32_t sign = std::bit_cast<std::uint32_t>(weight) & sign_bit;
    float magnitude = std::bit_cast<float>(std::bit_cast<std::uint32_t>(weight) ^ sign);
    if (magnitude >= greatest) {
      magnitude = greatest;
    } else if (is_stochastic_ && magnitude < greatest) {  // Not for NaN.
      const auto noise = static_cast<std::uint32_t>(noise_.bits(place_.first + row * place_.row_stride + column));
      // Subnormal halves lie as far apart as the least normal ones, so they are rounded among those.
      const float lift = is_half && magnitude < 0x1p-14F ? 0x1p-14F : 0;
      const std::uint32_t bits = std::bit_cast<std::uint32_t>(magnitude + lift) + (noise & dropped_bits);
      magnitude = std::bit_cast<float>(bits & ~dropped_bits) - lift;
    }
    return T(std::bit_cast<float>(std::bit_cast<std::uint32_t>(magnitude) | sign));
  }

 private:
  RandomStream noise_{0};
  PlaceInTable place_;
  bool is_stochastic_ = false;
};

}  // namespace jagrec::detail
