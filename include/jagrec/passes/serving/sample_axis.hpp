#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "jagrec/ops/attention_op.hpp"
#include "jagrec/ops/cast.hpp"
#include "jagrec/ops/concat.hpp"
#include "jagrec/ops/gather.hpp"
#include "jagrec/ops/interaction.hpp"
#include "jagrec/ops/linear.hpp"
#include "jagrec/ops/normalize.hpp"
#include "jagrec/ops/packed_linear.hpp"
#include "jagrec/ops/pair_dots.hpp"
#include "jagrec/ops/quantized_linear.hpp"
#include "jagrec/ops/reduce.hpp"
#include "jagrec/ops/regroup.hpp"
#include "jagrec/ops/search.hpp"
#include "jagrec/ops/spread.hpp"
#include "jagrec/passes/serving/editor.hpp"

// Which ops treat each sample by itself. Such an op gives the same for a sample whichever others it runs with, so it
// can run once for a user, or a tile at a time.
namespace jagrec::detail {

/// Where a tensor has its samples: `span` slices for each, one sample after another.
struct SampleAxis {
  int axis = 0;
  Index span = 1;

  bool operator==(const SampleAxis&) const = default;
};

using MaybeSamples = std::optional<SampleAxis>;

/// Null unless the op only moves the columns of matrices.
inline const ColumnPlan* as_column_plan(const AnyOp& op) {
  const GatherColumns* moves = as<Regroup>(op);
  if (moves != nullptr && as<Regroup>(op)->attributes().dtype) return nullptr;
  if (moves == nullptr) moves = as<Concat>(op);
  if (moves == nullptr) moves = as<SliceColumns>(op);
  if (moves == nullptr) moves = as<JoinColumns>(op);
  return moves != nullptr && moves->plan().axis == 1 ? &moves->plan() : nullptr;
}

/// For an op that takes sizes, the first operand of which it reads only the shape.
inline std::optional<Index> first_size_operand(const AnyOp& op) {
  if (as<SizeScalar>(op) || as<Arange>(op)) return 0;
  if (as<Reshape>(op) || as<Expand>(op) || as<SliceAxis>(op) || as<SelectPosition>(op) || as<TopIndices>(op)) return 1;
  return std::nullopt;
}

/// Follows the samples through one call of an op.
class SampleFollower {
 public:
  /// `given` says where each operand has them, if it has any.
  SampleFollower(const GraphData& graph, const AnyOp& op, std::span<const ValueId> operands, ValueId output,
                 std::span<const MaybeSamples> given)
      : graph_(graph), op_(op), operands_(operands), output_(output), given_(given) {}

  /// Where the outputs have them. Nothing if the op mixes samples, or is not known. The sizes that an op takes are the
  /// caller's to check.
  [[gnu::cold]] MaybeSamples follow() const {
    const int rank = graph_.types[output_].shape.rank();
    const auto avoiding = [&](const MaybeSamples& samples, int axis) {
      return samples && samples->axis != axis_from_front({}, axis, rank) ? samples : std::nullopt;
    };
    const Index all = std::ssize(operands_);
    if (as_elementwise(op_) != nullptr) return aligned(0, all, all);
    if (as<Cast>(op_) || as<Detach>(op_)) return given_[0];
    if (as_column_plan(op_) != nullptr || as<Interaction>(op_)) return avoiding(aligned(0, 0, all), 1);
    if (const auto* dots = as<PairDots>(op_))
      return avoiding(aligned(0, dots->attributes().broadcasts ? all : 0, all), 1);
    if (as<Dot>(op_)) return given_[0] == given_[1] && given_[0] && given_[0]->axis == 0 ? given_[0] : std::nullopt;
    if (const auto* layer = as<PackedLinear>(op_)) {
      return avoiding(aligned(PackedLinear::first_extra, layer->first_source(), all), -1);
    }
    if (const auto* product = as<MatMul>(op_)) {
      const MaybeSamples samples = aligned(0, 2, 2);
      if (samples && samples->axis < rank - 2) return samples;
      const bool is_by_rows = !product->transpose_left && !given_[1] && given_[0] && given_[0]->axis == rank_of(0) - 2;
      return is_by_rows ? MaybeSamples({rank - 2, given_[0]->span}) : std::nullopt;
    }
    if (as<Attention>(op_) && operands_[AttentionSlot::query_offsets] == no_value) {
      const MaybeSamples samples = aligned(0, all, all);
      return samples && samples->axis < rank - 2 ? samples : std::nullopt;
    }
    if (const auto* concat = as<ConcatAxis>(op_)) return avoiding(aligned(0, 0, all), concat->axis);
    if (const auto* gather = as<Gather<false>>(op_)) return avoiding(aligned(0, 0, all), gather->axis);
    if (const auto* gather = as<Gather<true>>(op_)) return through_index_select(gather->axis);
    if (as<SearchSorted>(op_)) return rank_of(0) == 1 && !given_[0] ? given_[1] : std::nullopt;

    // The rest have samples in their first operand alone.
    const auto others = given_.first(first_size_operand(op_).value_or(all));
    if (others.empty() || !given_[0] || std::ranges::count(others, MaybeSamples()) + 1 < std::ssize(others)) return {};
    const SampleAxis own = *given_[0];
    if (as<LinearOp>(op_) || as<QuantizedLinear>(op_)) return avoiding(own, -1);
    if (const auto* softmax = as<SoftmaxOp<false>>(op_)) return avoiding(own, softmax->axis);
    if (const auto* softmax = as<SoftmaxOp<true>>(op_)) return avoiding(own, softmax->axis);
    if (const auto* sums = as<CumulativeSum>(op_)) return avoiding(own, sums->axis);
    if (const auto* top = as<TopIndices>(op_)) return avoiding(own, top->axis);
    if (const auto* slice = as<SliceAxis>(op_)) return avoiding(own, slice->axis);
    if (const auto* spread = as<Spread>(op_)) return avoiding(own, spread->axis);
    if (const auto* norm = as<Norm<true>>(op_)) return before(own, norm->axis);
    if (const auto* norm = as<Norm<false>>(op_)) return before(own, norm->axis);
    if (const auto* select = as<SelectPosition>(op_)) return without(own, {{select->axis}, false});
    if (const auto* sum = as<Reduce<Reducer::sum>>(op_)) return without(own, sum->attributes());
    if (const auto* mean = as<Reduce<Reducer::mean>>(op_)) return without(own, mean->attributes());
    if (const auto* max = as<Reduce<Reducer::max>>(op_)) return without(own, max->attributes());
    if (const auto* min = as<Reduce<Reducer::min>>(op_)) return without(own, min->attributes());
    if (as<Expand>(op_)) return SampleAxis{own.axis + rank - rank_of(0), own.span};
    if (as<Reshape>(op_)) return through_reshape(own);
    for (int axis = 0; as<PermuteAxes>(op_) != nullptr && axis < rank; ++axis) {
      if (as<PermuteAxes>(op_)->source_of(axis) == own.axis) return SampleAxis{axis, own.span};
    }
    return std::nullopt;
  }

