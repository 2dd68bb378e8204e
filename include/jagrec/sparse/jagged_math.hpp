#pragma once

#include <optional>
#include <string_view>

#include "jagrec/ops/cast.hpp"
#include "jagrec/ops/dropout.hpp"
#include "jagrec/ops/linear.hpp"
#include "jagrec/ops/normalize.hpp"
#include "jagrec/sparse/bag_functions.hpp"

// The elementwise functions and operators, `linear`, the norms and `dropout`, on the rows of a jagged tensor. The
// result has the offsets and the weights of the first jagged operand. Any other must have the same lengths. A plain
// tensor among the operands is broadcast to each row, as a bias is.
namespace jagrec {
namespace detail {

template <class T>
inline constexpr bool is_jagged_tensor = false;
template <Element T, Backend B>
inline constexpr bool is_jagged_tensor<JaggedTensor<T, B>> = true;

template <class... X>
concept JaggedOperands =
    (is_jagged_tensor<X> || ...) && ((is_jagged_tensor<X> || ElementwiseTensor<X> || Number<X>) && ...);

template <class First, class... Rest>
const auto& first_jagged(const First& first, [[maybe_unused]] const Rest&... rest) {
  if constexpr (is_jagged_tensor<First>) {
    return first;
  } else {
    return first_jagged(rest...);
  }
}

/// What an elementwise op takes for an operand beside jagged values of `rank`. It checks any offsets against `offsets`.
template <Backend B, class X>
const auto& rows_of_operand([[maybe_unused]] std::string_view operation, const X& x, [[maybe_unused]] int rank,
                            [[maybe_unused]] Tensor<Index, B>& offsets) {
  if constexpr (is_jagged_tensor<X>) {
    if (x.values().rank() != rank) {
      fail(operation, "expected jagged tensors whose values all have ", rank, " axes, got ", x.values().type());
    }
    offsets = common_offsets(operation, offsets, x.offsets());
    return x.values();
  } else {
    if constexpr (!Number<X>) {
      if (x.rank() > rank || (x.rank() == rank && x.type().shape[0] != 1)) {
        fail(operation, "expected a tensor that broadcasts to one row of the jagged values, got ", x.type(),
             "; broadcast_to_bags takes a row for each bag, and with_values one for each value");
      }
    }
    return x;
  }
}

template <ElementwiseFunction F, class... X>
auto apply_to_rows(const X&... operands) {
  const auto& lead = first_jagged(operands...);
  auto offsets = lead.offsets();
  // Braces evaluate left to right.
  const std::tuple rows{rows_of_operand(row_of(F).name, operands, lead.values().rank(), offsets)...};
  auto values = std::apply([](const auto&... each) { return apply_elementwise<F>(each...); }, rows);
  using T = typename decltype(values)::value_type;
  using B = typename decltype(values)::BackendType;
  return JaggedAccess::make<JaggedTensor<T, B>>(JaggedParts<T, B>{values, lead.weights_or_none(), offsets});
}

/// The values of `x`, for an op that starts at `axis` of them. Throws if that would mix their rows.
template <Backend B>
const Tensor<float, B>& rows_for(std::string_view operation, const JaggedTensor<float, B>& x, int axis = -1) {
  if (axis_from_front(operation, axis, x.values().rank()) == 0) {
    fail(operation, "expected jagged values of [N, ...] to work within each row of, got ", x.values().type());
  }
  return x.values();
}

}  // namespace detail

#define JAGREC_FUNCTION_OF_1(function, row)                            \
  template <class X>                                                   \
    requires detail::is_jagged_tensor<X>                               \
  auto function(const X& a) {                                          \
    return detail::apply_to_rows<detail::ElementwiseFunction::row>(a); \
  }
#define JAGREC_FUNCTION_OF_2(function, row)                               \
  template <class X, class Y>                                             \
    requires detail::JaggedOperands<X, Y>                                 \
  auto function(const X& a, const Y& b) {                                 \
    return detail::apply_to_rows<detail::ElementwiseFunction::row>(a, b); \
  }
#define JAGREC_FUNCTION_OF_3(function, row)                                  \
  template <class X, class Y, class Z>                                       \
    requires detail::JaggedOperands<X, Y, Z>                                 \
  auto function(const X& a, const Y& b, const Z& c) {                        \
    return detail::apply_to_rows<detail::ElementwiseFunction::row>(a, b, c); \
  }

#define JAGREC_ROW(function, name, operands, ...)   \
  namespace no_adl {                                \
  JAGREC_FUNCTION_OF_##operands(function, function) \
  }
#define JAGREC_INTERNAL_ROW(...)
#include "jagrec/ops/elementwise_table.inc"

// `jagrec::relu` and its kin would otherwise stop at the overloads that ops/elementwise.hpp has brought here.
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
JAGREC_FUNCTION_OF_2(operator<, lt)
JAGREC_FUNCTION_OF_2(operator<=, le)
JAGREC_FUNCTION_OF_2(operator>, gt)
JAGREC_FUNCTION_OF_2(operator>=, ge)

#undef JAGREC_FUNCTION_OF_1
#undef JAGREC_FUNCTION_OF_2
#undef JAGREC_FUNCTION_OF_3

template <Backend B>
JaggedTensor<bool, B> operator~(const JaggedTensor<bool, B>& mask) {
  return mask.with_values(~mask.values());
}

// Less specialised than a `cast` that a program has written for itself, as below.
template <Element To, class Jagged>
  requires detail::is_jagged_tensor<Jagged>
auto cast(const Jagged& x) {
  return x.with_values(cast<To>(x.values()));
}

// Less specialised than a `linear` that a program has written for itself, which so stays the one that it calls.
template <Backend B, std::same_as<JaggedTensor<float, B>> Jagged>
Jagged linear(const Jagged& x, const Tensor<float, B>& weight, const detail::OptionalFloats<B>& bias = std::nullopt) {
  return x.with_values(linear(detail::rows_for("linear", x), weight, bias));
}

namespace no_adl {

template <Element T, Backend B, detail::Number Value>
JaggedTensor<T, B> masked_fill(const JaggedTensor<T, B>& x, const JaggedTensor<bool, B>& mask, const Value& value) {
  Tensor<Index, B> offsets = x.offsets();
  const Tensor<bool, B>& rows = detail::rows_of_operand("masked_fill", mask, x.values().rank(), offsets);
  return detail::JaggedAccess::make<JaggedTensor<T, B>>(
      detail::JaggedParts<T, B>{masked_fill(x.values(), rows, value), x.weights_or_none(), offsets});
}

template <Backend B>
JaggedTensor<float, B> detach(const JaggedTensor<float, B>& x) {
  return x.with_values(detach(x.values()));
}

template <Backend B>
JaggedTensor<float, B> layer_norm(const JaggedTensor<float, B>& x,
                                  const detail::OptionalFloats<B>& weight = std::nullopt,
                                  const detail::OptionalFloats<B>& bias = std::nullopt,
                                  const NormOptions& options = {}) {
  return x.with_values(layer_norm(detail::rows_for("layer_norm", x, options.axis), weight, bias, options));
}

template <Backend B>
JaggedTensor<float, B> rms_norm(const JaggedTensor<float, B>& x, const detail::OptionalFloats<B>& weight = std::nullopt,
                                const NormOptions& options = {}) {
  return x.with_values(rms_norm(detail::rows_for("rms_norm", x, options.axis), weight, options));
}

template <Backend B>
JaggedTensor<float, B> dropout(const JaggedTensor<float, B>& x, float p, std::uint64_t seed = 0) {
  return x.with_values(dropout(x.values(), p, seed));
}

}  // namespace no_adl
}  // namespace jagrec
