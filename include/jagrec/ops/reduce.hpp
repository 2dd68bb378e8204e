#pragma once

#include <array>
#include <cstdint>
#include <initializer_list>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

#include "jagrec/ops/elementwise.hpp"
#include "jagrec/ops/strided.hpp"

namespace jagrec {

/// One axis, or a list of them. An empty list is all of them.
class Axes {
 public:
  Axes(int axis) : axes_{axis} {}
  Axes(std::initializer_list<int> axes) : axes_(axes) {}
  Axes(std::vector<int> axes) : axes_(std::move(axes)) {}

  const std::vector<int>& list() const { return axes_; }

 private:
  std::vector<int> axes_;
};

struct ReduceOptions {
  /// Whether the reduced axes stay, with a size of 1.
  bool keepdim = false;
};

namespace detail {

enum class Reducer : std::uint8_t { sum, mean, max, min };

constexpr auto enum_names(Reducer /*tag*/) { return std::to_array<std::string_view>({"sum", "mean", "max", "min"}); }

/// The attributes and the shape rule of the reductions.
struct ReduceAxes {
  std::vector<int> axes{};
  bool keepdim = false;
  JAGREC_FIELDS(axes, keepdim)

  /// The sizes of the result, with a 1 for each reduced axis if `keeps`.
  [[gnu::noinline]] Dims reduced(std::string_view op, const Dims& from, bool keeps) const {
    unsigned marked = axes.empty() ? ~0U : 0;
    for (const int axis : axes) {
      const unsigned bit = 1U << axis_from_front(op, axis, from.rank());
      if ((marked & bit) != 0) fail(op, "expected each axis at most once, got ", to_attribute(axes));
      marked |= bit;
    }
    Dims sizes;
    for (int axis = 0; axis < from.rank(); ++axis) {
      const bool is_reduced = (marked & 1U << axis) != 0;
      if (!is_reduced || keeps) sizes.push_back(is_reduced ? 1 : from[axis]);
    }
    return sizes;
  }

  void infer(Reducer reducer, const Signature& types) const {
    types.expect_operands(1);
    const TensorType& x = types[0];
    const bool picks = reducer == Reducer::max || reducer == Reducer::min;
    const bool is_taken = x.dtype == DType::float32 || (picks && x.present() && !is_floating(x.dtype)) ||
                          (reducer == Reducer::sum && x.dtype == DType::int64);
    if (!is_taken) types.expect(0, "an operand", DType::float32);
    const Dims sizes = reduced(types.op(), types.sizes(0), keepdim);
    if (picks && x.shape.numel() == 0 && sizes.numel().known().value_or(0) > 0) {
      types.fail("expected at least one element to choose from, got ", x);
    }
    types.add_output(x.dtype, sizes);
  }
};

template <Reducer R>
class Reduce {
 public:
  static constexpr std::string_view name =
      std::array{"sum", "mean", "jagrec.amax", "jagrec.amin"}[static_cast<std::size_t>(R)];
  static constexpr std::string_view summary =
      "Reduces x over `axes`, or over all if that is empty. With `keepdim` they stay, with a size of 1.";
  static constexpr OpTraits traits{.version = R <= Reducer::mean ? 2 : 1, .is_pure = true};
  using Attributes = ReduceAxes;

  explicit Reduce(ReduceAxes over) : over_(std::move(over)) {}

  const ReduceAxes& attributes() const { return over_; }
  void infer(const Signature& types) const { over_.infer(R, types); }

  template <class B>
  void gradient(Backward<B>& step) const {
    const auto x = step.operand(0);
    const Dims kept = over_.reduced(name, x.shape(), /*keeps=*/true);
    const auto g = step.output_gradient().reshape(kept);
    if constexpr (R == Reducer::sum) {
      step.add(0, expand(g, x.shape()));
    } else if constexpr (R == Reducer::mean) {
      Dim terms = 1;
      for (int axis = 0; axis < x.rank(); ++axis) terms = kept[axis].known() == 1 ? terms * x.size(axis) : terms;
      step.add(0, expand(g / terms, x.shape()));
    } else {
      // Ties share it, as in PyTorch.
      const auto is_chosen = cast<float>(eq(x, step.output().reshape(kept)));
      step.add(0, is_chosen * (g / call_float(Reduce<Reducer::sum>({over_.axes, true}), is_chosen)));
    }
  }

 private:
  ReduceAxes over_;
};

/// One output of a reduction other than a sum of floats.
struct ReduceTerms {
  Reducer reducer;
  ReducedAxes axes;
  DType dtype;
  const void* elements;
  void* outputs;

