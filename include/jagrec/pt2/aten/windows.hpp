#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "jagrec/pt2/aten/reductions.hpp"
#include "jagrec/pt2/aten/shapes.hpp"

// Convolutions and pooling, over copies of their windows. That suits the small kernels of recommenders.
namespace jagrec::detail::pt2 {

/// How windows slide along one axis.
struct Window {
  Index size;
  Index stride;
  Index dilation;
  Index before;
  Index after;
  /// How many there are, if that is fixed. With `ceil_mode` the last may reach beyond the padding.
  Index count;

  Index reach() const { return dilation * (size - 1) + 1; }
};

/// An option that has one value for every axis, or one for each.
inline Index option_at(Call& c, const std::string& name, int axis, Index otherwise) {
  const std::vector<int> values = c.integers(name);
  if (values.size() > 1 && axis >= std::ssize(values)) fail("", "expected a ", name, " for each axis");
  const Index value = values.empty() ? otherwise : values[values.size() == 1 ? 0 : axis];
  if (value < 0) fail("", "expected a ", name, " of 0 or more, got ", value);
  return value;
}

/// The window along `axis`, counted among the last `count` axes.
inline Window window_at(Call& c, int axis, int count, Index size, Index usual_stride) {
  const Shape result = c.result_type().shape;
  Window window{size, option_at(c, "stride", axis, usual_stride), option_at(c, "dilation", axis, 1), 0,
                0,    result[result.rank() - count + axis]};
  if (size < 1 || size > Call::largest_option || window.stride < 1)
    fail("", "expected a kernel and a stride of 1 or more");
  if (c.node().overload != "padding") {
    window.before = window.after = option_at(c, "padding", axis, 0);
  } else if (c.string("padding") == "same") {
    window.before = (window.reach() - 1) / 2;
    window.after = window.reach() - 1 - window.before;
  }
  if (c.flag("ceil_mode") && window.count == dynamic) fail("", "expected a fixed size with ceil_mode");
  return window;
}

/// [..., A, B] becomes [..., windows along A, windows along B, the elements of one]. The padding holds `padding`, and
/// what lies beyond it `beyond`.
inline Value unfold_windows(Value x, const std::vector<Window>& along, const Operand& padding, const Operand& beyond) {
  const int first = x.axis(-static_cast<int>(along.size()));
  for (int axis = first; const Window& window : along) {
    x = pad(x, axis, window.before, window.after, padding);
    const Dim count = window.count != dynamic ? Dim(window.count) : (x.size(axis) - window.reach()) / window.stride + 1;
    const Dim lacking = (count - 1) * window.stride + window.reach() - x.size(axis);
    if (lacking.known() > 0) x = pad(x, axis, 0, lacking, beyond);
    x = windows(x, axis, count, window.size, window.stride, window.dilation);
    x = move_axis(x, ++axis, -1);
  }
  return merge_axes(x, first + static_cast<int>(along.size()), x.rank());
}

inline Results convolution(Call& c) {
  c.ignore({"output_padding"});
  if (c.flag("transposed")) fail("", "expected a convolution that is not transposed");
  const Value weight = floats(c.tensor("weight"));
  const int spatial = weight.rank() - 2;
  const bool is_batched = c.self().rank() == weight.rank();
  const Value x = floats(is_batched ? c.self() : unsqueeze(c.self(), 0));
  std::vector<Window> along;
  along.reserve(spatial);
  for (int axis = 0; axis < spatial; ++axis)
    along.push_back(window_at(c, axis, spatial, weight.fixed_size(axis + 2), 1));
  const Index groups = c.integer("groups", 1);
  const auto is_pointwise = [](const Window& own) {
    return own.size == 1 && own.stride == 1 && own.before + own.after == 0;
  };
  if (groups == 1 && std::ranges::all_of(along, is_pointwise)) {
    const Value bias = c.has("bias") ? c.tensor("bias") : Value();
    const Value y = move_axis(linear(move_axis(x, 1, -1), merge_axes(weight, 1, weight.rank()), bias), -1, 1);
    return is_batched ? y : squeeze(y, 0);
  }
  const Value patches = unfold_windows(x, along, 0, 0);
  const Dims places = sizes_between(patches, 2, 2 + spatial);

  // [groups, filters, depth] times [batch, groups, depth, places].
  const Dim depth = sizes_between(weight, 1, weight.rank()).numel();
  const Value columns = reshape(move_axis(patches, -1, 2), {x.size(0), groups, depth, places.numel()});
  const Value product = matmul(reshape(weight, {groups, weight.size(0) / groups, depth}), columns);
  Value y = respliced(merge_axes(product, 1, 3), 2, 1, places);
  if (c.has("bias")) y = y + aligned_to(c.tensor("bias"), 1, y.rank());
  return is_batched ? y : squeeze(y, 0);
}

inline int pooled_axes(const Call& c) { return function_of(c).find("1d") != std::string::npos ? 1 : 2; }

inline std::vector<Window> pooling_windows(Call& c) {
  std::vector<Window> along;
  for (int axis = 0; axis < pooled_axes(c); ++axis) {
    const Index size = option_at(c, "kernel_size", axis, 1);
    along.push_back(window_at(c, axis, pooled_axes(c), size, size));
  }
  return along;
}

/// A tensor with the sizes of the pooled axes alone.
inline Value pooled_plane(Call& c, const Operand& value) {
  const Value x = c.self();
  return full(c.draft(), sizes_between(x, x.axis(-pooled_axes(c)), x.rank()), value, DType::float32);
}

inline Results max_pool(Call& c) {
  const std::vector<Window> along = pooling_windows(c);
  const Value patches = unfold_windows(floats(c.self()), along, -infinity, -infinity);
  const Value places = expand(unfold_windows(numbered(pooled_plane(c, 0)), along, 0, 0), patches.sizes());
  return {extreme(patches, true, {-1}), squeeze(gather(places, -1, position_of_extreme(patches, true)), -1)};
}

inline Results average_pool(Call& c) {
  const std::vector<Window> along = pooling_windows(c);
  const Value counted = unfold_windows(pooled_plane(c, 1), along, c.flag("count_include_pad", true) ? 1 : 0, 0);
  return sum(unfold_windows(floats(c.self()), along, 0, 0), {-1}) / c.operand("divisor_override", sum(counted, {-1}));
}

/// One axis after another. Output i takes the elements from ⌊i·n/m⌋ up to ⌈(i+1)·n/m⌉.
inline Results adaptive_pool(Call& c) {
  const bool averages = function_of(c).find("avg") != std::string::npos;
  Value x = floats(c.self());
  for (int axis = x.axis(-pooled_axes(c)); const Dim& outputs : c.sizes("output_size")) {
    const Value lines = unsqueeze(move_axis(x, axis, -1), -2);
    const Value n = scalar_of(c.draft(), x.size(axis));
    const Value m = scalar_of(c.draft(), outputs);
    const Value i = unsqueeze(arange(c.draft(), outputs), 1);
    const Value at = arange(c.draft(), x.size(axis));
    const Value takes = (at >= floor_divide(i * n, m)) & (at * m < (i + 1) * n);
    const Value pooled = averages ? sum(where(takes, lines, 0), {-1}) / sum(takes, {-1})
                                  : extreme(where(takes, lines, -infinity), true, {-1});
    x = move_axis(pooled, -1, axis++);
  }
  return x;
}

inline void add_windows(Lowerings& table) {
  table.add("conv1d conv2d convolution", convolution);
  table.add("max_pool1d max_pool2d max_pool1d_with_indices max_pool2d_with_indices", max_pool);
  table.add("avg_pool1d avg_pool2d", average_pool);
  table.add("adaptive_avg_pool1d adaptive_avg_pool2d _adaptive_avg_pool2d adaptive_max_pool1d adaptive_max_pool2d",
            adaptive_pool);
}

}  // namespace jagrec::detail::pt2
