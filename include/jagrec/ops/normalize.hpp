#pragma once

#include <concepts>
#include <optional>
#include <span>
#include <string_view>
#include <type_traits>

#include "jagrec/ops/reduce.hpp"

namespace jagrec {
namespace detail {

/// What the kernel of both softmaxes is given.
struct SoftmaxLines {
  Lines lines;
  bool takes_log;
};

template <bool TakesLog>
struct SoftmaxOp {
  static constexpr std::string_view name = TakesLog ? "jagrec.log_softmax" : "jagrec.softmax";
  static constexpr std::string_view summary =
      TakesLog ? "The logarithm of the softmax of x along `axis`." : "exp(x), scaled to a sum of 1 along `axis`.";
  static constexpr OpTraits traits{.is_pure = true};
  int axis = -1;
  JAGREC_FIELDS(axis)

  void infer(const Signature& types) const {
    types.expect_operands(1);
    axis_from_front(name, axis, types.expect(0, "an operand", DType::float32).rank());
    types.add_output(DType::float32, types.sizes(0));
  }

  template <class B>
  void gradient(Backward<B>& step) const {
    const auto g = step.output_gradient();
    const auto y = step.output();
    if constexpr (TakesLog) {
      step.add(0, g - exp(y) * sum(g, axis, {.keepdim = true}));
    } else {
      step.add(0, y * (g - sum(g * y, axis, {.keepdim = true})));
    }
  }
};

JAGREC_INLINE void softmax_lines(const Cpu& cpu, const SoftmaxLines& softmax, const KernelCall& call);

template <bool TakesLog, Eager B>
void kernel(const SoftmaxOp<TakesLog>& op, const B& backend, const KernelCall& call) {
  const TensorRef& x = call.operands[0];
  if (x.bytes() == 0) return;
  softmax_lines(backend, {Lines(x.shape, axis_from_front(op.name, op.axis, x.shape.rank())), TakesLog}, call);
}

/// What the kernel of both norms is given. `weight` and `bias` may be null.
struct NormRows {
  Index rows;
  Index width;
  bool centers;
  float epsilon;
  const float* x;
  const float* weight;
  const float* bias;
  float* y;

  /// The call's first operands are the input, which has elements, and the weight.
  static NormRows of(const KernelCall& call, int axis, bool centers, float epsilon, const float* bias) {
    const TensorRef& x = call.operands[0];
    const Index width = x.shape.numel(axis_from_front("norm", axis, x.shape.rank()));
    const float* const weight = call.operands[1].data<float>();
    return {x.shape.numel() / width, width,  centers, epsilon,
            x.data<float>(),         weight, bias,    call.outputs[0].data<float>()};
  }
};

/// From a norm's input, its weight and its output's gradient: the input's gradient, and each row's part of the
/// weight's.
struct NormGradient {
  static constexpr std::string_view name = "jagrec.norm_gradient";
  int axis = -1;
  float eps = 0;
  bool centers = true;
  JAGREC_FIELDS(axis, eps, centers)

  void infer(const Signature& types) const {
    types.expect(2, "a gradient", DType::float32, types[0].shape);
    types.add_output(DType::float32, types.sizes(0));
    types[1].present() ? types.add_output(DType::float32, types.sizes(0)) : types.add_output({});
  }
};

/// Layer norm, or without `Centers` RMS norm.
template <bool Centers>
struct Norm {
  static constexpr std::string_view name = Centers ? "jagrec.layer_norm" : "jagrec.rms_norm";
  static constexpr std::string_view summary =
      Centers ? "(x − mean) / √(variance + eps) over the axes from `axis` on, times an optional weight, plus an "
                "optional bias."
              : "x / √(mean(x²) + eps) over the axes from `axis` on, times an optional weight, plus an optional bias.";
  static constexpr OpTraits traits{.is_pure = true};
  int axis = -1;
  float eps = Centers ? 1e-5F : 0x1p-23F;
  JAGREC_FIELDS(axis, eps)

