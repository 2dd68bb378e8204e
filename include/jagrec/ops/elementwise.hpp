#pragma once

#include <array>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <string_view>
#include <type_traits>

#include "jagrec/graph/backward.hpp"
#include "jagrec/graph/call.hpp"
#include "jagrec/ops/broadcast.hpp"

namespace jagrec {
namespace detail {

/// A scalar. It has no operands, so it goes through `dispatch` with a backend of its own.
struct Constant {
  static constexpr std::string_view name = "constant";
  float value = 0;
  JAGREC_FIELDS(value)

  static void infer(const Signature& types) {
    types.expect_operands(0);
    types.add_output({DType::float32, {}});
  }
};

template <Backend B>
Tensor<float, B> constant(float value, const B& backend) {
  return Tensor<float, B>(dispatch(Constant{value}, backend, {}).front());
}

enum class UnaryFunction : std::uint8_t { negate, abs, relu, sigmoid, tanh, exp, log, sqrt };

/// `gate(a, b)` is a where b > 0, and 0 elsewhere. The losses take a prediction and a target.
enum class BinaryFunction : std::uint8_t {
  add,
  subtract,
  multiply,
  divide,
  maximum,
  minimum,
  gate,
  squared_error,
  logistic_loss
};

template <Backend B>
Tensor<float, B> gate(const Tensor<float, B>& value, const Tensor<float, B>& condition);

template <UnaryFunction F>
struct Unary {
  static constexpr std::string_view name =
      std::array{"negate", "abs", "relu", "sigmoid", "tanh", "exp", "log", "sqrt"}[static_cast<std::size_t>(F)];

  static void infer(const Signature& types) {
    types.expect_operands(1);
    types.add_output({DType::float32, types.expect(0, "an operand", DType::float32)});
  }

  template <class B>
  static void gradient(Backward<B>& step) {
    const auto g = step.output_gradient();
    const auto x = step.operand(0);
    const auto y = step.output();
    if constexpr (F == UnaryFunction::negate) step.add(0, -g);
    if constexpr (F == UnaryFunction::abs) step.add(0, gate(g, x) - gate(g, -x));
    if constexpr (F == UnaryFunction::relu) step.add(0, gate(g, y));
    if constexpr (F == UnaryFunction::sigmoid) step.add(0, g * y * (1.0F - y));
    if constexpr (F == UnaryFunction::tanh) step.add(0, g * (1.0F - y * y));
    if constexpr (F == UnaryFunction::exp) step.add(0, g * y);
    if constexpr (F == UnaryFunction::log) step.add(0, g / x);
    if constexpr (F == UnaryFunction::sqrt) step.add(0, g / (2.0F * y));
  }
};

template <BinaryFunction F>
struct Binary {
  static constexpr std::string_view name =
      std::array{"add",     "subtract", "multiply",      "divide",       "maximum",
                 "minimum", "gate",     "squared_error", "logistic_loss"}[static_cast<std::size_t>(F)];

  /// Losses do not broadcast: [B, 1] against [B] would silently compare every pair of samples.
  static constexpr bool is_loss = F == BinaryFunction::squared_error || F == BinaryFunction::logistic_loss;

  static void infer(const Signature& types) {
    types.expect_operands(2);
    const Shape& a = types.expect(0, "operands", DType::float32);
    const Shape& b =
        is_loss ? types.expect(1, "targets", DType::float32, a) : types.expect(1, "operands", DType::float32);
    types.add_output({DType::float32, broadcast_shapes(types, a, b)});
  }

