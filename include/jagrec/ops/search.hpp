#pragma once

#include <string_view>
#include <type_traits>

#include "jagrec/ops/gather.hpp"
#include "jagrec/ops/reduce.hpp"

// Ops that order elements, and give positions. NaN is above every number, as in PyTorch.
namespace jagrec {
namespace detail {

/// Whether element `i` of `a` is below element `j` of `b`, which have one type: float32, an integer type or bool.
JAGREC_HOST_DEVICE inline bool is_below(DType dtype, const void* a, Index i, const void* b, Index j) {
  if (dtype != DType::float32) return load_integer(a, i, dtype) < load_integer(b, j, dtype);
  const float x = static_cast<const float*>(a)[i];
  const float y = static_cast<const float*>(b)[j];
  return x < y || (x == x && y != y);  // NOLINT(misc-redundant-expression)
}

inline void expect_ordered(const Signature& types, Index operand) {
  if (is_floating(types[operand].dtype)) types.expect(operand, "an operand", DType::float32);
}

struct TopIndices {
  static constexpr std::string_view name = "jagrec.topk";
  static constexpr std::string_view summary =
      "The positions along `axis` of the `k` largest elements of x, or the smallest, best first. `k` is a size.";
  static constexpr OpTraits traits{.is_pure = true};
  Dim k = 1;
  int axis = -1;
  bool largest = true;
  JAGREC_FIELDS(k, axis, largest)

  void infer(const Signature& types) const {
    expect_ordered(types, 0);
    Dims sizes = types.sizes(0);
    Dim& size = sizes[axis_from_front(name, axis, sizes.rank())];
    const Dim count = resolve(k, types);
    if (size.known() && count.known() > size.known()) {
      types.fail("expected at least ", count, " elements along axis ", axis, ", got ", types[0]);
    }
    size = count;
    types.add_output(DType::int64, sizes);
  }
};

/// Keeps the best of a line so far in its output, as a heap with the worst on top, and then sorts that. The standard
/// library's heaps do not run on a GPU.
struct TopOfLine {
  Lines lines;
  Lines tops;
  bool largest;
  DType dtype;
  const void* elements;
  Index* positions;

  JAGREC_HOST_DEVICE void operator()(Index line) const {
    const Index start = lines.start(line);
    Index* const heap = positions + tops.start(line);
    const Index k = tops.length;
    for (Index i = 0; i < k; ++i) heap[i * tops.step] = i;
    for (Index i = k / 2 - 1; i >= 0; --i) sift_down(start, heap, k, i, i);
    for (Index i = k; i < lines.length; ++i) {
      if (is_better(start, i, heap[0])) sift_down(start, heap, k, 0, i);
    }
    for (Index size = k - 1; size > 0; --size) {
      const Index last = heap[size * tops.step];
      heap[size * tops.step] = heap[0];
      sift_down(start, heap, size, 0, last);
    }
  }

  /// Of equal elements, the earlier is the better.
  JAGREC_HOST_DEVICE bool is_better(Index start, Index a, Index b) const {
    const Index high = start + (largest ? a : b) * lines.step;
    const Index low = start + (largest ? b : a) * lines.step;
    return a < b ? !is_below(dtype, elements, high, elements, low) : is_below(dtype, elements, low, elements, high);
  }

  /// Puts `item` at `place` or below it.
  JAGREC_HOST_DEVICE void sift_down(Index start, Index* heap, Index size, Index place, Index item) const {
    for (Index child = 2 * place + 1; child < size; child = 2 * place + 1) {
      if (child + 1 < size && is_better(start, heap[child * tops.step], heap[(child + 1) * tops.step])) ++child;
      if (!is_better(start, item, heap[child * tops.step])) break;
      heap[place * tops.step] = heap[child * tops.step];
      place = child;
    }
    heap[place * tops.step] = item;
  }
};

template <Eager B>
void kernel(const TopIndices& op, const B& backend, const KernelCall& call) {
  const TensorRef& x = call.operands[0];
  const TensorRef& output = call.outputs[0];
  if (output.bytes() == 0) return;
  const int axis = axis_from_front(op.name, op.axis, x.shape.rank());
  const Lines lines(x.shape, axis);
  for_each_item(backend, lines.count, lines.length,
                TopOfLine{lines, Lines(output.shape, axis), op.largest, x.dtype, x.address, output.data<Index>()});
}

struct SearchSorted {
  static constexpr std::string_view name = "jagrec.searchsorted";
  static constexpr std::string_view summary =
      "From sorted boundaries and values, how many boundaries are below each value, or with `right` not above it.";
  static constexpr OpTraits traits{.is_pure = true};
  bool right = false;
  JAGREC_FIELDS(right)

