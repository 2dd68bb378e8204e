#pragma once

#include <algorithm>
#include <array>
#include <concepts>
#include <limits>
#include <numeric>
#include <optional>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include "jagrec/ops/broadcast.hpp"
#include "jagrec/ops/reshape.hpp"
#include "jagrec/ops/scalars.hpp"

// Ops that read their operand through strides. Kernels take contiguous operands, so the result is a copy, unless its
// elements already lie in order, as those of a slice of the first axis do. Then it is a view.
namespace jagrec {
namespace detail {

/// Where an output's elements lie in an operand.
struct StridedView {
  Index start = 0;
  Strides strides{};
};

/// For the `view_start` of these ops. Each has `view_of(operands, output)`, for an output that has elements.
template <class T>
std::optional<Index> start_if_contiguous(const T& op, std::span<const TensorRef> operands, const Shape& output) {
  if (output.numel() == 0) return 0;
  const StridedView view = op.view_of(operands, output);
  return view.strides.is_contiguous() ? std::optional(view.start) : std::nullopt;
}

struct PermuteAxes {
  static constexpr std::string_view name = "jagrec.permute";
  static constexpr std::string_view summary = "x with its axes in the order of `axes`.";
  static constexpr OpTraits traits{.is_pure = true};
  std::vector<int> axes{};
  JAGREC_FIELDS(axes)

  int source_of(int axis) const { return axis_from_front(name, axes[axis], static_cast<int>(axes.size())); }

  /// Whether it only swaps the last two axes.
  bool is_transpose() const {
    const auto last = static_cast<int>(axes.size()) - 1;
    for (int axis = 0; axis < last; ++axis) {
      if (source_of(axis) != (axis == last - 1 ? last : axis)) return false;
    }
    return last > 0;
  }

  void infer(const Signature& types) const {
    types.expect_operands(1);
    const Dims from = types.sizes(0);
    Dims sizes;
    unsigned seen = 0;
    for (int axis = 0; std::ssize(axes) == from.rank() && axis < from.rank(); ++axis) {
      seen |= 1U << source_of(axis);
      sizes.push_back(from[source_of(axis)]);
    }
    if (std::ssize(axes) != from.rank() || seen + 1 != 1U << from.rank()) {
      types.fail("expected each axis of ", types[0], " once, got ", to_attribute(axes));
    }
    types.add_output(types[0].dtype, sizes);
  }

  StridedView view_of(std::span<const TensorRef> operands, const Shape& output) const {
    StridedView view;
    for (int axis = output.rank() - 1; axis >= 0; --axis) {
      view.strides.add_axis(output[axis], operands[0].shape.numel(source_of(axis) + 1));
    }
    return view;
  }

  std::optional<Index> view_start(std::span<const TensorRef> operands, const Shape& output) const {
    return start_if_contiguous(*this, operands, output);
  }

  template <class B>
  void gradient(Backward<B>& step) const {
    PermuteAxes inverse{axes};
    for (int axis = 0; axis < std::ssize(axes); ++axis) inverse.axes[source_of(axis)] = axis;
    step.add(0, call_float(inverse, step.output_gradient()));
  }
};

struct Expand {
  static constexpr std::string_view name = "jagrec.expand";
  static constexpr std::string_view summary = "x broadcast to the sizes `shape`, in which -1 keeps a size.";
  static constexpr OpTraits traits{.is_pure = true, .gradient_operands = 1};
  Dims shape{};
  JAGREC_FIELDS(shape)

  void infer(const Signature& types) const {
    const Dims from = types.sizes(0);
    const int added = shape.rank() - from.rank();
    if (added < 0) types.fail("cannot expand ", from, " to ", shape);
    Dims sizes;
    for (int axis = 0; axis < shape.rank(); ++axis) {
      const Dim own = axis >= added ? from[axis - added] : 1;
      sizes.push_back(axis >= added && shape[axis].known() == dynamic ? own : resolve(shape[axis], types));
      if (own.known() != 1 && !may_be_same_size(own, sizes[axis])) {
        types.fail("cannot expand axis ", axis - added, " of ", from, " to ", sizes[axis]);
      }
    }
    types.add_output(types[0].dtype, sizes);
  }

  static StridedView view_of(std::span<const TensorRef> operands, const Shape& output) {
    return {0, broadcast_strides(output, operands[0].shape)};
  }

  std::optional<Index> view_start(std::span<const TensorRef> operands, const Shape& output) const {
    return start_if_contiguous(*this, operands, output);
  }