  void infer(const Signature& types) const {
    types.expect_operands(3);
    const Shape& x = types.expect(0, "an input", DType::float32);
    const Shape normalized(std::span(x.begin() + axis_from_front(name, axis, x.rank()), x.end()));
    if (types[1].present()) types.expect(1, "a weight", DType::float32, normalized);
    if (types[2].present()) types.expect(2, "a bias", DType::float32, normalized);
    types.add_output(DType::float32, types.sizes(0));
  }

  template <class B>
  void gradient(Backward<B>& step) const {
    const auto g = step.output_gradient();
    const auto gradients = call(NormGradient{axis, eps, Centers}, step.operand(0), step.any_operand(1), g);
    step.add(0, gradients[0]);
    if (step.wanted(1)) step.add(1, sum_to<B>(gradients[1], step.operand(1)));
    if (step.wanted(2)) step.add(2, sum_to<B>(g, step.operand(2)));
  }
};

JAGREC_INLINE void normalize_rows(const Cpu& cpu, const NormRows& norm);
/// Writes the input's gradient to `norm.y`. `weight_terms` is null if the weight is.
JAGREC_INLINE void differentiate_rows(const Cpu& cpu, const NormRows& norm, const float* incoming, float* weight_terms);

template <bool Centers, Eager B>
void kernel(const Norm<Centers>& op, const B& backend, const KernelCall& call) {
  if (call.operands[0].bytes() == 0) return;
  normalize_rows(backend, NormRows::of(call, op.axis, Centers, op.eps, call.operands[2].data<float>()));
}

template <Eager B>
void kernel(const NormGradient& op, const B& backend, const KernelCall& call) {
  if (call.operands[0].bytes() == 0) return;
  differentiate_rows(backend, NormRows::of(call, op.axis, op.centers, op.eps, nullptr), call.operands[2].data<float>(),
                     call.outputs[1].data<float>());
}

template <Backend B>
using OptionalFloats = std::type_identity_t<std::optional<Tensor<float, B>>>;

}  // namespace detail

struct NormOptions {
  /// The first of the axes that are normalised together, which run to the last. A weight and a bias have their sizes.
  int axis = -1;
  /// By default PyTorch's: 1e-5 for `layer_norm`, and float's epsilon for `rms_norm`.
  std::optional<float> eps{};
};

namespace no_adl {

/// exp(x), scaled to a sum of 1 along an axis. A line of nothing but −∞ gives NaN, as in PyTorch.
template <Backend B, std::same_as<float> T = float>
Tensor<T, B> softmax(const Tensor<T, B>& x, int axis) {
  return detail::call_float(detail::SoftmaxOp<false>{axis}, x);
}

template <Backend B, std::same_as<float> T = float>
Tensor<T, B> log_softmax(const Tensor<T, B>& x, int axis) {
  return detail::call_float(detail::SoftmaxOp<true>{axis}, x);
}

/// (x − mean) / √(variance + eps) · weight + bias.
template <Backend B, std::same_as<float> T = float>
Tensor<T, B> layer_norm(const Tensor<T, B>& x, const detail::OptionalFloats<B>& weight = std::nullopt,
                        const detail::OptionalFloats<B>& bias = std::nullopt, const NormOptions& options = {}) {
  using Op = detail::Norm<true>;
  return detail::call_float(Op{options.axis, options.eps.value_or(Op{}.eps)}, x, weight, bias);
}

/// x / √(mean(x²) + eps) · weight.
template <Backend B, std::same_as<float> T = float>
Tensor<T, B> rms_norm(const Tensor<T, B>& x, const detail::OptionalFloats<B>& weight = std::nullopt,
                      const NormOptions& options = {}) {
  using Op = detail::Norm<false>;
  return detail::call_float(Op{options.axis, options.eps.value_or(Op{}.eps)}, x, weight, AnyTensor<B>());
}

/// `x` scaled to a length of 1 along an axis. A length below `eps` counts as that.
template <Backend B, std::same_as<float> T = float>
Tensor<T, B> normalize(const Tensor<T, B>& x, int axis = 1, float eps = 1e-12F) {
  return x * rsqrt(maximum(sum(square(x), axis, {.keepdim = true}), eps * eps));
}

}  // namespace no_adl
}  // namespace jagrec
