#pragma once

#include <algorithm>
#include <initializer_list>
#include <string_view>
#include <vector>

#include "jagrec/ops/columns.hpp"
#include "jagrec/ops/strided.hpp"

namespace jagrec {
namespace detail {

struct ConcatAxis {
  static constexpr std::string_view name = "jagrec.concat";
  static constexpr std::string_view summary = "Its operands, one after another along `axis`.";
  static constexpr OpTraits traits{.is_pure = true};
  int axis = 0;
  JAGREC_FIELDS(axis)

  void infer(const Signature& types) const {
    Dims sizes = types.sizes(0);
    const int joined = axis_from_front(name, axis, sizes.rank());
    for (Index i = 1; i < types.operand_count(); ++i) {
      types.expect(i, "an operand", types[0].dtype, sizes.to_shape().with_size(joined, dynamic));
      for (int own = 0; own < sizes.rank(); ++own) {
        const Dim size = types.size(i, own);
        if (own != joined && size.known()) sizes[own] = size;
      }
      // A sum of many symbols would be of no use, and as deep as there are operands.
      const bool is_long = !sizes[joined].known() && i >= Shape::rank_limit;
      sizes[joined] = is_long ? unknown_size() : sizes[joined] + types.size(i, joined);
    }
    types.add_output(types[0].dtype, sizes);
  }

  template <class B>
  void gradient(Backward<B>& step) const;
};

/// From the operands of a concatenation and then its gradient, the gradient of each.
struct ConcatAxisGradient {
  static constexpr std::string_view name = "jagrec.concat_gradient";
  int axis = 0;
  JAGREC_FIELDS(axis)

  static void infer(const Signature& types) {
    for (Index i = 0; i + 1 < types.operand_count(); ++i) types.add_output(DType::float32, types.sizes(i));
  }
};

template <class B>
void ConcatAxis::gradient(Backward<B>& step) const {
  const auto gradients = call(ConcatAxisGradient{axis}, step.operands(), step.output_gradient());
  for (Index i = 0; i < std::ssize(gradients); ++i) step.add(i, gradients[i]);
}

/// Copies the `parts` into their places in `whole`, or out of them.
template <Eager B>
void copy_parts(const B& backend, std::span<const TensorRef> parts, const TensorRef& whole, int axis, bool into_whole) {
  axis = axis_from_front(ConcatAxis::name, axis, whole.shape.rank());
  Index start = 0;
  for (const TensorRef& part : parts) {
    if (part.bytes() == 0) continue;
    const Index width = part.shape.numel(axis);
    StridedCopy copy{part.address, element_at(whole, start), {}, into_whole, part.shape.numel(), size_of(part.dtype)};
    if (!into_whole) {
      copy.from = copy.to;
      copy.to = part.address;
    }
    copy.strides.add_axis(width, 1);
    copy.strides.add_axis(copy.count / width, whole.shape.numel(axis));
    copy_strided(backend, copy);
    start += width;
  }
}

template <Eager B>
void kernel(const ConcatAxis& op, const B& backend, const KernelCall& call) {
  copy_parts(backend, call.operands, call.outputs[0], op.axis, /*into_whole=*/true);
}

template <Eager B>
void kernel(const ConcatAxisGradient& op, const B& backend, const KernelCall& call) {
  copy_parts(backend, call.outputs, call.operands.back(), op.axis, /*into_whole=*/false);
}

}  // namespace detail

/// Tensors one after another along an axis. Their other sizes must be equal.
template <Element T, Backend B>
Tensor<T, B> concat(const std::vector<Tensor<T, B>>& tensors, int axis) {
  // Matrices side by side have a faster kernel, which copies a row of every operand at a time.
  const auto has_known_width = [](const Tensor<T, B>& x) { return x.rank() == 2 && x.type().shape[1] != dynamic; };
  if ((axis == 1 || axis == -1) && std::ranges::all_of(tensors, has_known_width)) return concat(tensors);
  return Tensor<T, B>(call(detail::ConcatAxis{axis}, tensors).front());
}

template <Element T, Backend B>
Tensor<T, B> concat(std::initializer_list<Tensor<T, B>> tensors, int axis) {
  return concat(std::vector(tensors), axis);
}

namespace no_adl {

/// Tensors of one shape, along a new axis.
template <Element T, Backend B>
Tensor<T, B> stack(std::vector<Tensor<T, B>> tensors, int axis) {
  for (Tensor<T, B>& tensor : tensors) tensor = unsqueeze(tensor, axis);
  return concat(tensors, axis);
}

template <Element T, Backend B>
Tensor<T, B> stack(std::initializer_list<Tensor<T, B>> tensors, int axis) {
  return stack(std::vector(tensors), axis);
}

}  // namespace no_adl
}  // namespace jagrec