  JAGREC_HOST_DEVICE void operator()(Index i) const {
    const Index first = axes.kept(i);
    if (dtype == DType::float32) {
      const float* const floats = static_cast<const float*>(elements) + first;
      float best = floats[0];
      for (Index term = 1; term < axes.terms; ++term) {
        const float x = floats[axes.reduced(term)];
        if (x != x || (reducer == Reducer::max ? x > best : x < best)) best = x;  // NOLINT(misc-redundant-expression)
      }
      static_cast<float*>(outputs)[i] = best;
      return;
    }
    Integer result = load_integer(elements, first, dtype);
    for (Index term = 1; term < axes.terms; ++term) {
      const Integer x = load_integer(elements, first + axes.reduced(term), dtype);
      result = reducer == Reducer::sum ? result + x : reducer == Reducer::max ? maximum(result, x) : minimum(result, x);
    }
    store_integer(outputs, i, dtype, result.value);
  }
};

template <Eager B>
void reduce(Reducer reducer, const ReduceAxes& over, const B& backend, const KernelCall& call) {
  const TensorRef& x = call.operands[0];
  TensorRef output = call.outputs[0];
  if (x.bytes() == 0) return backend.fill_zero(output.address, output.bytes());
  output.shape = over.reduced({}, x.shape, /*keeps=*/true).to_shape();
  const ReducedAxes axes(x.shape, output.shape);
  if (x.dtype == DType::float32 && reducer <= Reducer::mean) {
    return sum_down(backend, call.scratch, x, output, reducer == Reducer::mean ? axes.terms : 1);
  }
  for_each_item(backend, axes.outputs, axes.terms, ReduceTerms{reducer, axes, x.dtype, x.address, output.address});
}

template <Reducer R, Eager B>
void kernel(const Reduce<R>& op, const B& backend, const KernelCall& call) {
  reduce(R, op.attributes(), backend, call);
}

struct CumulativeSum {
  static constexpr std::string_view name = "jagrec.cumsum";
  static constexpr std::string_view summary = "The running sums of x along `axis`, from its end if `reverse`.";
  static constexpr OpTraits traits{.is_pure = true};
  int axis = 0;
  bool reverse = false;
  JAGREC_FIELDS(axis, reverse)

  void infer(const Signature& types) const {
    types.expect_operands(1);
    if (types[0].dtype != DType::int64) types.expect(0, "an operand", DType::float32);
    axis_from_front(name, axis, types[0].shape.rank());
    types.add_output(types[0].dtype, types.sizes(0));
  }

  template <class B>
  void gradient(Backward<B>& step) const {
    step.add(0, call_float(CumulativeSum{axis, !reverse}, step.output_gradient()));
  }
};

/// Floats are summed as doubles, and integers as unsigned, which wrap around.
template <class T, class Sum>
struct SumLine {
  Lines lines;
  bool reverse;
  const T* elements;
  T* sums;

  JAGREC_HOST_DEVICE void operator()(Index line) const {
    Sum sum = 0;
    for (Index i = 0, start = lines.start(line); i < lines.length; ++i) {
      const Index at = start + (reverse ? lines.length - 1 - i : i) * lines.step;
      sum += static_cast<Sum>(elements[at]);
      sums[at] = static_cast<T>(sum);
    }
  }
};

template <Eager B>
void kernel(const CumulativeSum& op, const B& backend, const KernelCall& call) {
  const TensorRef& x = call.operands[0];
  const TensorRef& y = call.outputs[0];
  if (x.bytes() == 0) return;
  const Lines lines(x.shape, axis_from_front(op.name, op.axis, x.shape.rank()));
  if (x.dtype == DType::float32) {
    for_each_item(backend, lines.count, lines.length,
                  SumLine<float, double>{lines, op.reverse, x.data<float>(), y.data<float>()});
  } else {
    for_each_item(backend, lines.count, lines.length,
                  SumLine<Index, std::uint64_t>{lines, op.reverse, x.data<Index>(), y.data<Index>()});
  }
}

/// Integers and bools are summed as int64.
template <Element T>
using SumOf = std::conditional_t<Floating<T>, T, Index>;

template <Reducer R, Element Result, Backend B>
Tensor<Result, B> call_reduce(const AnyTensor<B>& x, const Axes& axes, const ReduceOptions& options) {
  return Tensor<Result, B>(call(Reduce<R>({axes.list(), options.keepdim}), converted(x, dtype_of<Result>)).front());
}

}  // namespace detail

/// The sum over some axes, or by default of all elements. That of integers or bools is int64.
template <Backend B, Element T = float>
Tensor<detail::SumOf<T>, B> sum(const Tensor<T, B>& x, const Axes& axes = std::vector<int>(),
                                const ReduceOptions& options = {}) {
  return detail::call_reduce<detail::Reducer::sum, detail::SumOf<T>, B>(x, axes, options);
}

/// As `sum`. The mean of no elements is 0, and not PyTorch's NaN, so an empty batch has a loss.
template <Backend B, Element T = float>
Tensor<float, B> mean(const Tensor<T, B>& x, const Axes& axes = std::vector<int>(), const ReduceOptions& options = {}) {
  return detail::call_reduce<detail::Reducer::mean, float, B>(x, axes, options);
}

namespace no_adl {

/// The greatest or least element, or NaN if there is one. Throws if there are no elements to choose from. Of bools,
/// these are `any` and `all`.
template <Backend B, Element T = float>
Tensor<T, B> amax(const Tensor<T, B>& x, const Axes& axes = std::vector<int>(), const ReduceOptions& options = {}) {
  return detail::call_reduce<detail::Reducer::max, T, B>(x, axes, options);
}

template <Backend B, Element T = float>
Tensor<T, B> amin(const Tensor<T, B>& x, const Axes& axes = std::vector<int>(), const ReduceOptions& options = {}) {
  return detail::call_reduce<detail::Reducer::min, T, B>(x, axes, options);
}

/// The running sums along an axis.
template <Backend B, Element T = float>
Tensor<detail::SumOf<T>, B> cumsum(const Tensor<T, B>& x, int axis) {
  using Sum = detail::SumOf<T>;
  return Tensor<Sum, B>(call(detail::CumulativeSum{axis}, detail::converted<B>(x, dtype_of<Sum>)).front());
}

}  // namespace no_adl
}  // namespace jagrec
