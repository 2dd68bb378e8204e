#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <concepts>
#include <limits>
#include <span>
#include <string_view>
#include <vector>

#include "jagrec/ops/cast.hpp"
#include "jagrec/ops/elementwise_op.hpp"
#include "jagrec/ops/scalars.hpp"
#include "jagrec/pt2/value.hpp"

// Elementwise maths on Values, with PyTorch's promotion of types. Floats of every width are computed in float32.
namespace jagrec::detail::pt2 {

inline constexpr double infinity = std::numeric_limits<double>::infinity();

inline Value cast(Value x, DType dtype) { return x.dtype() == dtype ? x : x.draft().apply(Cast{dtype}, {x}); }

/// None stays None.
inline Value floats(Value x) { return x.present() ? cast(x, DType::float32) : x; }

/// In the type that sums are computed in: float32 or int64.
inline Value widened(Value x) { return cast(x, is_floating(x.dtype()) ? DType::float32 : DType::int64); }

/// A size as a scalar of int64.
inline Value scalar_of(Draft& draft, const Dim& size) {
  SizedCall sized(draft.backend(), {});
  const SizeScalar op{sized.bind(size)};
  return draft.apply(op, sized);
}

/// A scalar of 0 or more as a size.
inline Dim size_from(Value scalar) {
  Value& carrier = scalar.draft().size_carriers[scalar.id];
  if (!carrier.present()) carrier = scalar.draft().apply(SizeFromData{}, {cast(scalar, DType::int64)});
  return carrier.size(0);
}

/// A tensor or a Python number.
struct Operand {
  Operand(Value value) : tensor(value), dtype(value.dtype()) {}
  Operand(double value) : dtype(DType::float32), number(value) {}

  template <std::integral T>
  Operand(T value)
      : dtype(std::same_as<T, bool> ? DType::boolean : DType::int64),
        number(static_cast<double>(value)),
        integer(static_cast<Index>(value)) {}

  /// Whether it is the Python number `value`.
  bool is(double value) const { return !tensor.present() && number == value; }

  /// A tensor of `wanted`.
  Value as(DType wanted, Draft& draft) const {
    if (tensor.present()) return cast(tensor, wanted);
    const bool is_float = is_floating(wanted) || is_floating(dtype);
    const bool is_beyond_float = std::abs(number) > std::numeric_limits<float>::max();
    const auto rounded = static_cast<float>(is_beyond_float ? std::copysign(infinity, number) : number);
    Value& made = draft.numbers[text(wanted, is_float ? " bits " : " ",
                                     is_float ? Index{std::bit_cast<std::int32_t>(rounded)} : integer)];
    if (!made.present())
      made = cast(is_float ? draft.apply(Constant{rounded}, Values()) : scalar_of(draft, integer), wanted);
    return made;
  }

