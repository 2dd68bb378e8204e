#pragma once

#include <string_view>

#include "jagrec/graph/call.hpp"

namespace jagrec::detail {

/// A linear layer with narrow weights. It rounds its input to match, and so has no gradient.
struct QuantizedLinear {
  static constexpr std::string_view name = "jagrec.quantized_linear";
  static constexpr std::string_view summary =
      "From x, a weight of int8 or bfloat16, a scale for each of its rows and a bias, x·weightᵀ·scales + bias. The "
      "last two are optional. Each row of x is first rounded to 8 bits within its own range, or to bfloat16.";
  static constexpr OpTraits traits{.is_pure = true};
  /// So that a sum of products of bytes fits in 32 bits.
  static constexpr Index most_int8_inputs = 1 << 16;

  static void infer(const Signature& types) {
    types.expect_operands(4);
    const DType format = types[1].dtype == DType::bfloat16 ? DType::bfloat16 : DType::int8;
    const Shape& weight = types.expect(1, "a weight", format, {dynamic, dynamic});
    if (weight[1] == 0 || (format == DType::int8 && weight[1] > most_int8_inputs)) {
      types.fail("expected at least 1 input, and for int8 at most ", most_int8_inputs, ", got ", weight[1]);
    }
    const int last = types[0].shape.rank() - 1;
    if (last < 0 || types[0].dtype != DType::float32 || !may_equal(types[0].shape[last], weight[1])) {
      types.fail("expected an input of float32[..., ", types.size(1, 1), "], got ", types[0]);
    }
    if (types[2].present()) types.expect(2, "scales", DType::float32, {weight[0]});
    if (types[3].present()) types.expect(3, "a bias", DType::float32, {weight[0]});
    Dims sizes = types.sizes(0);
    sizes[last] = types.size(1, 0);
    types.add_output(DType::float32, sizes);
  }
};

/// How a row of an int8 layer's input is rounded: x is about `step` · (code − `zero`). Codes are 1 to 255, so they are
/// bytes with or without 128 taken off.
struct RowCoding {
  float step;
  float inverse_step;
  int zero;

  /// For numbers from `least` to `greatest`, between which 0 lies. If one of them is not finite, `step` is NaN.
  JAGREC_HOST_DEVICE static RowCoding of(float least, float greatest, bool is_finite) {
    constexpr float least_step = 1e-30F;
    constexpr float share = 1.0F / 252;  // It leaves room at both ends for rounding, so no code needs clamping.
    if (!is_finite) return {__builtin_nanf(""), 0, 128};
    const float wanted = (0.5F * greatest - 0.5F * least) * (2 * share);
    const float step = wanted < least_step ? least_step : wanted;
    const float inverse_step = 1 / step;
    return {step, inverse_step, static_cast<int>(2.5F - least * inverse_step)};
  }

  /// A code is x · `inverse_step` plus this, rounded toward 0.
  JAGREC_HOST_DEVICE float offset() const { return static_cast<float>(zero) + 0.5F; }
};

JAGREC_INLINE void kernel(const QuantizedLinear& op, const Cpu& cpu, const KernelCall& call);

}  // namespace jagrec::detail
