#pragma once

#include <cmath>
#include <limits>
#include <numbers>
#include <string>
#include <vector>

#include "jagrec/pt2/call.hpp"

namespace jagrec::detail::pt2 {

/// The op's own row of the elementwise table, on its arguments in order.
inline Results same_function(Call& c) {
  std::vector<Operand> operands;
  for (const std::string& name : c.node().arguments.keys()) operands.push_back(c.operand(name));
  return elementwise(function_of(c), operands);
}

inline Value truncate(Value x) {
  return is_floating(x.dtype()) ? where(x < 0, elementwise("ceil", {x}), elementwise("floor", {x})) : x;
}

/// The remainder that has the sign of `a`.
inline Value fmod(Value a, Value b) { return sign(a) * remainder(abs(widened(a)), abs(widened(b))); }

inline Value divide(Value a, Value b, const std::string& rounding) {
  if (rounding.empty()) return a / b;
  if (rounding == "floor") return floor_divide(a, b);
  return is_floating(a.dtype()) || is_floating(b.dtype()) ? truncate(a / b) : floor_divide(a - fmod(a, b), b);
}

inline Value logaddexp(Value a, Value b) { return maximum(a, b) + softplus(where(eq(a, b), 0.0, -abs(a - b))); }

/// True of −0 too.
inline Value sign_bit(Value x) { return (x < 0) | (eq(x, 0) & (1.0 / x < 0)); }

inline Value two_to_the(const Operand& exponent, Draft& draft) {
  constexpr Index widest_shift = 62;
  if (exponent.tensor.present()) return power(Operand(2).as(DType::int64, draft), exponent);
  if (exponent.integer < 0 || exponent.integer > widest_shift) fail("", "expected a shift of 0 to 62 bits");
  return Operand(Index{1} << exponent.integer).as(DType::int64, draft);
}

/// PyTorch's `to`. A narrower integer type wraps, where `cast` would throw.
inline Value convert(Value x, DType dtype) {
  Draft& draft = x.draft();
  if (draft.wide_by_narrow.contains(x.id) && dtype == DType::int64) return draft.wide_by_narrow.at(x.id);
  if (x.dtype() == dtype) return x;
  if (draft.offsets_by_lengths.contains(x.id) && (dtype == DType::int32 || dtype == DType::int64)) {
    const Value lengths = cast(x, dtype);
    draft.offsets_by_lengths[lengths.id] = draft.offsets_by_lengths.at(x.id);
    return lengths;
  }
  if (is_integer(dtype) && is_integer(x.dtype()) && size_of(dtype) <= size_of(x.dtype())) {
    const Index range = Index{1} << (8 * size_of(dtype));
    const Index half = dtype == DType::uint8 ? 0 : range / 2;
    x = elementwise("bitwise_and", {widened(x) + half, range - 1}) - half;
  }
  return cast(x, dtype);
}

/// Either bound may be left out.
inline Results clamp_between(Call& c) {
  if (c.has("min") && c.has("max")) return clamp(c.self(), c.operand("min"), c.operand("max"));
  return c.has("min") ? maximum(c.self(), c.operand("min")) : minimum(c.self(), c.operand("max"));
}

inline void add_arithmetic(Lowerings& table) {
  table.add("add", [](Call& c) -> Results {
    if (c.result_dtype() == DType::boolean) return truth(c.self()) | truth(c.tensor("other"));
    const Operand alpha = c.operand("alpha", 1);
    return c.self() + (alpha.is(1) ? c.operand("other") : c.tensor("other") * alpha);
  });
  table.add("sub subtract", [](Call& c) -> Results {
    const Operand alpha = c.operand("alpha", 1);
    return c.self() - (alpha.is(1) ? c.operand("other") : c.tensor("other") * alpha);
  });
  table.add("rsub", [](Call& c) -> Results { return c.operand("other") - scaled(c.self(), c.operand("alpha", 1)); });
  table.add("mul multiply", [](Call& c) -> Results { return c.self() * c.operand("other"); });
  table.add("div divide true_divide",
            [](Call& c) -> Results { return divide(c.self(), c.tensor("other"), c.string("rounding_mode")); });
  table.add("floor_divide remainder maximum minimum abs sign square", same_function);
  table.add("fmod", [](Call& c) -> Results { return fmod(c.self(), c.tensor("other")); });
  table.add("neg negative", [](Call& c) -> Results { return -c.self(); });
  table.add("positive", [](Call& c) -> Results { return c.self(); });
  table.add("absolute", [](Call& c) -> Results { return abs(c.self()); });
  table.add("sgn", [](Call& c) -> Results { return sign(c.self()); });
  table.add("reciprocal", [](Call& c) -> Results { return 1.0 / c.self(); });
  table.add("pow float_power", [](Call& c) -> Results { return power(c.self(), c.operand("exponent")); });
  table.add("clamp clip clamp_min clamp_max", clamp_between);
  table.add("fmax fmin", [](Call& c) -> Results {
    const Value a = c.self();
    const Value b = c.tensor("other");
    return where(is_nan(b) | (function_of(c) == "fmax" ? a > b : a < b), a, b);
  });
  table.add("copysign", [](Call& c) -> Results {
    const Value magnitude = abs(floats(c.self()));
    return where(sign_bit(c.tensor("other")), -magnitude, magnitude);
  });
  table.add("lerp", [](Call& c) -> Results { return c.self() + (c.tensor("end") - c.self()) * c.operand("weight"); });
  table.add("addcmul", [](Call& c) -> Results {
    return c.self() + scaled(c.tensor("tensor1") * c.tensor("tensor2"), c.operand("value", 1));
  });
  table.add("addcdiv", [](Call& c) -> Results {
    return c.self() + scaled(c.tensor("tensor1") / c.tensor("tensor2"), c.operand("value", 1));
  });
  table.add("floor ceil round", [](Call& c) -> Results {
    if (!is_floating(c.self().dtype())) return c.self();
    if (!c.has("decimals")) return elementwise(function_of(c), {c.self()});
    const double scale = std::pow(10.0, c.integer("decimals"));
    return elementwise("round", {c.self() * scale}) / scale;
  });
  table.add("trunc fix", [](Call& c) -> Results { return truncate(c.self()); });
  table.add("frac", [](Call& c) -> Results { return c.self() - truncate(c.self()); });
  table.add("nan_to_num", [](Call& c) -> Results {
    const Value x = c.self();
    c.ignore({"nan", "posinf", "neginf"});
    if (!is_floating(x.dtype())) return x;
    const double greatest = x.dtype() == DType::float16 ? greatest_float16 : std::numeric_limits<float>::max();
    const Value bounded =
        where(eq(x, infinity), c.number("posinf", greatest), where(eq(x, -infinity), c.number("neginf", -greatest), x));
    return where(is_nan(x), c.number("nan", 0), bounded);
  });
  table.add("to _to_copy type_as", [](Call& c) -> Results {
    c.ignore({"copy", "other"});
    return c.self().dtype() == c.result_type().dtype ? c.self() : convert(c.self(), c.result_dtype());
  });
}

inline void add_functions_of_floats(Lowerings& table) {
  using std::numbers::ln10, std::numbers::ln2, std::numbers::pi;
  table.add("sqrt rsqrt exp expm1 log log1p erf sin cos tanh atan2", same_function);
  table.add("exp2", [](Call& c) -> Results { return elementwise("pow", {2.0, c.self()}); });
  table.add("log2", [](Call& c) -> Results { return log(c.self()) / ln2; });
  table.add("log10", [](Call& c) -> Results { return log(c.self()) / ln10; });
  table.add("erfc", [](Call& c) -> Results { return 1.0 - elementwise("erf", {c.self()}); });
  table.add("tan", [](Call& c) -> Results { return elementwise("sin", {c.self()}) / elementwise("cos", {c.self()}); });
  table.add("atan", [](Call& c) -> Results { return elementwise("atan2", {c.self(), 1.0}); });
  table.add("asin acos", [](Call& c) -> Results {
    const Value x = c.self();
    const Value other_side = sqrt((1.0 - x) * (1.0 + x));
    return function_of(c) == "asin" ? elementwise("atan2", {x, other_side}) : elementwise("atan2", {other_side, x});
  });
  table.add("sinh", [](Call& c) -> Results { return (expm1(c.self()) - expm1(-floats(c.self()))) * 0.5; });
  table.add("cosh", [](Call& c) -> Results { return (exp(c.self()) + exp(-floats(c.self()))) * 0.5; });
  table.add("asinh", [](Call& c) -> Results {
    const Value x = abs(floats(c.self()));
    return sign(c.self()) * log1p(x + x / (1.0 / x + sqrt(square(1.0 / x) + 1.0)));
  });
  table.add("acosh", [](Call& c) -> Results { return log(c.self() + sqrt(c.self() - 1.0) * sqrt(c.self() + 1.0)); });
  table.add("atanh", [](Call& c) -> Results { return (log1p(c.self()) - log1p(-floats(c.self()))) * 0.5; });
  table.add("deg2rad", [](Call& c) -> Results { return c.self() * (pi / 180); });
  table.add("rad2deg", [](Call& c) -> Results { return c.self() * (180 / pi); });
  table.add("hypot", [](Call& c) -> Results { return sqrt(square(c.self()) + square(c.tensor("other"))); });
  table.add("logaddexp", [](Call& c) -> Results { return logaddexp(c.self(), c.tensor("other")); });
  table.add("xlogy", [](Call& c) -> Results {
    const Value y = c.tensor("other");
    return where(eq(c.self(), 0) & eq(y, y), 0.0, c.self() * log(y));
  });
  table.add("logit special_logit", [](Call& c) -> Results {
    const Value p = c.has("eps") ? clamp(c.self(), c.number("eps", 0), 1 - c.number("eps", 0)) : c.self();
    return log(p / (1.0 - p));
  });
}

inline void add_activations(Lowerings& table) {
  table.add("sigmoid silu", same_function);
  table.add("special_expit", [](Call& c) -> Results { return sigmoid(c.self()); });
  table.add("relu",
            [](Call& c) -> Results { return is_floating(c.self().dtype()) ? relu(c.self()) : maximum(c.self(), 0); });
  table.add("relu6", [](Call& c) -> Results { return clamp(c.self(), 0, 6); });
  table.add("leaky_relu", [](Call& c) -> Results {
    return elementwise("leaky_relu", {c.self(), c.operand("negative_slope", 0.01)});
  });
  table.add("rrelu", [](Call& c) -> Results {
    if (c.flag("training")) fail("", "expected a model in eval mode");
    return elementwise("leaky_relu", {c.self(), (c.number("lower", 1.0 / 8) + c.number("upper", 1.0 / 3)) / 2});
  });
  table.add("prelu", [](Call& c) -> Results {
    return elementwise("leaky_relu", {c.self(), aligned_to(c.tensor("weight"), 1, c.self().rank())});
  });
  table.add("elu", [](Call& c) -> Results {
    const Value x = c.self();
    const Operand input_scale = c.operand("input_scale", 1);
    const Value y = elementwise("elu", {scaled(x, input_scale), c.operand("alpha", 1)});
    return scaled(input_scale.is(1) ? y : where(x > 0, x, y), c.operand("scale", 1));
  });
  table.add("selu",
            [](Call& c) -> Results { return elementwise("elu", {c.self(), 1.6732632423543772}) * 1.0507009873554805; });
  table.add("celu", [](Call& c) -> Results {
    const Operand alpha = c.operand("alpha", 1);
    return where(c.self() > 0, c.self(), expm1(c.self() / alpha) * alpha);
  });
  table.add("gelu", [](Call& c) -> Results {
    return elementwise(c.string("approximate") == "tanh" ? "gelu_tanh" : "gelu", {c.self()});
  });
  table.add("softplus", [](Call& c) -> Results {
    if (!c.has("beta") && !c.has("threshold")) return softplus(c.self());
    const Operand beta = c.operand("beta", 1);
    const Value x = scaled(c.self(), beta);
    return where(x > c.operand("threshold", 20), c.self(), softplus(x) / beta);
  });
  table.add("log_sigmoid", [](Call& c) -> Results { return -softplus(-c.self()); });
  table.add("mish", [](Call& c) -> Results { return c.self() * tanh(softplus(c.self())); });
  table.add("hardtanh",
            [](Call& c) -> Results { return clamp(c.self(), c.operand("min_val", -1), c.operand("max_val", 1)); });
  table.add("hardsigmoid", [](Call& c) -> Results { return clamp(c.self() + 3, 0, 6) / 6; });
  table.add("hardswish", [](Call& c) -> Results { return c.self() * clamp(c.self() + 3, 0, 6) / 6; });
  table.add("hardshrink",
            [](Call& c) -> Results { return where(abs(c.self()) <= c.number("lambd", 0.5), 0, c.self()); });
  table.add("softshrink", [](Call& c) -> Results {
    return c.self() - clamp(c.self(), -c.number("lambd", 0.5), c.number("lambd", 0.5));
  });
  table.add("threshold",
            [](Call& c) -> Results { return where(c.self() <= c.operand("threshold"), c.operand("value"), c.self()); });
  table.add("glu", [](Call& c) -> Results {
    const int axis = c.integer("dim", -1);
    const Dim half = c.self().size(axis) / 2;
    return slice(c.self(), axis, 0, half) * sigmoid(slice(c.self(), axis, half));
  });
  table.add("dropout native_dropout feature_dropout alpha_dropout feature_alpha_dropout", [](Call& c) -> Results {
    const double probability = c.number("p", 0);
    if (c.flag("train", true) && probability > 0) fail("", "expected a model in eval mode, got dropout that is on");
    return c.self();
  });
}

inline void add_logic(Lowerings& table) {
  table.add("eq ne lt le gt ge bitwise_and bitwise_or bitwise_xor", same_function);
  table.add("not_equal", [](Call& c) -> Results { return ne(c.self(), c.operand("other")); });
  table.add("less", [](Call& c) -> Results { return c.self() < c.operand("other"); });
  table.add("less_equal", [](Call& c) -> Results { return c.self() <= c.operand("other"); });
  table.add("greater", [](Call& c) -> Results { return c.self() > c.operand("other"); });
  table.add("greater_equal", [](Call& c) -> Results { return c.self() >= c.operand("other"); });
  table.add("__and__", [](Call& c) -> Results { return c.self() & c.tensor("other"); });
  table.add("__or__", [](Call& c) -> Results { return c.self() | c.tensor("other"); });
  table.add("__xor__", [](Call& c) -> Results { return elementwise("bitwise_xor", {c.self(), c.operand("other")}); });
  table.add("bitwise_not", [](Call& c) -> Results {
    if (c.self().dtype() == DType::boolean) return logical_not(c.self());
    return elementwise("bitwise_xor", {c.self(), c.self().dtype() == DType::uint8 ? 255 : -1});
  });
  table.add("bitwise_left_shift __lshift__", [](Call& c) -> Results {
    return convert(widened(c.self()) * two_to_the(c.operand("other"), c.draft()), c.result_dtype());
  });
  table.add("bitwise_right_shift __rshift__", [](Call& c) -> Results {
    return floor_divide(widened(c.self()), two_to_the(c.operand("other"), c.draft()));
  });
  table.add("logical_and", [](Call& c) -> Results { return truth(c.self()) & truth(c.tensor("other")); });
  table.add("logical_or", [](Call& c) -> Results { return truth(c.self()) | truth(c.tensor("other")); });
  table.add("logical_xor", [](Call& c) -> Results { return ne(truth(c.self()), truth(c.tensor("other"))); });
  table.add("logical_not", [](Call& c) -> Results { return logical_not(c.self()); });
  table.add("isnan", [](Call& c) -> Results { return is_nan(c.self()); });
  table.add("isinf", [](Call& c) -> Results { return eq(abs(c.self()), infinity); });
  table.add("isposinf", [](Call& c) -> Results { return eq(c.self(), infinity); });
  table.add("isneginf", [](Call& c) -> Results { return eq(c.self(), -infinity); });
  table.add("isfinite", [](Call& c) -> Results { return abs(c.self()) < infinity; });
  table.add("signbit", [](Call& c) -> Results { return sign_bit(c.self()); });
  table.add("isclose", [](Call& c) -> Results {
    const Value a = c.self();
    const Value b = c.tensor("other");
    const Value gap = abs(a - b);
    const Value is_close =
        eq(a, b) | ((gap < infinity) & (gap <= abs(b) * c.number("rtol", 1e-5) + c.number("atol", 1e-8)));
    return c.flag("equal_nan") ? is_close | (is_nan(a) & is_nan(b)) : is_close;
  });
  table.add("where", [](Call& c) -> Results {
    if (!c.has("self")) return nonzero(c.tensor("condition"));
    return where(c.tensor("condition"), c.operand("self"), c.operand("other"));
  });
  table.add("masked_fill", [](Call& c) -> Results {
    const Value x = comparable(c.self());
    return where(c.tensor("mask"), c.operand("value").as(x.dtype(), c.draft()), x);
  });
}

}  // namespace jagrec::detail::pt2