  Value tensor{};
  DType dtype;
  double number = 0;
  Index integer = 0;
};

/// Among integers, a tensor with axes decides the width, and failing that one without, and failing that a number.
inline DType promote(std::span<const Operand> operands) {
  DType dtype = DType::boolean;
  int highest = 0;
  for (const Operand& operand : operands) {
    if (is_floating(operand.dtype)) return DType::float32;
    if (operand.dtype == DType::boolean) continue;
    const int standing = !operand.tensor.present() ? 1 : operand.tensor.rank() == 0 ? 2 : 3;
    if (standing > highest || (standing == highest && size_of(operand.dtype) > size_of(dtype))) {
      dtype = operand.dtype;
    } else if (standing == highest && operand.dtype != dtype && size_of(operand.dtype) == size_of(dtype)) {
      dtype = DType::int32;  // int8 with uint8.
    }
    highest = std::max(highest, standing);
  }
  return dtype;
}

/// The row of the elementwise table with this name, with or without its "jagrec.". One operand must be a tensor.
inline Value elementwise(std::string_view function, const std::vector<Operand>& operands) {
  const ElementwiseRow* const row = std::ranges::find_if(elementwise_rows, [&](const ElementwiseRow& each) {
    return each.name.substr(each.name.find('.') + 1) == function;
  });
  const auto first = std::ranges::find_if(operands, [](const Operand& operand) { return operand.tensor.present(); });
  if (row == std::end(elementwise_rows) || first == operands.end()) fail(function, "expected a tensor");
  Draft& draft = first->tensor.draft();
  const bool selects = row->types == ElementwiseTypes::selection;
  DType dtype = promote(std::span(operands).subspan(selects ? 1 : 0));
  if (dtype == DType::boolean && !takes_bools(row->types)) dtype = DType::int64;
  if (!takes_integers(row->types)) dtype = DType::float32;
  Values converted;
  for (const Operand& operand : operands) {
    converted.push_back(operand.as(selects && converted.empty() ? DType::boolean : dtype, draft));
  }
  return draft.call(row->name, converted).front();
}

inline Value operator-(Value a) { return elementwise("negate", {a}); }
inline Value operator+(const Operand& a, const Operand& b) { return elementwise("add", {a, b}); }
inline Value operator-(const Operand& a, const Operand& b) { return elementwise("subtract", {a, b}); }
inline Value operator*(const Operand& a, const Operand& b) { return elementwise("multiply", {a, b}); }
inline Value operator/(const Operand& a, const Operand& b) { return elementwise("divide", {a, b}); }
inline Value operator<(const Operand& a, const Operand& b) { return elementwise("lt", {a, b}); }
inline Value operator<=(const Operand& a, const Operand& b) { return elementwise("le", {a, b}); }
inline Value operator>(const Operand& a, const Operand& b) { return elementwise("gt", {a, b}); }
inline Value operator>=(const Operand& a, const Operand& b) { return elementwise("ge", {a, b}); }
inline Value operator&(Value a, Value b) { return elementwise("bitwise_and", {a, b}); }
inline Value operator|(Value a, Value b) { return elementwise("bitwise_or", {a, b}); }
inline Value eq(const Operand& a, const Operand& b) { return elementwise("eq", {a, b}); }
inline Value ne(const Operand& a, const Operand& b) { return elementwise("ne", {a, b}); }
inline Value maximum(const Operand& a, const Operand& b) { return elementwise("maximum", {a, b}); }
inline Value minimum(const Operand& a, const Operand& b) { return elementwise("minimum", {a, b}); }
inline Value floor_divide(const Operand& a, const Operand& b) { return elementwise("floor_divide", {a, b}); }
inline Value remainder(const Operand& a, const Operand& b) { return elementwise("remainder", {a, b}); }
inline Value where(Value mask, const Operand& a, const Operand& b) { return elementwise("where", {mask, a, b}); }
inline Value abs(Value a) { return elementwise("abs", {a}); }
inline Value sign(Value a) { return elementwise("sign", {a}); }
inline Value square(Value a) { return elementwise("square", {a}); }
inline Value sqrt(Value a) { return elementwise("sqrt", {a}); }
inline Value rsqrt(Value a) { return elementwise("rsqrt", {a}); }
inline Value exp(Value a) { return elementwise("exp", {a}); }
inline Value expm1(Value a) { return elementwise("expm1", {a}); }
inline Value log(Value a) { return elementwise("log", {a}); }
inline Value log1p(Value a) { return elementwise("log1p", {a}); }
inline Value relu(Value a) { return elementwise("relu", {a}); }
inline Value sigmoid(Value a) { return elementwise("sigmoid", {a}); }
inline Value softplus(Value a) { return elementwise("softplus", {a}); }
inline Value tanh(Value a) { return elementwise("tanh", {a}); }

inline Value clamp(Value x, const Operand& low, const Operand& high) { return elementwise("clamp", {x, low, high}); }
inline Value truth(Value x) { return cast(x, DType::boolean); }
inline Value logical_not(Value x) { return eq(truth(x), false); }
inline Value is_nan(Value x) { return ne(x, x); }

/// `x` times a number that is mostly 1.
inline Value scaled(Value x, const Operand& factor) { return factor.is(1) ? x : x * factor; }

/// Small whole powers are products, which are exact for integers, and faster.
inline Value power(Value x, const Operand& exponent) {
  if (exponent.is(0.5)) return sqrt(x);
  if (exponent.is(-0.5)) return rsqrt(x);
  if (exponent.is(-1)) return 1.0 / x;
  const bool is_integral = !is_floating(x.dtype()) && !is_floating(exponent.dtype);
  if (!is_integral) x = floats(x);
  for (int whole = 1; whole <= (is_integral ? 63 : 4); ++whole) {
    if (!exponent.is(whole)) continue;
    Value product = x;
    for (int factors = 1; factors < whole; ++factors) product = product * x;
    return product;
  }
  if (!is_integral) return elementwise("pow", {x, exponent});
  // By squaring. A greater exponent than 63 overflows for any base but 0 and ±1.
  const Value bits = exponent.as(DType::int64, x.draft());
  Value product = Operand(1).as(DType::int64, x.draft());
  x = widened(x);
  for (Index bit = 1; bit < 64; bit *= 2, x = square(x)) {
    product = product * where(elementwise("bitwise_and", {bits, bit}), x, 1);
  }
  return product;
}

/// The lesser of two sizes.
inline Dim smaller(Draft& draft, const Dim& a, const Dim& b) {
  if (a.known() && b.known()) return std::min(*a.known(), *b.known());
  return size_from(minimum(scalar_of(draft, a), scalar_of(draft, b)));
}

}  // namespace jagrec::detail::pt2