  static void infer(const Signature& types) {
    types.expect_operands(2);
    expect_ordered(types, 0);
    const int rank = types.sizes(0).rank();
    if (rank == 0) types.fail("expected a vector of boundaries, got ", types[0]);
    types.expect(1, "values", types[0].dtype, rank == 1 ? types[1].shape : types[0].shape.with_size(rank - 1, dynamic));
    types.add_output(DType::int64, types.sizes(1));
  }
};

struct SearchValue {
  bool right;
  DType dtype;
  const void* boundaries;
  Index boundary_count;
  const void* values;
  Index values_per_row;  // That share a row of boundaries.
  Index* positions;

  JAGREC_HOST_DEVICE void operator()(Index i) const {
    const Index row = i / values_per_row * boundary_count;
    Index low = 0;
    for (Index high = boundary_count; low < high;) {
      const Index middle = low + (high - low) / 2;
      const bool is_after = right ? !is_below(dtype, values, i, boundaries, row + middle)
                                  : is_below(dtype, boundaries, row + middle, values, i);
      low = is_after ? middle + 1 : low;
      high = is_after ? high : middle;
    }
    positions[i] = low;
  }
};

template <Eager B>
void kernel(const SearchSorted& op, const B& backend, const KernelCall& call) {
  const TensorRef& boundaries = call.operands[0];
  const TensorRef& values = call.operands[1];
  const int last = boundaries.shape.rank() - 1;
  constexpr Index steps_of_a_search = 16;
  for_each_item(backend, values.shape.numel(), steps_of_a_search,
                SearchValue{op.right, values.dtype, boundaries.address, boundaries.shape[last], values.address,
                            values.shape.numel(last), call.outputs[0].data<Index>()});
}

}  // namespace detail

template <Element T, Backend B = Cpu>
struct TopK {
  Tensor<T, B> values;
  Tensor<Index, B> indices;
  JAGREC_FIELDS(values, indices)
};

struct TopKOptions {
  int axis = -1;
  bool largest = true;
};

struct SearchOptions {
  /// Whether a value goes after the boundaries that it equals.
  bool right = false;
};

namespace no_adl {

/// The `k` largest elements along an axis, or the smallest, best first, and their positions. Of equal elements the
/// earlier comes first. With `k = x.size(axis)` it sorts. Throws if there are fewer than `k`.
template <Backend B, Element T = float>
TopK<T, B> topk(const Tensor<T, B>& x, const Dim& k, const TopKOptions& options = {}) {
  detail::SizedCall<B> sized(x.backend(), {x});
  const Tensor<Index, B> indices(sized.run(detail::TopIndices{sized.bind(k), options.axis, options.largest}));
  return {gather(x, options.axis, indices), indices};
}

/// The position of the first greatest element along an axis.
template <Backend B, Element T = float>
Tensor<Index, B> argmax(const Tensor<T, B>& x, int axis, const ReduceOptions& options = {}) {
  const Tensor<Index, B> positions(call(detail::TopIndices{.axis = axis}, x).front());
  return options.keepdim ? positions : squeeze(positions, axis);
}

/// For each value, how many of the sorted `boundaries` are below it: PyTorch's `searchsorted` and `bucketize`. They are
/// a vector for all values, or have a row for each row of the values.
template <Backend B, Element T = float>
Tensor<Index, B> searchsorted(const Tensor<T, B>& boundaries, const Tensor<T, B>& values,
                              const SearchOptions& options = {}) {
  return Tensor<Index, B>(call(detail::SearchSorted{options.right}, boundaries, values).front());
}

}  // namespace no_adl
}  // namespace jagrec
