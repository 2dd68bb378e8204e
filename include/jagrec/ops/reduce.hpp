#pragma once

#include <string_view>

#include "jagrec/graph/backward.hpp"
#include "jagrec/graph/call.hpp"

namespace jagrec {
namespace detail {

/// The gradient of a reduction: a scalar repeated over the second operand's shape, divided by its size for a mean.
struct Spread {
  static constexpr std::string_view name = "spread";
  bool mean = false;
  JAGREC_FIELDS(mean)

  static void infer(const Signature& types) {
    types.expect_operands(2);
    types.expect(0, "a gradient", DType::float32, {});
    types.add_output({DType::float32, types[1].shape});
  }
};

template <bool Mean>
struct Reduce {
  static constexpr std::string_view name = Mean ? "mean" : "sum";

  static void infer(const Signature& types) {
    types.expect_operands(1);
    types.expect(0, "an operand", DType::float32);
    types.add_output({DType::float32, {}});
  }

  template <class B>
  static void gradient(Backward<B>& step) {
    step.add(0, call_float(Spread{Mean}, step.output_gradient(), step.operand(0)));
  }
};

}  // namespace detail

/// The sum of all elements, as a scalar.
template <Backend B>
Tensor<float, B> sum(const Tensor<float, B>& x) {
  return detail::call_float(detail::Reduce<false>{}, x);
}

/// The mean of all elements, as a scalar. That of no elements is 0, so an empty batch has a loss.
template <Backend B>
Tensor<float, B> mean(const Tensor<float, B>& x) {
  return detail::call_float(detail::Reduce<true>{}, x);
}

}  // namespace jagrec
