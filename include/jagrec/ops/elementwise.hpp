#pragma once

#include <concepts>
#include <initializer_list>
#include <string_view>
#include <tuple>
#include <type_traits>

#include "jagrec/ops/elementwise_op.hpp"
#include "jagrec/ops/scalars.hpp"

// Functions of each element: one for each row of elementwise_table.inc, and the operators. Shapes broadcast as in
// NumPy, any operand but one may be a number, and types are promoted as in PyTorch. NaN stays NaN.
namespace jagrec {
namespace detail {

template <class T>
concept ElementwiseTensor = std::same_as<T, Tensor<typename T::value_type, typename T::BackendType>> &&
                            (std::same_as<typename T::value_type, float> || !Floating<typename T::value_type>);

template <class... X>
concept ElementwiseOperands = ((ElementwiseTensor<X> || Number<X>) && ...) && (ElementwiseTensor<X> || ...);

/// The type in which a function computes with tensors and numbers of these types.
struct Promotion {
  DType dtype = DType::boolean;
  bool has_integer_number = false;

  template <class X>
  constexpr void add() {
    if constexpr (ElementwiseTensor<X>) {
      add_tensor(dtype_of<typename X::value_type>);
    } else if constexpr (std::is_floating_point_v<X>) {
      dtype = DType::float32;
    } else {
      has_integer_number = has_integer_number || !std::same_as<X, bool>;
    }
  }

  constexpr void add_tensor(DType other) {
    if (other == dtype || other == DType::boolean || dtype == DType::float32) return;
    if (dtype == DType::boolean || other == DType::float32 || size_of(other) > size_of(dtype)) {
      dtype = other;
    } else if (size_of(other) == size_of(dtype)) {
      dtype = DType::int32;  // int8 with uint8.
    }
  }