  template <class B>
  static void gradient(Backward<B>& step) {
    if (step.wanted(0)) step.add(0, sum_to<B>(step.output_gradient(), step.any_operand(0)));
  }
};

struct SliceAxis {
  static constexpr std::string_view name = "jagrec.slice";
  static constexpr std::string_view summary =
      "x[start:end:step] along `axis`, as in Python. `start` and `end` are sizes.";
  static constexpr OpTraits traits{.is_pure = true, .gradient_operands = 1};
  int axis = 0;
  Dim start{};
  std::optional<Dim> end{};
  Index step = 1;
  JAGREC_FIELDS(axis, start, end, step)

  static Index clamped(Index position, Index size) {
    return std::clamp<Index>(position < 0 ? position + size : position, 0, size);
  }

  Dims output_sizes(const Signature& types) const {
    if (step < 1) types.fail("expected a step of 1 or more, got ", step);
    Dims sizes = types.sizes(0);
    Dim& size = sizes[axis_from_front(name, axis, sizes.rank())];
    const std::optional<Index> first = resolve(start, types).known();
    const std::optional<Index> last = (end ? resolve(*end, types) : size).known();
    if (first && last && size.known()) {
      const Index span = clamped(*last, *size.known()) - clamped(*first, *size.known());
      size = span > 0 ? (span - 1) / step + 1 : 0;
    } else {
      size = unknown_size();
    }
    return sizes;
  }

  void infer(const Signature& types) const { types.add_output(types[0].dtype, output_sizes(types)); }

  StridedView view_of(std::span<const TensorRef> operands, const Shape& output) const {
    const Shape& from = operands[0].shape;
    const int sliced = axis_from_front(name, axis, from.rank());
    StridedView view{clamped(evaluate(start, operands), from[sliced]) * from.numel(sliced + 1)};
    for (int own = from.rank() - 1; own >= 0; --own) {
      view.strides.add_axis(output[own], from.numel(own + 1) * (own == sliced ? std::min(step, from[own]) : 1));
    }
    return view;
  }

  std::optional<Index> view_start(std::span<const TensorRef> operands, const Shape& output) const {
    return start_if_contiguous(*this, operands, output);
  }

  template <class B>
  void gradient(Backward<B>& backward) const;
};

/// From the operands of a slice and then its gradient, zeros in the shape of the first with that gradient in its place.
struct SliceAxisGradient {
  static constexpr std::string_view name = "jagrec.slice_gradient";
  SliceAxis slice{};
  JAGREC_FIELDS(slice)

  void infer(const Signature& types) const {
    types.expect(types.operand_count() - 1, "a gradient", DType::float32, slice.output_sizes(types).to_shape());
    types.add_output(DType::float32, types.sizes(0));
  }
};

template <class B>
void SliceAxis::gradient(Backward<B>& backward) const {
  backward.add(0, call_float(SliceAxisGradient{*this}, backward.operands(), backward.output_gradient()));
}

struct SelectPosition {
  static constexpr std::string_view name = "jagrec.select";
  static constexpr std::string_view summary = "x at the size `position` along `axis`, without that axis.";
  static constexpr OpTraits traits{.is_pure = true, .gradient_operands = 1};
  int axis = 0;
  Dim position{};
  JAGREC_FIELDS(axis, position)

  /// The same elements, with the axis kept.
  SliceAxis as_slice() const { return {.axis = axis, .start = position, .step = std::numeric_limits<Index>::max()}; }

  void infer(const Signature& types) const {
    const Dims sizes = types.sizes(0);
    const int along = axis_from_front(name, axis, sizes.rank());
    const std::optional<Index> at = resolve(position, types).known();
    const std::optional<Index> size = sizes[along].known();
    if (at && size && (*at < -*size || *at >= *size)) {
      types.fail("position ", *at, " is out of range for axis ", axis, " of ", types[0]);
    }
    types.add_output(types[0].dtype, spliced(sizes, along, 1, Dims()));
  }

  StridedView view_of(std::span<const TensorRef> operands, const Shape& /*output*/) const {
    const Shape& from = operands[0].shape;
    return as_slice().view_of(operands, from.with_size(axis_from_front(name, axis, from.rank()), 1));
  }

  std::optional<Index> view_start(std::span<const TensorRef> operands, const Shape& output) const {
    return start_if_contiguous(*this, operands, output);
  }

