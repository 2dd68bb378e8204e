#pragma once

#include <algorithm>
#include <optional>
#include <vector>

#include "jagrec/passes/serving/padded_layout.hpp"
#include "jagrec/passes/serving/sample_axis.hpp"

namespace jagrec::detail {

/// How one op runs on the rows that are kept of its padded operands.
struct OpOnRows {
  /// For each of the operands that it then has, the layout of one that it takes rows of.
  std::vector<std::optional<PaddedLayout>> operands;
  Attribute attributes;
};

/// Follows a layout back from an op's output to its operands. An op that it does not know stays padded.
class LayoutFollower {
 public:
  LayoutFollower(const GraphData& graph, const OpCall& call, const PaddedLayout& output)
      : graph_(graph), call_(call), output_(output), last_(output.rank() - 1) {
    result_.attributes = call.attributes;
    result_.operands.resize(first_size_operand(call.instance).value_or(call.operands.size()));
  }

  [[gnu::cold]] std::optional<OpOnRows> follow() && {
    const bool is_known = call_.outputs.size() == 1 && output_.row_sizes().size() < Shape::rank_limit && follow_op();
    return is_known ? std::optional(std::move(result_)) : std::nullopt;
  }

 private:
  bool follow_op() {
    const Index all = std::ssize(result_.operands);
    if (call_.function() || call_.as<Cast>() || call_.as<Detach>()) return broadcasts(0, all);
    if (call_.as<LinearOp>() || call_.as<QuantizedLinear>()) return differ_along(last_, 0, 1);
    if (const auto* const layer = call_.as<PackedLinear>()) {
      return broadcasts(PackedLinear::first_extra, layer->first_source()) &&
             differ_along(last_, layer->first_source(), all);
    }
    if (as_column_plan(call_.instance) != nullptr)
      return output_.row_sizes().size() == 1 && differ_along(last_, 0, all);
    if (call_.as<Reshape>()) return set(0, output_.regrouped(graph_.sizes_of(call_.operands[0])));
    if (const auto* const permutation = call_.as<PermuteAxes>()) return permutes(*permutation);
    if (const auto* const attention = call_.as<Attention>()) return attends(*attention);
    if (call_.as<Norm<true>>() || call_.as<Norm<false>>()) {
      for (int axis = own_axis(); axis <= last_; ++axis) {
        if (!output_.is_plain(axis)) return false;
      }
      return works_along(1);
    }
    if (call_.as<SoftmaxOp<false>>() || call_.as<SoftmaxOp<true>>() || call_.as<ConcatAxis>()) return works_along(all);
    // The rest may take their positions from sizes.
    if (call_.operands.size() != 1 || reads_own_sizes()) return false;
    if (call_.as<SliceAxis>()) return works_along(1);
    if (call_.as<SelectPosition>()) return removes({own_axis()}, false, "axis");
    if (call_.as<Reduce<Reducer::sum>>() || call_.as<Reduce<Reducer::mean>>()) {
      const auto over = from_attribute<ReduceAxes>(call_.attributes);
      return !over.axes.empty() && removes(over.axes, over.keepdim, "axes");
    }
    return false;
  }

  const Shape& shape_of(Index operand) const { return graph_.types[call_.operands[operand]].shape; }
  int own_axis() const {
    return axis_from_front({}, from_attribute<int>(call_.attributes["axis"]), shape_of(0).rank());
  }

  bool reads_own_sizes() const {
    if (const auto* const slice = call_.as<SliceAxis>())
      return !slice->start.known() || !slice->end.value_or(0).known();
    return call_.as<SelectPosition>() != nullptr && !call_.as<SelectPosition>()->position.known();
  }

  bool set(Index operand, std::optional<PaddedLayout> layout) {
    result_.operands[operand] = std::move(layout);
    return result_.operands[operand] && result_.operands[operand]->row_sizes().size() < Shape::rank_limit;
  }