  constexpr DType result(ElementwiseTypes types) const {
    if (!takes_integers(types)) return DType::float32;
    return dtype == DType::boolean && (has_integer_number || !takes_bools(types)) ? DType::int64 : dtype;
  }
};

template <class... X>
constexpr DType promoted(ElementwiseTypes types) {
  Promotion promotion;
  (promotion.add<X>(), ...);
  return promotion.result(types);
}

template <DType Wanted>
struct ElementOf;

#define JAGREC_ROW(dtype, Type, ...) \
  template <>                        \
  struct ElementOf<DType::dtype> : std::type_identity<Type> {};
JAGREC_ELEMENT_TYPES(JAGREC_ROW)
#undef JAGREC_ROW

template <class First, class... Rest>
const auto& backend_of_first_tensor(const First& first, [[maybe_unused]] const Rest&... rest) {
  if constexpr (ElementwiseTensor<First>) {
    return first.backend();
  } else {
    return backend_of_first_tensor(rest...);
  }
}

template <Backend B, class X>
AnyTensor<B> as_operand(std::string_view operation, const X& x, DType dtype, const B& backend) {
  if constexpr (Number<X>) {
    return scalar(operation, x, dtype, backend);
  } else {
    static_assert(std::same_as<typename X::BackendType, B>,
                  "an op's operands must share a backend: in a model, give every tensor the B of the model");
    return converted<B>(x, dtype);
  }
}

/// It does not depend on the function, so that it is compiled once for all that take such operands.
template <class First, class... Rest>
[[gnu::noinline]] auto call_promoted(ElementwiseFunction function, DType dtype, const First& first,
                                     const Rest&... rest) {
  const ElementwiseRow& row = row_of(function);
  const auto& backend = backend_of_first_tensor(first, rest...);
  using B = std::remove_cvref_t<decltype(backend)>;
  const AnyTensor<B> operands[] = {
      as_operand(row.name, first, row.types == ElementwiseTypes::selection ? DType::boolean : dtype, backend),
      as_operand(row.name, rest, dtype, backend)...};
  OperandList<B> list;
  for (const AnyTensor<B>& operand : operands) list.push_back(&operand);
  return call_elementwise(function, list);
}

template <ElementwiseFunction F, class First, class... Rest>
auto apply_elementwise(const First& first, const Rest&... rest) {
  constexpr ElementwiseTypes types = row_of(F).types;
  constexpr DType dtype =
      types == ElementwiseTypes::selection ? promoted<Rest...>(types) : promoted<First, Rest...>(types);
  static_assert(dtype != DType::float32 || takes_floats(types), "&, | and ^ take tensors of integers or bool");
  using T = typename ElementOf<types == ElementwiseTypes::comparison ? DType::boolean : dtype>::type;
  using B = std::remove_cvref_t<decltype(backend_of_first_tensor(first, rest...))>;
  return Tensor<T, B>(call_promoted(F, dtype, first, rest...));
}

}  // namespace detail

#define JAGREC_FUNCTION_OF_1(function, row)                                \
  template <Backend B, Element T = float>                                  \
    requires detail::ElementwiseTensor<Tensor<T, B>>                       \
  auto function(const Tensor<T, B>& a) {                                   \
    return detail::apply_elementwise<detail::ElementwiseFunction::row>(a); \
  }

#define JAGREC_FUNCTION_OF_2(function, row)                                   \
  template <class X, class Y>                                                 \
    requires detail::ElementwiseOperands<X, Y>                                \
  auto function(const X& a, const Y& b) {                                     \
    return detail::apply_elementwise<detail::ElementwiseFunction::row>(a, b); \
  }

#define JAGREC_FUNCTION_OF_3(function, row)                                      \
  template <class X, class Y, class Z>                                           \
    requires detail::ElementwiseOperands<X, Y, Z>                                \
  auto function(const X& a, const Y& b, const Z& c) {                            \
    return detail::apply_elementwise<detail::ElementwiseFunction::row>(a, b, c); \
  }

#define JAGREC_ROW(function, name, operands, ...)   \
  namespace no_adl {                                \
  JAGREC_FUNCTION_OF_##operands(function, function) \
  }
#define JAGREC_INTERNAL_ROW(function, name, operands, ...) \
  namespace detail::elementwise {                          \
  JAGREC_FUNCTION_OF_##operands(function, function)        \
  }
#include "jagrec/ops/elementwise_table.inc"

// Their arguments find these, as in release 1.
using no_adl::abs, no_adl::exp, no_adl::log, no_adl::maximum, no_adl::minimum, no_adl::relu, no_adl::sigmoid,
    no_adl::sqrt, no_adl::tanh;

JAGREC_FUNCTION_OF_1(operator-, negate)
JAGREC_FUNCTION_OF_2(operator+, add)
JAGREC_FUNCTION_OF_2(operator-, subtract)
JAGREC_FUNCTION_OF_2(operator*, multiply)
JAGREC_FUNCTION_OF_2(operator/, divide)
JAGREC_FUNCTION_OF_2(operator%, remainder)
JAGREC_FUNCTION_OF_2(operator&, bitwise_and)
JAGREC_FUNCTION_OF_2(operator|, bitwise_or)
JAGREC_FUNCTION_OF_2(operator^, bitwise_xor)

// `==` compares whole tensors. `eq` and `ne` compare their elements.
JAGREC_FUNCTION_OF_2(operator<, lt)
JAGREC_FUNCTION_OF_2(operator<=, le)
JAGREC_FUNCTION_OF_2(operator>, gt)
JAGREC_FUNCTION_OF_2(operator>=, ge)

#undef JAGREC_FUNCTION_OF_1
#undef JAGREC_FUNCTION_OF_2
#undef JAGREC_FUNCTION_OF_3

template <Backend B>
Tensor<bool, B> operator~(const Tensor<bool, B>& mask) {
  return eq(mask, false);
}

namespace no_adl {

/// With PyTorch's default slope and alpha.
template <Backend B, std::same_as<float> T = float>
Tensor<T, B> leaky_relu(const Tensor<T, B>& x) {
  return leaky_relu(x, 0.01F);
}

template <Backend B, std::same_as<float> T = float>
Tensor<T, B> elu(const Tensor<T, B>& x) {
  return elu(x, 1.0F);
}

/// `x` with `value` wherever the mask is true. Throws if `T` cannot hold it.
template <Backend B, Element T, detail::Number Value>
Tensor<T, B> masked_fill(const Tensor<T, B>& x, const Tensor<bool, B>& mask, const Value& value) {
  return where(mask, Tensor<T, B>(detail::scalar("masked_fill", value, dtype_of<T>, mask.backend())), x);
}

}  // namespace no_adl

namespace detail::elementwise {

/// The gradient rule of every row.
template <Eager B>
void add_gradients(const Node& node, Backward<B>& step) {
  using Value = Tensor<float, Traced<B>>;
  const std::vector<AnyTensor<Traced<B>>> operands = step.operands();
  const auto floats = [&](std::size_t i) {
    return i < operands.size() && operands[i].dtype() == DType::float32 ? Value(operands[i]) : Value();
  };
  const Value a = floats(0);
  const Value b = floats(1);
  const Value c = floats(2);
  const Value y = step.output();
  const Value g = step.output_gradient();
  const auto mask = operands[0].dtype() == DType::boolean ? operands[0].template as<bool>() : Tensor<bool, Traced<B>>();
  const AnyTensor<Traced<B>> none;
  const auto add_all = [&](std::initializer_list<AnyTensor<Traced<B>>> gradients) {
    for (Index i = 0; const AnyTensor<Traced<B>>& gradient : gradients) {
      if (gradient.type().present() && step.wanted(i)) step.add(i, sum_to(gradient, operands[i]));
      ++i;
    }
  };
#define JAGREC_ROW(function, name, operands, types, formula, ...) \
  if (node.op == (name)) return add_all({__VA_ARGS__});
#include "jagrec/ops/elementwise_table.inc"
}

}  // namespace detail::elementwise
}  // namespace jagrec
