#pragma once

#include <string_view>

#include "jagrec/graph/backward.hpp"
#include "jagrec/graph/call.hpp"
#include "jagrec/ops/elementwise.hpp"
#include "jagrec/ops/reshape.hpp"

namespace jagrec {
namespace detail {

struct Dot {
  static constexpr std::string_view name = "dot";
  static constexpr std::string_view summary = "The dot product of each row of a with that row of b.";
  static constexpr OpTraits traits{.is_pure = true};

  static void infer(const Signature& types) {
    types.expect_operands(2);
    const Shape& a = types.expect(0, "a left operand", DType::float32, {dynamic, dynamic});
    types.expect(1, "a right operand", DType::float32, a);
    types.add_output(DType::float32, {types.size(0, 0)});
  }

  template <class B>
  static void gradient(Backward<B>& step) {
    const auto g = step.output_gradient().reshape({dynamic, 1});
    step.add(0, g * step.operand(1));
    step.add(1, g * step.operand(0));
  }
};

/// Checks the dense and the sparse operand of an interaction, and returns the shape of its output.
inline Shape interaction_shape(const Signature& types) {
  const Shape& dense = types.expect(0, "dense features", DType::float32, {dynamic, dynamic});
  const Shape& sparse = types.expect(1, "sparse features", DType::float32, {dense[0], dynamic});
  if (dense[1] < 1 || sparse[1] < 0 || sparse[1] % dense[1] != 0) {
    types.fail("expected the sparse width to be a multiple of the dense width, got ", sparse, " and ", dense);
  }
  const Index features = sparse[1] / dense[1];
  return {dense[0], dense[1] + checked_mul(features, features + 1) / 2};
}

/// From the dense features, the sparse ones and the output's gradient, the gradients of the first two.
struct InteractionGradient {
  static constexpr std::string_view name = "pairwise_interaction_gradient";

  static void infer(const Signature& types) {
    types.expect_operands(3);
    types.expect(2, "a gradient", DType::float32, interaction_shape(types));
    types.add_output(types[0]);
    types.add_output(types[1]);
  }
};

struct Interaction {
  static constexpr std::string_view name = "pairwise_interaction";
  static constexpr std::string_view summary =
      "From dense and sparse features, the dense ones and then the dot products of each sample's pairs of vectors.";
  static constexpr OpTraits traits{.is_pure = true};

  static void infer(const Signature& types) {
    types.expect_operands(2);
    types.add_output({DType::float32, interaction_shape(types)});
    types.set_size(0, types.size(0, 0));
  }

  template <class B>
  static void gradient(Backward<B>& step) {
    const auto gradients = call(InteractionGradient{}, step.operand(0), step.operand(1), step.output_gradient());
    step.add(0, gradients[0]);
    step.add(1, gradients[1]);
  }
};

JAGREC_INLINE void kernel(const Dot& op, const Cpu& cpu, const KernelCall& call);
JAGREC_INLINE void kernel(const Interaction& op, const Cpu& cpu, const KernelCall& call);
JAGREC_INLINE void kernel(const InteractionGradient& op, const Cpu& cpu, const KernelCall& call);

}  // namespace detail

/// The dot product of each row of `a` with that row of `b`: two of [B, D] give [B].
template <Backend B>
Tensor<float, B> dot(const Tensor<float, B>& a, const Tensor<float, B>& b) {
  return detail::call_float(detail::Dot{}, a, b);
}

/// DLRM's interaction. `dense` of [B, D] and `sparse` of [B, F·D] give each sample F + 1 vectors. The result, of
/// [B, D + F(F + 1)/2], is the dense vector followed by the dot products of the pairs 01, 02, ..., 12, ...
template <Backend B>
Tensor<float, B> pairwise_interaction(const Tensor<float, B>& dense, const Tensor<float, B>& sparse) {
  return detail::call_float(detail::Interaction{}, dense, sparse);
}

}  // namespace jagrec
