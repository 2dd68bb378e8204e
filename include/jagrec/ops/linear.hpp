#pragma once

#include <optional>
#include <string_view>
#include <type_traits>

#include "jagrec/graph/backward.hpp"
#include "jagrec/graph/call.hpp"
#include "jagrec/ops/broadcast.hpp"

namespace jagrec {
namespace detail {

/// a·b, or aᵀ·b.
struct MatMul {
  static constexpr std::string_view name = "matmul";
  bool transpose_left = false;
  JAGREC_FIELDS(transpose_left)

  void infer(const Signature& types) const {
    types.expect_operands(2);
    const Shape& a = types.expect(0, "a left operand", DType::float32, {dynamic, dynamic});
    const Shape& b = types.expect(1, "a right operand", DType::float32, {a[transpose_left ? 0 : 1], dynamic});
    types.add_output({DType::float32, {a[transpose_left ? 1 : 0], b[1]}});
  }
};

/// x·weightᵀ + bias, where the bias is optional.
struct LinearOp {
  static constexpr std::string_view name = "linear";

  static void infer(const Signature& types) {
    types.expect_operands(3);
    const Shape& weight = types.expect(1, "a weight", DType::float32, {dynamic, dynamic});
    const Shape& x = types.expect(0, "an input", DType::float32, {dynamic, weight[1]});
    if (types[2].present()) types.expect(2, "a bias", DType::float32, {weight[0]});
    types.add_output({DType::float32, {x[0], weight[0]}});
  }

  template <class B>
  static void gradient(Backward<B>& step) {
    const auto g = step.output_gradient();
    step.add(0, call_float(MatMul{}, g, step.operand(1)));
    step.add(1, call_float(MatMul{.transpose_left = true}, g, step.operand(0)));
    if (step.wanted(2)) step.add(2, sum_like(g, step.operand(2)));
  }
};

}  // namespace detail

/// x·weightᵀ + bias, for x of [B, in], a weight of [out, in] and a bias of [out].
template <Backend B>
Tensor<float, B> linear(const Tensor<float, B>& x, const Tensor<float, B>& weight,
                        const std::type_identity_t<std::optional<Tensor<float, B>>>& bias = std::nullopt) {
  return detail::call_float(detail::LinearOp{}, x, weight, bias);
}

}  // namespace jagrec
