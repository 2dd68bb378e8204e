#pragma once

#include <algorithm>
#include <numeric>
#include <optional>
#include <utility>
#include <vector>

#include "jagrec/ops/concat.hpp"
#include "jagrec/ops/linear.hpp"
#include "jagrec/ops/reduce.hpp"
#include "jagrec/ops/reshape.hpp"
#include "jagrec/ops/scatter.hpp"
#include "jagrec/ops/search.hpp"
#include "jagrec/ops/strided.hpp"
#include "jagrec/pt2/arithmetic.hpp"

// The ops on Values that move, choose and combine elements along axes. Each leaves out a node that would do nothing.
namespace jagrec::detail::pt2 {

inline Value reshape(Value x, Dims sizes) {
  if (is_same_size(x.sizes(), sizes)) return x;
  // One free size is inferred, so that the node need not keep another tensor to read it from.
  const Shape fixed = sizes.to_shape();
  if (std::ranges::count(fixed, dynamic) == 1 && std::ranges::count(fixed, 0) == 0) {
    if (fixed == x.type().shape) return x;
    sizes = fixed;
  }
  SizedCall sized(x.draft().backend(), {x.traced()});
  const Reshape op{sized.bind(sizes)};
  return x.draft().apply(op, sized);
}

/// With `sizes` in place of the `count` axes from `first` on.
inline Value respliced(Value x, int first, int count, const Dims& sizes) {
  return reshape(x, spliced(x.sizes(), first, count, sizes));
}

inline Value unsqueeze(Value x, int axis) { return respliced(x, axis_from_front("", axis, x.rank() + 1), 0, Dims{1}); }
inline Value squeeze(Value x, int axis) { return respliced(x, x.axis(axis), 1, {}); }

/// The sizes of the axes from `first` up to `end`.
inline Dims sizes_between(Value x, int first, int end) {
  Dims sizes;
  for (int axis = first; axis < end; ++axis) sizes.push_back(x.size(axis));
  return sizes;
}

/// With the axes from `first` up to `end` as one.
inline Value merge_axes(Value x, int first, int end) {
  return respliced(x, first, end - first, Dims{sizes_between(x, first, end).numel()});
}

inline Value flatten(Value x) { return merge_axes(x, 0, x.rank()); }

/// A vector, or any tensor, with axes of 1 after its own, so that it broadcasts from `axis` of `rank` on.
inline Value aligned_to(Value x, int axis, int rank) {
  Dims sizes = x.sizes();
  while (sizes.rank() < rank - axis) sizes.push_back(1);
  return reshape(x, sizes);
}

inline std::vector<int> axes_between(int first, int end) {
  std::vector<int> axes(std::max(end - first, 0));
  std::iota(axes.begin(), axes.end(), first);
  return axes;
}

inline Value permute(Value x, const std::vector<int>& axes) {
  return axes == axes_between(0, x.rank()) ? x : x.draft().apply(PermuteAxes{axes}, {x});
}

inline Value transpose(Value x, int first, int second) {
  std::vector<int> axes = axes_between(0, x.rank());
  std::swap(axes[x.axis(first)], axes[x.axis(second)]);
  return permute(x, axes);
}

inline Value move_axis(Value x, int from, int to) {
  std::vector<int> axes = axes_between(0, x.rank());
  axes.erase(axes.begin() + x.axis(from));
  axes.insert(axes.begin() + x.axis(to), x.axis(from));
  return permute(x, axes);
}

inline Value expand(Value x, const Dims& sizes) {
  if (is_same_size(x.sizes(), sizes)) return x;
  SizedCall sized(x.draft().backend(), {x.traced()});
  const Expand op{sized.bind(sizes)};
  return x.draft().apply(op, sized);
}

/// Each in the shape that they broadcast to. A free size is taken not to be 1, unless all are.
inline Values broadcast(Values values) {
  Dims sizes;
  for (const Value& value : values) {
    while (sizes.rank() < value.rank()) sizes = spliced(sizes, 0, 0, Dims{1});
    for (int axis = sizes.rank() - value.rank(); const Dim& size : value.sizes()) {
      if (sizes[axis].known() == 1) sizes[axis] = size;
      ++axis;
    }
  }
  for (Value& value : values) value = expand(value, sizes);
  return values;
}

inline Value full(Draft& draft, const Dims& sizes, const Operand& value, DType dtype) {
  return expand(value.as(dtype, draft), sizes);
}

inline Value full_like(Value x, const Operand& value) { return full(x.draft(), x.sizes(), value, x.dtype()); }

inline Value arange(Draft& draft, const Dim& count) {
  SizedCall sized(draft.backend(), {});
  const Arange op{sized.bind(count)};
  return draft.apply(op, sized);
}

/// Each element's position along an axis, shaped to broadcast against `x`.
inline Value positions_along(Value x, int axis) {
  return aligned_to(arange(x.draft(), x.size(axis)), x.axis(axis), x.rank());
}

/// Python's `start:end:step`.
inline Value slice(Value x, int axis, const Dim& start, std::optional<Dim> end = std::nullopt, Index step = 1) {
  axis = x.axis(axis);
  const std::optional<Index> size = x.size(axis).known();
  if (end && end->known() >= size.value_or(max_elements)) end.reset();
  if (start.known() == 0 && !end && step == 1) return x;
  SizedCall sized(x.draft().backend(), {x.traced()});
  SliceAxis op{.axis = axis, .start = sized.bind(start), .step = step};
  if (end) op.end = sized.bind(*end);
  const Value part = x.draft().apply(op, sized);
  if (size && step == 1 && start.known() && part.size(axis).known()) {
    const Index first = SliceAxis::clamped(*start.known(), *size);
    x.draft().parts[part.id] = {x, axis, first, first + part.fixed_size(axis)};
  }
  return part;
}

inline Value select(Value x, int axis, const Dim& position) {
  SizedCall sized(x.draft().backend(), {x.traced()});
  const SelectPosition op{x.axis(axis), sized.bind(position)};
  return x.draft().apply(op, sized);
}

/// Neighbours that were cut from one value are taken from it in one piece, as when a model joins a KeyedTensor's keys.
inline Value concat(const Values& pieces, int axis) {
  if (pieces.empty()) fail("", "expected a tensor to join, got none");
  axis = pieces.front().axis(axis);
  Draft& draft = pieces.front().draft();
  const auto part_at = [&](std::size_t i) -> const Draft::Part* {
    const auto found = i < pieces.size() ? draft.parts.find(pieces[i].id) : draft.parts.end();
    return found != draft.parts.end() && found->second.axis == axis ? &found->second : nullptr;
  };
  const auto continues = [&](std::size_t i) {
    return part_at(i) != nullptr && part_at(i + 1) != nullptr && part_at(i)->whole.id == part_at(i + 1)->whole.id &&
           part_at(i)->end == part_at(i + 1)->start;
  };
  Values runs;
  for (std::size_t i = 0; i < pieces.size(); ++i) {
    const std::size_t first = i;
    while (continues(i)) ++i;
    runs.push_back(i == first ? pieces[i] : slice(part_at(i)->whole, axis, part_at(first)->start, part_at(i)->end));
  }
  if (std::ranges::any_of(runs, [&](Value run) { return run.dtype() != runs.front().dtype(); })) {
    const DType dtype = promote(std::vector<Operand>(runs.begin(), runs.end()));
    for (Value& run : runs) run = cast(run, dtype);
  }
  return runs.size() == 1 ? runs.front() : draft.apply(ConcatAxis{axis}, runs);
}

inline Value stack(Values pieces, int axis) {
  for (Value& piece : pieces) piece = unsqueeze(piece, axis);
  return concat(pieces, axis);
}

/// With `before` and `after` elements of `value` at the ends of an axis. A fixed negative count cuts some off.
inline Value pad(Value x, int axis, const Dim& before, const Dim& after, const Operand& value) {
  axis = x.axis(axis);
  if (before.known().value_or(0) < 0) return pad(slice(x, axis, -before), axis, 0, after, value);
  if (after.known().value_or(0) < 0) return pad(slice(x, axis, 0, after), axis, before, 0, value);
  const auto filler = [&](const Dim& count) {
    return full(x.draft(), spliced(x.sizes(), axis, 1, Dims{count}), value, x.dtype());
  };
  Values pieces{x};
  if (before.known() != 0) pieces.insert(pieces.begin(), filler(before));
  if (after.known() != 0) pieces.push_back(filler(after));
  return concat(pieces, axis);
}

inline Value as_indices(Value indices) {
  return indices.dtype() == DType::int32 ? indices : cast(indices, DType::int64);
}

inline Value gather(Value x, int axis, Value indices) {
  return x.draft().apply(Gather<false>{x.axis(axis)}, {x, as_indices(indices)});
}

inline Value index_select(Value x, int axis, Value indices) {
  return x.draft().apply(Gather<true>{x.axis(axis)}, {x, as_indices(indices)});
}

/// `values` broadcast to the shape of `indices`.
inline Value scatter(Value x, int axis, Value indices, const Operand& values, ScatterReduce reduce) {
  if (reduce != ScatterReduce::replace) x = widened(x);
  return x.draft().apply(Scatter{x.axis(axis), reduce},
                         {x, cast(indices, DType::int64), expand(values.as(x.dtype(), x.draft()), indices.sizes())});
}

/// A vector of `indices` says where each slice of `values` goes.
inline Value scatter_slices(Value x, int axis, Value indices, const Operand& values, ScatterReduce reduce) {
  axis = x.axis(axis);
  const Dims sizes = spliced(x.sizes(), axis, 1, Dims{indices.size(0)});
  return scatter(x, axis, expand(aligned_to(indices, axis, x.rank()), sizes), values, reduce);
}

/// Over `axes`, or over all if there are none.
inline Value reduce(std::string_view op, Value x, const std::vector<int>& axes, bool keepdim) {
  return x.draft().call(op, {x}, to_attribute(ReduceAxes{axes, keepdim})).front();
}

inline Value sum(Value x, const std::vector<int>& axes, bool keepdim = false) {
  return reduce("sum", widened(x), axes, keepdim);
}

inline Value mean(Value x, const std::vector<int>& axes, bool keepdim = false) {
  return reduce("mean", floats(x), axes, keepdim);
}

/// In a type that can be compared.
inline Value comparable(Value x) { return is_floating(x.dtype()) ? floats(x) : x; }

inline Value extreme(Value x, bool is_largest, const std::vector<int>& axes, bool keepdim = false) {
  return reduce(is_largest ? "jagrec.amax" : "jagrec.amin", comparable(x), axes, keepdim);
}

inline Value cumsum(Value x, int axis) { return x.draft().apply(CumulativeSum{x.axis(axis)}, {widened(x)}); }

/// The positions of the `k` largest or smallest, best first.
inline Value top_positions(Value x, const Dim& k, int axis, bool is_largest) {
  SizedCall sized(x.draft().backend(), {comparable(x).traced()});
  const TopIndices op{sized.bind(k), x.axis(axis), is_largest};
  return x.draft().apply(op, sized);
}

inline Value searchsorted(Value boundaries, const Operand& values, bool right) {
  const std::vector<Operand> both{boundaries, values};
  const DType dtype = is_floating(promote(both)) ? DType::float32 : DType::int64;
  return boundaries.draft().apply(SearchSorted{right}, {cast(boundaries, dtype), values.as(dtype, boundaries.draft())});
}

/// Each position of a vector of counts, as many times as its count says: [2, 0, 1] gives [0, 0, 2].
inline Value repeat_positions(Value counts, const std::optional<Dim>& total = std::nullopt) {
  const Value slots = arange(counts.draft(), total ? *total : size_from(sum(counts, {})));
  return searchsorted(cumsum(counts, 0), slots, /*right=*/true);
}

/// For each axis, the positions along it of the elements that are not zero.
inline Values nonzero(Value x, const std::optional<Dim>& count = std::nullopt) {
  Value rest = repeat_positions(flatten(truth(x)), count);
  Values positions(x.rank());
  for (int axis = x.rank() - 1; axis > 0; --axis) {
    const Value size = maximum(scalar_of(x.draft(), x.size(axis)), 1);
    positions[axis] = remainder(rest, size);
    rest = floor_divide(rest, size);
  }
  if (!positions.empty()) positions.front() = rest;
  return positions;
}

/// PyTorch's `matmul`. There is no kernel for integers, so their products are summed.
inline Value matmul(Value a, Value b) {
  if (b.rank() == 1) return squeeze(matmul(a, unsqueeze(b, 1)), -1);
  if (a.rank() == 1) return squeeze(matmul(unsqueeze(a, 0), b), -2);
  if (!is_floating(a.dtype())) return sum(unsqueeze(widened(a), -1) * unsqueeze(b, -3), {-2});
  return a.draft().apply(MatMul{}, {floats(a), floats(b)});
}

inline Value linear(Value x, Value weight, Value bias = {}) {
  return x.draft().apply(LinearOp{}, {floats(x), floats(weight), floats(bias)});
}

/// The elements at which the positions along two axes differ by `offset`, as the last axis.
inline Value diagonal(Value x, Index offset, int first, int second) {
  first = x.axis(first);
  second = x.axis(second);
  x = move_axis(move_axis(x, first, -1), second - (second > first ? 1 : 0), -1);
  x = slice(x, offset < 0 ? -2 : -1, std::abs(offset));
  const Value steps = arange(x.draft(), smaller(x.draft(), x.size(-2), x.size(-1)));
  return index_select(merge_axes(x, x.rank() - 2, x.rank()), -1, steps * scalar_of(x.draft(), x.size(-1) + 1));
}

/// In place of an axis, one of `count` windows and one of their `size` elements.
inline Value windows(Value x, int axis, const Dim& count, const Dim& size, Index stride, Index dilation = 1) {
  Draft& draft = x.draft();
  return index_select(x, axis,
                      unsqueeze(scaled(arange(draft, count), stride), 1) + scaled(arange(draft, size), dilation));
}

}  // namespace jagrec::detail::pt2
