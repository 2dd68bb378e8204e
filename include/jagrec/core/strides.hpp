#pragma once

#include <algorithm>

#include "jagrec/core/linkage.hpp"
#include "jagrec/core/shape.hpp"

namespace jagrec::detail {

/// Finds an element in memory from its number in row-major order among some sizes: how a kernel of either backend reads
/// a tensor that is broadcast, transposed or sliced. No size may be 0.
struct Strides {
  Index sizes[Shape::rank_limit];  // From the innermost on, with neighbours merged where they can be.
  Index steps[Shape::rank_limit];
  int rank = 0;

  /// Adds an axis outside the others.
  void add_axis(Index size, Index step) {
    if (size == 1) return;
    if (rank > 0 && step == sizes[rank - 1] * steps[rank - 1]) {
      sizes[rank - 1] *= size;
    } else {
      sizes[rank] = size;
      steps[rank++] = step;
    }
  }

  JAGREC_HOST_DEVICE Index operator()(Index number) const {
    Index position = 0;
    for (int axis = 0; axis + 1 < rank; number /= sizes[axis++]) position += number % sizes[axis] * steps[axis];
    return rank > 0 ? position + number * steps[rank - 1] : 0;
  }

  /// A run is the elements along the innermost axis.
  Index run_length() const { return rank > 0 ? sizes[0] : 1; }
  Index run_step() const { return rank > 0 ? steps[0] : 1; }

  bool is_contiguous() const { return rank <= 1 && run_step() == 1; }

  /// Calls `visit(number, position, count)` for the part of each run that is among the numbers [begin, end).
  template <class Visit>
  void for_each_run(Index begin, Index end, const Visit& visit) const {
    if (rank <= 1) return visit(begin, begin * run_step(), end - begin);
    Index place[Shape::rank_limit];
    Index position = 0;  // Of the run's first element.
    for (Index axis = 0, rest = begin; axis < rank; rest /= sizes[axis++]) {
      place[axis] = rest % sizes[axis];
      if (axis > 0) position += place[axis] * steps[axis];
    }
    for (Index skipped = place[0]; begin < end; skipped = 0) {
      const Index count = std::min(sizes[0] - skipped, end - begin);
      visit(begin, position + skipped * steps[0], count);
      begin += count;
      for (int axis = 1; axis < rank; ++axis) {
        position += steps[axis];
        if (++place[axis] < sizes[axis]) break;
        position -= sizes[axis] * steps[axis];
        place[axis] = 0;
      }
    }
  }
};

/// From the elements of `full` to those of an operand that is broadcast to it.
[[gnu::noinline]] inline Strides broadcast_strides(const Shape& full, const Shape& operand) {
  Strides strides{};
  Index step = 1;
  for (int back = 1; back <= full.rank(); ++back) {
    const Index own = back <= operand.rank() ? operand.end()[-back] : 1;
    strides.add_axis(full.end()[-back], own == 1 ? 0 : step);
    step *= own;
  }
  return strides;
}

/// A reduction of a tensor of shape `wide` to one of shape `narrow`, which broadcasts to it. Term t of output i is the
/// element at `kept(i) + reduced(t)`. `wide` must have elements.
struct ReducedAxes {
  Strides kept{};
  Strides reduced{};
  Index outputs;
  Index terms;

  [[gnu::noinline]] ReducedAxes(const Shape& wide, const Shape& narrow)
      : outputs(narrow.numel()), terms(wide.numel() / outputs) {
    Index step = 1;
    for (int back = 1; back <= wide.rank(); ++back) {
      const bool is_kept = back <= narrow.rank() && narrow.end()[-back] != 1;
      (is_kept ? kept : reduced).add_axis(wide.end()[-back], step);
      step *= wide.end()[-back];
    }
  }
};

/// A tensor as lines along one axis, whose elements lie `step` apart.
struct Lines {
  Index count;
  Index length;
  Index step;

  Lines(const Shape& shape, int axis)
      : count(shape.with_size(axis, 1).numel()), length(shape[axis]), step(shape.numel(axis + 1)) {}

  /// The position of a line's first element.
  JAGREC_HOST_DEVICE Index start(Index line) const { return line / step * length * step + line % step; }
};

}  // namespace jagrec::detail