 private:
  int rank_of(Index operand) const { return graph_.types[operands_[operand]].shape.rank(); }

  /// For the operands [first, end), which line up at their last axes. Those before `end_of_broadcast` may do without
  /// samples if they broadcast along that axis.
  MaybeSamples aligned(Index first, Index end_of_broadcast, Index end) const {
    const int rank = graph_.types[output_].shape.rank();
    MaybeSamples found;
    for (Index i = first; i < end; ++i) {
      if (!given_[i]) continue;
      const SampleAxis own{given_[i]->axis + rank - rank_of(i), given_[i]->span};
      if (found.value_or(own) != own) return std::nullopt;
      found = own;
    }
    for (Index i = first; found && i < end; ++i) {
      if (operands_[i] == no_value) continue;
      const int axis = found->axis - (rank - rank_of(i));
      const bool is_broadcast = i < end_of_broadcast && (axis < 0 || graph_.types[operands_[i]].shape[axis] == 1);
      if (!given_[i] && !is_broadcast) return std::nullopt;
    }
    return found;
  }

  MaybeSamples before(const SampleAxis& own, int axis) const {
    return own.axis < axis_from_front({}, axis, rank_of(0)) ? MaybeSamples(own) : std::nullopt;
  }

  MaybeSamples without(const SampleAxis& own, const ReduceAxes& reduced) const {
    if (reduced.axes.empty()) return std::nullopt;
    SampleAxis result = own;
    for (const int given : reduced.axes) {
      const int axis = axis_from_front({}, given, rank_of(0));
      if (axis == own.axis) return std::nullopt;
      if (axis < own.axis && !reduced.keepdim) --result.axis;
    }
    return result;
  }

  MaybeSamples through_index_select(int given_axis) const {
    const int axis = axis_from_front({}, given_axis, rank_of(0));
    if (given_[1]) return given_[0] ? std::nullopt : MaybeSamples({axis + given_[1]->axis, given_[1]->span});
    if (!given_[0] || given_[0]->axis == axis) return std::nullopt;
    return SampleAxis{given_[0]->axis + (axis < given_[0]->axis ? rank_of(1) - 1 : 0), given_[0]->span};
  }

  /// The axes before the samples must keep their product, and each sample must fill whole slices.
  MaybeSamples through_reshape(const SampleAxis& own) const {
    const Dims from = graph_.sizes_of(operands_[0]);
    const Dims to = graph_.sizes_of(output_);
    const auto product = [](const Dims& sizes, int first, int end) {
      Dim all = 1;
      for (int axis = first; axis < end; ++axis) all = all * sizes[axis];
      return all;
    };
    const Dim per_sample = product(from, own.axis + 1, from.rank()) * own.span;
    for (int axis = 0; axis < to.rank(); ++axis) {
      if (to[axis].known() == 1 || !is_same_size(product(from, 0, own.axis), product(to, 0, axis))) continue;
      const Dim per_slice = product(to, axis + 1, to.rank());
      if (per_slice.known() == 0 || per_sample.known() == 0) return std::nullopt;
      if (per_sample.known() && per_slice.known() && *per_sample.known() % *per_slice.known() != 0) return std::nullopt;
      const std::optional<Index> span = (per_sample / per_slice).known();
      if (span != own.span && is_same_size(to[axis], from[own.axis])) return std::nullopt;  // Only no samples fit.
      return span ? MaybeSamples({axis, *span}) : std::nullopt;
    }
    return std::nullopt;
  }

  const GraphData& graph_;
  const AnyOp& op_;
  std::span<const ValueId> operands_;
  ValueId output_;
  std::span<const MaybeSamples> given_;
};

}  // namespace jagrec::detail
