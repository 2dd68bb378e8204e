#pragma once

#include <concepts>
#include <optional>
#include <span>
#include <string_view>
#include <type_traits>

#include "jagrec/ops/broadcast.hpp"
#include "jagrec/ops/reshape.hpp"

namespace jagrec {
namespace detail {

struct MatMul {
  static constexpr std::string_view name = "jagrec.matmul";
  static constexpr std::string_view summary =
      "The products of the matrices in the last two axes of a and b, either of which may be transposed first. Their "
      "other axes broadcast.";
  static constexpr OpTraits traits{.is_pure = true};
  bool transpose_left = false;
  bool transpose_right = false;
  JAGREC_FIELDS(transpose_left, transpose_right)

  void infer(const Signature& types) const {
    types.expect_operands(2);
    add_output(types);
  }

  void add_output(const Signature& types) const {
    const int left = types.expect(0, "a left operand", DType::float32).rank() - 2;
    const int right = types.expect(1, "a right operand", DType::float32).rank() - 2;
    const Dims a = types.sizes(0);
    const Dims b = types.sizes(1);
    if (left < 0 || right < 0 ||
        !may_be_same_size(a[left + (transpose_left ? 0 : 1)], b[right + (transpose_right ? 1 : 0)])) {
      types.fail("cannot multiply ", a, transpose_left ? " transposed" : "", " by ", b,
                 transpose_right ? " transposed" : "");
    }
    Dims sizes = broadcast_sizes(types, spliced(a, left, 2, {}), spliced(b, right, 2, {}));
    sizes.push_back(a[left + (transpose_left ? 1 : 0)]);
    sizes.push_back(b[right + (transpose_right ? 0 : 1)]);
    types.add_output(DType::float32, sizes);
  }

  template <class B>
  void gradient(Backward<B>& step) const {
    const auto g = step.output_gradient();
    const auto a = step.operand(0);
    const auto b = step.operand(1);
    step.add(0, sum_to<B>(transpose_left ? call_float(MatMul{transpose_right, true}, b, g)
                                         : call_float(MatMul{false, !transpose_right}, g, b),
                          a));
    // One matrix for a whole batch gets one product, and not one for each of the batch and then their sum.
    const bool is_shared = b.rank() == 2 && !transpose_left;
    const auto left = is_shared ? flatten(a, 0, -2) : a;
    const auto incoming = is_shared ? flatten(g, 0, -2) : g;
    step.add(1, sum_to<B>(transpose_right ? call_float(MatMul{true, transpose_left}, incoming, left)
                                          : call_float(MatMul{!transpose_left, false}, left, incoming),
                          b));
  }
};

/// The sizes of a MatMul whose output has elements. A right operand that every product shares makes them one.
struct MatMulLayout {
  Index rows;
  Index columns;
  Index depth;
  Index count;   // Of products.
  Strides left;  // From a product's number to its matrix's, in each operand.
  Strides right;

  MatMulLayout(const MatMul& op, const KernelCall& call) {
    const auto batch_of = [](const Shape& shape) { return Shape(std::span(shape.begin(), shape.end() - 2)); };
    const Shape& output = call.outputs[0].shape;
    const Shape batch = batch_of(output);
    rows = output.end()[-2];
    columns = output.end()[-1];
    depth = call.operands[0].shape.end()[op.transpose_left ? -2 : -1];
    count = batch.numel();
    left = broadcast_strides(batch, batch_of(call.operands[0].shape));
    right = broadcast_strides(batch, batch_of(call.operands[1].shape));
    if (!op.transpose_left && batch_of(call.operands[1].shape).numel() == 1) rows *= std::exchange(count, 1);
  }
};

struct LinearRelu;

struct LinearOp {
  using WithRelu = LinearRelu;
  static constexpr std::string_view name = "linear";
  static constexpr std::string_view summary = "x·weightᵀ + bias over the last axis of x. The bias is optional.";
  static constexpr OpTraits traits{.is_pure = true};

  static void infer(const Signature& types) {
    types.expect_operands(3);
    const Shape& weight = types.expect(1, "a weight", DType::float32, {dynamic, dynamic});
    const Shape& x = types[0].shape;
    const int last = x.rank() - 1;
    if (last < 0 || types[0].dtype != DType::float32 || !may_equal(x[last], weight[1])) {
      types.fail("expected an input of float32[..., ", types.size(1, 1), "], got ", types[0]);
    }
    if (types[2].present()) types.expect(2, "a bias", DType::float32, {weight[0]});
    Dims sizes = types.sizes(0);
    sizes[last] = types.size(1, 0);
    types.add_output(DType::float32, sizes);
  }

  template <class B>
  static void gradient(Backward<B>& step) {
    const auto as_matrix = [](const auto& x) {
      return x.rank() == 2 ? x : x.rank() == 1 ? unsqueeze(x, 0) : flatten(x, 0, -2);
    };
    const auto x = step.operand(0);
    const auto g = as_matrix(step.output_gradient());
    const auto of_x = call_float(MatMul{}, g, step.operand(1));
    step.add(0, x.rank() == 2 ? of_x : of_x.reshape(x.shape()));
    step.add(1, call_float(MatMul{.transpose_left = true}, g, as_matrix(x)));
    if (step.wanted(2)) step.add(2, sum_to<B>(g, step.operand(2)));
  }
};

// A plan has these two in place of a product and the step after it, the second only on the CPU. They are never in a
// graph.

struct LinearRelu {
  static constexpr std::string_view name = "linear + relu";
  static void infer(const Signature& types) { LinearOp::infer(types); }
};

/// Of two matrices, and the output of the ReLU whose gradient that is.
struct GatedMatMul {
  static constexpr std::string_view name = "jagrec.matmul + jagrec.gate";
  MatMul product{};
  JAGREC_FIELDS(product)

  void infer(const Signature& types) const {
    product.add_output(types);
    types.expect(2, "a gate", DType::float32,
                 {types[0].shape[product.transpose_left ? 1 : 0], types[1].shape[product.transpose_right ? 0 : 1]});
  }
};

JAGREC_INLINE void kernel(const LinearRelu& op, const Cpu& cpu, const KernelCall& call);
JAGREC_INLINE void kernel(const GatedMatMul& op, const Cpu& cpu, const KernelCall& call);
JAGREC_INLINE void kernel(const MatMul& op, const Cpu& cpu, const KernelCall& call);
JAGREC_INLINE void kernel(const LinearOp& op, const Cpu& cpu, const KernelCall& call);

}  // namespace detail

/// x·weightᵀ + bias, for x of [..., in], a weight of [out, in] and a bias of [out].
template <Backend B>
Tensor<float, B> linear(const Tensor<float, B>& x, const Tensor<float, B>& weight,
                        const std::type_identity_t<std::optional<Tensor<float, B>>>& bias = std::nullopt) {
  return detail::call_float(detail::LinearOp{}, x, weight, bias);
}

namespace no_adl {

/// PyTorch's `a @ b`: the products of the matrices in the last two axes, whose other axes broadcast. A vector is a row
/// on the left and a column on the right, and the result lacks that axis.
template <Backend B, std::same_as<float> T = float>
Tensor<T, B> matmul(const Tensor<T, B>& a, const Tensor<T, B>& b) {
  if (b.rank() == 1) return squeeze(matmul(a, unsqueeze(b, 1)), -1);
  if (a.rank() == 1) return squeeze(matmul(unsqueeze(a, 0), b), -2);
  return detail::call_float(detail::MatMul{}, a, b);
}

}  // namespace no_adl
}  // namespace jagrec