  template <class B>
  static void gradient(Backward<B>& step) {
    const auto g = step.output_gradient();
    const auto a = step.operand(0);
    const auto b = step.operand(1);
    const auto add = [&](const auto& to_a, const auto& to_b) {
      step.add(0, is_loss ? to_a : sum_like(to_a, a));
      step.add(1, is_loss ? to_b : sum_like(to_b, b));
    };
    // At a tie, the maximum and the minimum give each side half, as PyTorch does.
    const auto share = [&](const auto& lead) { return 0.5F * (g + gate(g, lead) - gate(g, -lead)); };
    if constexpr (F == BinaryFunction::add) add(g, g);
    if constexpr (F == BinaryFunction::subtract) add(g, -g);
    if constexpr (F == BinaryFunction::multiply) add(g * b, g * a);
    if constexpr (F == BinaryFunction::divide) add(g / b, -g * step.output() / b);
    if constexpr (F == BinaryFunction::maximum) add(share(a - b), share(b - a));
    if constexpr (F == BinaryFunction::minimum) add(share(b - a), share(a - b));
    if constexpr (F == BinaryFunction::gate) step.add(0, sum_like(gate(g, b), a));
    if constexpr (F == BinaryFunction::squared_error) add(2.0F * g * (a - b), 2.0F * g * (b - a));
    if constexpr (F == BinaryFunction::logistic_loss) add(g * (sigmoid(a) - b), -g * a);
  }
};

template <Backend B>
Tensor<float, B> gate(const Tensor<float, B>& value, const Tensor<float, B>& condition) {
  return call_float(Binary<BinaryFunction::gate>{}, value, condition);
}

template <class T>
concept FloatTensor = std::same_as<T, Tensor<float, typename T::BackendType>>;

template <class T>
concept Number = std::is_arithmetic_v<T>;

template <class X, class Y>
concept ArithmeticOperands = (FloatTensor<X> && (FloatTensor<Y> || Number<Y>)) || (Number<X> && FloatTensor<Y>);

template <Number T>
float as_operand(std::string_view operation, T number) {
  if constexpr (std::is_floating_point_v<T>) {
    if (overflows(number, DType::float32)) fail(operation, "expected a number that float32 can hold, got ", number);
  }
  return static_cast<float>(number);
}

template <BinaryFunction F, class X, class Y>
auto call_binary(const X& x, const Y& y) {
  if constexpr (Number<X>) {
    return call_float(Binary<F>{}, constant(as_operand(Binary<F>::name, x), y.backend()), y);
  } else if constexpr (Number<Y>) {
    return call_float(Binary<F>{}, x, constant(as_operand(Binary<F>::name, y), x.backend()));
  } else {
    return call_float(Binary<F>{}, x, y);
  }
}

}  // namespace detail

/// Arithmetic on float tensors, or a tensor and a number. Shapes broadcast as in NumPy.
template <class X, class Y>
  requires detail::ArithmeticOperands<X, Y>
auto operator+(const X& x, const Y& y) {
  return detail::call_binary<detail::BinaryFunction::add>(x, y);
}

template <class X, class Y>
  requires detail::ArithmeticOperands<X, Y>
auto operator-(const X& x, const Y& y) {
  return detail::call_binary<detail::BinaryFunction::subtract>(x, y);
}

template <class X, class Y>
  requires detail::ArithmeticOperands<X, Y>
auto operator*(const X& x, const Y& y) {
  return detail::call_binary<detail::BinaryFunction::multiply>(x, y);
}

template <class X, class Y>
  requires detail::ArithmeticOperands<X, Y>
auto operator/(const X& x, const Y& y) {
  return detail::call_binary<detail::BinaryFunction::divide>(x, y);
}

/// The greater of each pair, or NaN if either is.
template <class X, class Y>
  requires detail::ArithmeticOperands<X, Y>
auto maximum(const X& x, const Y& y) {
  return detail::call_binary<detail::BinaryFunction::maximum>(x, y);
}

/// The lesser of each pair, or NaN if either is.
template <class X, class Y>
  requires detail::ArithmeticOperands<X, Y>
auto minimum(const X& x, const Y& y) {
  return detail::call_binary<detail::BinaryFunction::minimum>(x, y);
}

/// Functions of each element. NaN stays NaN.
template <Backend B>
Tensor<float, B> operator-(const Tensor<float, B>& x) {
  return detail::call_float(detail::Unary<detail::UnaryFunction::negate>{}, x);
}

template <Backend B>
Tensor<float, B> abs(const Tensor<float, B>& x) {
  return detail::call_float(detail::Unary<detail::UnaryFunction::abs>{}, x);
}

template <Backend B>
Tensor<float, B> relu(const Tensor<float, B>& x) {
  return detail::call_float(detail::Unary<detail::UnaryFunction::relu>{}, x);
}

template <Backend B>
Tensor<float, B> sigmoid(const Tensor<float, B>& x) {
  return detail::call_float(detail::Unary<detail::UnaryFunction::sigmoid>{}, x);
}

template <Backend B>
Tensor<float, B> tanh(const Tensor<float, B>& x) {
  return detail::call_float(detail::Unary<detail::UnaryFunction::tanh>{}, x);
}

template <Backend B>
Tensor<float, B> exp(const Tensor<float, B>& x) {
  return detail::call_float(detail::Unary<detail::UnaryFunction::exp>{}, x);
}

template <Backend B>
Tensor<float, B> log(const Tensor<float, B>& x) {
  return detail::call_float(detail::Unary<detail::UnaryFunction::log>{}, x);
}

template <Backend B>
Tensor<float, B> sqrt(const Tensor<float, B>& x) {
  return detail::call_float(detail::Unary<detail::UnaryFunction::sqrt>{}, x);
}

}  // namespace jagrec