  template <class B>
  void gradient(Backward<B>& step) const {
    step.add(0, call_float(SliceAxisGradient{as_slice()}, step.operands(), unsqueeze(step.output_gradient(), axis)));
  }
};

template <class T, Eager B>
  requires std::same_as<T, PermuteAxes> || std::same_as<T, Expand> || std::same_as<T, SliceAxis> ||
           std::same_as<T, SelectPosition>
void kernel(const T& op, const B& backend, const KernelCall& call) {
  const TensorRef& output = call.outputs[0];
  if (output.bytes() == 0) return;
  const StridedView view = op.view_of(call.operands, output.shape);
  copy_strided(backend, {element_at(call.operands[0], view.start), output.address, view.strides,
                         /*writes_strided=*/false, output.shape.numel(), size_of(output.dtype)});
}

template <Eager B>
void kernel(const SliceAxisGradient& op, const B& backend, const KernelCall& call) {
  const TensorRef& part = call.operands.back();
  backend.fill_zero(call.outputs[0].address, call.outputs[0].bytes());
  if (part.bytes() == 0) return;
  const StridedView view = op.slice.view_of(call.operands, part.shape);
  copy_strided(backend, {part.address, element_at(call.outputs[0], view.start), view.strides, /*writes_strided=*/true,
                         part.shape.numel(), sizeof(float)});
}

}  // namespace detail

namespace no_adl {

/// `x` with its axes in this order: `permute(x, {0, 2, 1, 3})`.
template <Backend B, Element T = float>
Tensor<T, B> permute(const Tensor<T, B>& x, std::vector<int> axes) {
  return Tensor<T, B>(call(detail::PermuteAxes{std::move(axes)}, x).front());
}

/// `x` with two axes swapped.
template <Backend B, Element T = float>
Tensor<T, B> transpose(const Tensor<T, B>& x, int first, int second) {
  std::vector<int> axes(x.rank());
  std::iota(axes.begin(), axes.end(), 0);
  std::swap(axes[detail::axis_from_front("transpose", first, x.rank())],
            axes[detail::axis_from_front("transpose", second, x.rank())]);
  return permute(x, std::move(axes));
}

/// `x` broadcast to these sizes, in which `dynamic` (-1) keeps its own.
template <Backend B, Element T = float>
Tensor<T, B> expand(const Tensor<T, B>& x, const Dims& sizes) {
  detail::SizedCall<B> sized(x.backend(), {x});
  return Tensor<T, B>(sized.run(detail::Expand{sized.bind(sizes)}));
}

/// A tensor in which every element is `value`: `full({x.size(0), 1}, 1.0F, x.backend())`.
template <Element T, Backend B = Cpu>
  requires detail::Number<T>
Tensor<T, B> full(const Dims& sizes, T value, const B& backend = {}) {
  return expand(Tensor<T, B>(detail::scalar("full", value, dtype_of<T>, backend)), sizes);
}

/// Python's `start:end:step` along an axis: a negative position counts from the end, and one beyond an end stops there.
template <Backend B, Element T = float>
Tensor<T, B> slice(const Tensor<T, B>& x, int axis, const Dim& start, const std::optional<Dim>& end = std::nullopt,
                   Index step = 1) {
  detail::SizedCall<B> sized(x.backend(), {x});
  detail::SliceAxis op{.axis = axis, .start = sized.bind(start), .step = step};
  if (end) op.end = sized.bind(*end);
  return Tensor<T, B>(sized.run(op));
}

/// One position along an axis, without that axis: `select(x, 1, -1)` is `x[:, -1]`. Throws if it is out of range.
template <Backend B, Element T = float>
Tensor<T, B> select(const Tensor<T, B>& x, int axis, const Dim& position) {
  detail::SizedCall<B> sized(x.backend(), {x});
  return Tensor<T, B>(sized.run(detail::SelectPosition{axis, sized.bind(position)}));
}

/// Consecutive parts along an axis, of these sizes. Throws unless they add up to its size, which must be static.
template <Backend B, Element T = float>
std::vector<Tensor<T, B>> split(const Tensor<T, B>& x, const std::vector<Index>& sizes, int axis) {
  std::vector<Tensor<T, B>> parts;
  Index start = 0;
  for (const Index size : sizes) {
    const Index end = detail::checked_add(start, size);
    parts.push_back(slice(x, axis, std::exchange(start, end), end));
  }
  if (start != x.type().shape[detail::axis_from_front("split", axis, x.rank())]) {
    detail::fail("split", "expected sizes that add up to axis ", axis, " of ", x.type(), ", got ",
                 detail::to_attribute(sizes));
  }
  return parts;
}

/// As above, into parts of one size, of which the last may be smaller.
template <Backend B, Element T = float>
std::vector<Tensor<T, B>> split(const Tensor<T, B>& x, std::integral auto size, int axis) {
  const auto part = static_cast<Index>(size);
  if (part < 1) detail::fail("split", "expected a size of 1 or more, got ", part);
  const Index whole = x.type().shape[detail::axis_from_front("split", axis, x.rank())];
  if (whole == dynamic) detail::fail("split", "expected a static size at axis ", axis, ", got ", x.type());
  std::vector<Index> sizes(whole / part, part);
  if (whole % part > 0 || whole == 0) sizes.push_back(whole % part);
  return split(x, sizes, axis);
}

}  // namespace no_adl
}  // namespace jagrec