  bool broadcasts(Index first, Index end) {
    for (Index i = first; i < end; ++i) {
      if (!set(i, output_.of_broadcast(shape_of(i)))) return false;
    }
    return true;
  }

  bool differ_along(int axis, Index first, Index end) {
    for (Index i = first; i < end; ++i) {
      if (!set(i, output_.with_size(axis, shape_of(i)[axis]))) return false;
    }
    return true;
  }

  /// For an op whose attribute `axis` is of its first so many operands.
  bool works_along(Index operands) {
    result_.attributes = with_field(call_.attributes, "axis", to_attribute(output_.row_axis(own_axis())));
    return differ_along(own_axis(), 0, operands);
  }

  bool removes(std::vector<int> axes, bool keeps_them, const std::string& field) {
    for (int& axis : axes) axis = axis_from_front({}, axis, shape_of(0).rank());
    std::ranges::sort(axes);
    PaddedLayout layout = output_;
    for (const int axis : axes) {
      if (shape_of(0)[axis] < 1) return false;
      if (!keeps_them) layout.axes.emplace(layout.axes.begin() + axis);
      layout.axes[axis] = PaddedLayout::plain(shape_of(0)[axis]);
    }
    for (int& axis : axes) axis = layout.row_axis(axis);
    result_.attributes =
        with_field(call_.attributes, field, field == "axis" ? to_attribute(axes.front()) : to_attribute(axes));
    return set(0, layout);
  }

  bool permutes(const PermuteAxes& op) {
    PaddedLayout layout = output_;
    for (int axis = 0; axis <= last_; ++axis) layout.axes[op.source_of(axis)] = output_.axes[axis];
    PermuteAxes of_rows{{0}};
    for (int axis = 0; axis <= last_; ++axis) {
      if (output_.is_in_rows(axis)) of_rows.axes.push_back(layout.row_axis(op.source_of(axis)));
    }
    result_.attributes = to_attribute(of_rows);
    return set(0, layout);
  }

  /// Self-attention along the positions, in which a query need not see them all. Its first axis has the samples, and
  /// the leading axes' other factors are the heads.
  bool attends(const Attention& op) {
    using Slot = AttentionSlot;
    const auto has = [&](Index slot) {
      return call_.operands[slot] != no_value && graph_.types[call_.operands[slot]].present();
    };
    if (has(Slot::query_offsets) || !has(Slot::value) || op.window) return false;
    if (!op.is_causal && !has(Slot::first_mask)) return false;
    if (last_ < 2 || output_.axes[0].empty() || output_.axes[0].front() != PaddedLayout::samples) return false;
    if (output_.axes[last_ - 1] != PaddedLayout::Factors{PaddedLayout::positions}) return false;
    const Dim length = graph_.sizes_of(call_.operands[Slot::query])[shape_of(Slot::query).rank() - 2];
    for (Index i = Slot::query; i < Slot::first_mask + Slot::mask_count; ++i) {
      if (!has(i)) continue;
      const Shape& shape = shape_of(i);
      const bool is_mask = i >= Slot::first_mask;
      // Each has all of the leading axes, or a mask only the samples', or none.
      Index heads = 1;
      Index own_heads = 1;
      for (int axis = 0; axis < last_ - 1; ++axis) {
        const int own = axis + shape.rank() - output_.rank();
        const bool is_broadcast = own < 0 || shape[own] == 1;
        if (axis == 0 ? is_broadcast && !is_mask : !is_broadcast && shape[own] == dynamic) return false;
        heads *= output_.plain_size(axis);
        own_heads *= is_broadcast ? 1 : output_.plain_size(axis);
      }
      if (own_heads != heads && (own_heads != 1 || !is_mask)) return false;
      if (is_mask) continue;
      if (!is_same_size(graph_.sizes_of(call_.operands[i])[last_ - 1], length) || !differ_along(last_, i, i + 1))
        return false;
    }
    return true;
  }

  const GraphData& graph_;
  const OpCall& call_;
  const PaddedLayout& output_;
  int last_;
  OpOnRows result_;
};

}  // namespace jagrec::detail
