#pragma once

#include <algorithm>
#include <optional>
#include <vector>

#include "jagrec/ops/needed_rows.hpp"

namespace jagrec::detail {

/// Where a padded tensor has its samples and their positions. Each axis is a product of factors, outermost first, so a
/// reshape only groups them anew. Without its padding the tensor has a row for each position that is kept.
///
///     shape    [B · 4, 200, 16]
///     factors  [samples, 4], [positions], [16]
///     rows     [N, 4, 16]
struct PaddedLayout {
  static constexpr Index samples = -1;
  static constexpr Index positions = -2;
  using Factors = std::vector<Index>;

  /// Any other factor is a size above 1.
  std::vector<Factors> axes;
  /// The number of positions, which may be dynamic. That of the samples always is.
  Index length;

  bool operator==(const PaddedLayout&) const = default;

  static Factors plain(Index size) { return size == 1 ? Factors() : Factors{size}; }

  /// Nothing unless the samples' axis is dynamic, and all axes but those two are static and have elements.
  static std::optional<PaddedLayout> of(const Shape& shape, int sample_axis, int position_axis) {
    if (std::max(sample_axis, position_axis) >= shape.rank() || std::min(sample_axis, position_axis) < 0) return {};
    PaddedLayout layout{{}, shape[position_axis]};
    if (shape[sample_axis] != dynamic || layout.length == 0 || layout.length == 1) return {};
    for (int axis = 0; axis < shape.rank(); ++axis) {
      if (axis != sample_axis && axis != position_axis && shape[axis] < 1) return {};
      layout.axes.push_back(axis == sample_axis     ? Factors{samples}
                            : axis == position_axis ? Factors{positions}
                                                    : plain(shape[axis]));
    }
    return layout;
  }

  int rank() const { return static_cast<int>(axes.size()); }

  bool is_plain(int axis) const {
    return std::ranges::all_of(axes[axis], [](Index factor) { return factor > 0; });
  }

  /// What an axis has beside the samples and the positions.
  Index plain_size(int axis) const {
    Index size = 1;
    for (const Index factor : axes[axis]) size *= std::max<Index>(factor, 1);
    return size;
  }

  std::optional<int> axis_with(Index factor) const {
    for (int axis = 0; axis < rank(); ++axis) {
      if (std::ranges::count(axes[axis], factor) > 0) return axis;
    }
    return std::nullopt;
  }

  PaddedPlace place() const { return {axis_with(samples), axis_with(positions)}; }
  bool has_both() const { return axis_with(samples) && axis_with(positions); }

  /// Whether the samples and the positions, where it has them, have axes to themselves.
  bool is_simple() const {
    for (int axis = 0; axis < rank(); ++axis) {
      if (!is_plain(axis) && axes[axis].size() > 1) return false;
    }
    return true;
  }

  /// Whether the rows keep this axis.
  bool is_in_rows(int axis) const { return is_plain(axis) || plain_size(axis) > 1; }

  /// Its number in the rows.
  int row_axis(int axis) const {
    int number = 1;
    for (int before = 0; before < axis; ++before) number += is_in_rows(before) ? 1 : 0;
    return number;
  }

  /// The shape of one row.
  std::vector<Index> row_sizes() const {
    std::vector<Index> sizes;
    for (int axis = 0; axis < rank(); ++axis) {
      if (is_in_rows(axis)) sizes.push_back(plain_size(axis));
    }
    return sizes;
  }

  /// With another size for an axis, which must be plain.
  std::optional<PaddedLayout> with_size(int axis, Index size) const {
    if (!is_plain(axis) || size < 1) return {};
    PaddedLayout other = *this;
    other.axes[axis] = plain(size);
    return other;
  }

  /// That of an operand which is broadcast to this one. It has the operand's rank.
  std::optional<PaddedLayout> of_broadcast(const Shape& operand) const {
    PaddedLayout other{{axes.end() - operand.rank(), axes.end()}, length};
    for (int axis = 0; axis < operand.rank(); ++axis) {
      if (operand[axis] == 1) other.axes[axis].clear();
      if (other.is_plain(axis) && operand[axis] == dynamic) return {};
    }
    return other;
  }

  /// The same elements under other sizes. Nothing if those cut through the samples or the positions, or leave it open
  /// which axis has what.
  [[gnu::cold]] std::optional<PaddedLayout> regrouped(const Dims& sizes) const {
    Factors rest;
    for (const Factors& axis : axes) {
      for (const Index factor : axis) {
        if (factor > 0 && !rest.empty() && rest.back() > 0) {
          rest.back() *= factor;
        } else {
          rest.push_back(factor);
        }
      }
    }
    // Static axes take their factors from either end, and leave the rest to the dynamic ones.
    PaddedLayout other{std::vector<Factors>(sizes.rank()), length};
    int first = 0;
    int last = sizes.rank() - 1;
    for (; first <= last && sizes[first].known(); ++first) {
      if (!take(rest, *sizes[first].known(), other.axes[first])) return {};
    }
    std::ranges::reverse(rest);
    for (; last > first && sizes[last].known(); --last) {
      if (!take(rest, *sizes[last].known(), other.axes[last])) return {};
      std::ranges::reverse(other.axes[last]);
    }
    std::ranges::reverse(rest);
    if (first > last) return {};
    if (first == last) {
      other.axes[first] = rest;
      return other;
    }
    return length == dynamic && share_between(rest, sizes, first, last, other) ? std::optional(other) : std::nullopt;
  }

 private:
  /// Moves the first factors of `rest` to `axis`, which are to make up a static size.
  bool take(Factors& rest, Index size, Factors& axis) const {
    while (size != 1) {
      if (rest.empty() || size == 0) return false;
      const Index next = rest.front() == positions ? length : rest.front();
      if (next < 0) return false;
      if (size % next == 0) {
        axis.push_back(rest.front());
        rest.erase(rest.begin());
        size /= next;
      } else if (rest.front() > 0 && next % size == 0) {
        axis.push_back(size);
        rest.front() /= std::exchange(size, 1);
      } else {
        return false;
      }
    }
    return true;
  }

  /// For two dynamic axes, of which one has the samples and the other the positions.
  bool share_between(Factors rest, const Dims& sizes, int first, int last, PaddedLayout& other) const {
    const auto is_free = [](Index factor) { return factor < 0; };
    const auto first_end = std::ranges::find_if(rest, is_free) + 1;
    other.axes[first].assign(rest.begin(), first_end);
    rest.erase(rest.begin(), first_end);
    Index middle = 1;
    for (int axis = first + 1; axis < last; ++axis) {
      if (!sizes[axis].known() || sizes[axis].known() == 0) return false;
      middle = checked_mul(middle, *sizes[axis].known());
    }
    // What lies between the two and is left over goes with the samples, as heads do.
    if (rest.front() > middle && other.axes[first].back() == samples && rest.front() % middle == 0) {
      take(rest, rest.front() / middle, other.axes[first]);
    }
    for (int axis = first + 1; axis < last; ++axis) {
      if (!take(rest, *sizes[axis].known(), other.axes[axis])) return false;
    }
    other.axes[last] = rest;
    return is_free(rest.front());
  }
};

}  // namespace jagrec::detail
