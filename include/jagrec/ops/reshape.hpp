#pragma once

#include <algorithm>
#include <concepts>
#include <optional>
#include <string_view>
#include <vector>

#include "jagrec/graph/backward.hpp"
#include "jagrec/graph/sized_call.hpp"

// Ops that give the same elements in the same order.
namespace jagrec {
namespace detail {

/// `wanted`, with a size of -1 replaced by what the elements of `from` leave for it, as far as that can be told.
[[gnu::noinline]] inline Dims infer_free_size(const Dims& from, Dims wanted) {
  std::optional<int> free_axis;
  Dim others = 1;
  for (int axis = 0; axis < wanted.rank(); ++axis) {
    if (wanted[axis].known() != dynamic) {
      others = others * wanted[axis];
    } else if (std::exchange(free_axis, axis)) {
      fail("reshape", "expected at most one size to infer, got ", wanted);
    }
  }
  if (free_axis) wanted[*free_axis] = others.known() == 0 ? unknown_size() : from.numel() / others;
  return wanted;
}

struct Reshape {
  static constexpr std::string_view name = "reshape";
  static constexpr std::string_view summary = "The elements of x in the sizes `shape`, of which one may be -1.";
  static constexpr OpTraits traits{.version = 2, .is_pure = true, .is_view = true, .gradient_operands = 1};
  Dims shape{};
  JAGREC_FIELDS(shape)

  void infer(const Signature& types) const {
    const Dims from = types.sizes(0);
    Dims wanted;
    bool is_known = true;
    for (const Dim& size : shape) {
      wanted.push_back(resolve(size, types));
      is_known = is_known && wanted.end()[-1].known();
    }
    if (is_known && from.numel().known())
      return types.add_output({types[0].dtype, resolve_reshape(types[0].shape, wanted.to_shape())});
    types.add_output(types[0].dtype, infer_free_size(from, wanted));
  }

  template <class B>
  static void gradient(Backward<B>& step) {
    step.add(0, step.output_gradient().reshape(step.any_operand(0).shape()));
  }
};

struct Detach {
  static constexpr std::string_view name = "jagrec.detach";
  static constexpr std::string_view summary = "x, through which no gradient passes.";
  static constexpr OpTraits traits{.is_pure = true, .is_view = true, .gradient_operands = 0};

  static void infer(const Signature& types) {
    types.expect_operands(1);
    types.add_output(types[0].dtype, types.sizes(0));
  }
};

/// A copy, which every backend can do.
template <class T, Eager B>
  requires std::same_as<T, Reshape> || std::same_as<T, Detach>
void kernel(const T& /*op*/, const B& backend, const KernelCall& call) {
  backend.copy_rows(call.outputs[0].address, call.operands[0].address, 1, call.outputs[0].bytes(), 0);
}

/// What Tensor::reshape does under a trace.
template <Eager B>
AnyTensor<Traced<B>> record_reshape(RecordedView /*tag*/, const AnyTensor<Traced<B>>& x, const Dims& shape) {
  Dims wanted = shape;
  if (!std::all_of(shape.begin(), shape.end(), [](const Dim& size) { return size.known(); })) {
    // A size that the symbols settle is stored, since an empty batch would leave it open.
    const Dims inferred = infer_free_size(x.shape(), shape);
    for (int axis = 0; axis < shape.rank(); ++axis) {
      if (inferred[axis].known()) wanted[axis] = inferred[axis];
    }
  }
  SizedCall sized(x.backend(), {x});
  return sized.run(Reshape{sized.bind(wanted)});
}

/// Tensor::reshape, for any backend's sizes.
template <Element T, Backend B>
Tensor<T, B> reshaped(const Tensor<T, B>& x, const Dims& sizes) {
  if constexpr (Eager<B>) {
    return x.reshape(sizes.to_shape());
  } else {
    return x.reshape(sizes);
  }
}

/// `sizes` with `replacement` in place of the `count` from `first` on.
inline Dims spliced(const Dims& sizes, int first, int count, const Dims& replacement) {
  Dims result;
  for (int axis = 0; axis < first; ++axis) result.push_back(sizes[axis]);
  for (const Dim& size : replacement) result.push_back(size);
  for (int axis = first + count; axis < sizes.rank(); ++axis) result.push_back(sizes[axis]);
  return result;
}

}  // namespace detail

namespace no_adl {

// In every op, a negative axis counts from the end.

/// A view with an axis of size 1 at that place.
template <Backend B, Element T = float>
Tensor<T, B> unsqueeze(const Tensor<T, B>& x, int axis) {
  axis = detail::axis_from_front("unsqueeze", axis, x.rank() + 1);
  return detail::reshaped(x, detail::spliced(x.shape(), axis, 0, Dims{1}));
}

/// A view without that axis. Throws unless its size is 1.
template <Backend B, Element T = float>
Tensor<T, B> squeeze(const Tensor<T, B>& x, int axis) {
  axis = detail::axis_from_front("squeeze", axis, x.rank());
  if (!detail::may_equal(x.type().shape[axis], 1)) {
    detail::fail("squeeze", "expected a size of 1 at axis ", axis, ", got ", x.type());
  }
  return detail::reshaped(x, detail::spliced(x.shape(), axis, 1, {}));
}

/// A view in which the axes from `first` to `last` are one.
template <Backend B, Element T = float>
Tensor<T, B> flatten(const Tensor<T, B>& x, int first = 0, int last = -1) {
  first = detail::axis_from_front("flatten", first, x.rank());
  last = detail::axis_from_front("flatten", last, x.rank());
  if (last < first) detail::fail("flatten", "expected axes in order, got ", first, " and ", last);
  Dim merged = 1;
  for (int axis = first; axis <= last; ++axis) merged = merged * x.size(axis);
  return detail::reshaped(x, detail::spliced(x.shape(), first, last - first + 1, Dims{merged}));
}

/// A view in which one axis has become these, of which one may be `dynamic` (-1) to be inferred. Unlike `reshape`, it
/// can infer that size in an empty batch.
template <Backend B, Element T = float>
Tensor<T, B> unflatten(const Tensor<T, B>& x, int axis, const Dims& sizes) {
  axis = detail::axis_from_front("unflatten", axis, x.rank());
  const Dims parts = detail::infer_free_size(Dims{x.size(axis)}, sizes);
  if (!detail::may_be_same_size(parts.numel(), x.size(axis)) || (Eager<B> && !parts.numel().known())) {
    detail::fail("unflatten", "cannot split axis ", axis, " of ", x.type(), " into ", sizes);
  }
  return detail::reshaped(x, detail::spliced(x.shape(), axis, 1, parts));
}

/// A view through which no gradient passes.
template <Backend B, Element T = float>
Tensor<T, B> detach(const Tensor<T, B>& x) {
  return Tensor<T, B>(call(detail::Detach{}, x).front());
}

}  // namespace no_adl
}  // namespace jagrec
