#pragma once

#include <algorithm>
#include <optional>
#include <utility>
#include <vector>

#include "jagrec/ops/padding.hpp"
#include "jagrec/ops/spread.hpp"
#include "jagrec/passes/serving/padded_layout.hpp"
#include "jagrec/passes/serving/sample_axis.hpp"

namespace jagrec::detail {

/// A read of a padded operand that only some of its first positions matter to.
struct PartialRead {
  Index operand;
  PaddedLayout layout;
  /// The values that say which. With none, it is the first `least`.
  std::vector<std::pair<ValueId, RowNeed>> needs{};
  Index least = 0;
};

/// What is known of a graph's values and nodes while its reads are found, from the last node back.
struct ReadContext {
  const GraphData& graph;
  /// It gives a call of no op for an input or a weight.
  FunctionRef<const OpCall&(ValueId)> producer_of;
  /// For each value, whether it may be a mask of padding: no layer has gone into it.
  const std::vector<bool>& may_mask;
  const std::vector<bool>& is_tested_for_nan;
};

/// Finds those reads in one op.
class ReadFinder {
 public:
  ReadFinder(const ReadContext& context, const OpCall& call) : context_(context), graph_(context.graph), call_(call) {}

  /// `readers` are those of its output, or none if the model returns that. `later` are their reads, if all are partial.
  [[gnu::cold]] std::vector<PartialRead> find(const std::vector<const OpCall*>& readers,
                                              const std::vector<PartialRead>& later) && {
    if (call_.as<UnpadBags>()) add(0, 0, 1, call_.operands[1], {NeedKind::offsets});
    if (const auto* const gather = call_.as<Gather<false>>(); gather != nullptr && from_front(gather->axis) == 1) {
      add(0, 0, 1, call_.operands[1], {NeedKind::positions});
    }
    if (const auto* const select = call_.as<SelectPosition>()) find_fixed(*select);
    if (const auto* const slice = call_.as<SliceAxis>()) find_sliced(*slice, later);
    if (call_.as<Reshape>()) find_indexed(readers);
    if (call_.function() == ElementwiseFunction::where) {
      find_masked(1, 0, NeedKind::nonzeros);
      find_masked(2, 0, NeedKind::zeros);
    }
    // NaN times 0 is NaN.
    if (!context_.is_tested_for_nan[call_.outputs[0]]) find_weighted();
    if (call_.as<Attention>() && call_.operands[AttentionSlot::query_offsets] == no_value) find_keys();
    return std::move(reads_);
  }

 private:
  Shape shape_of(Index operand) const {
    return call_.operands[operand] == no_value ? Shape{} : graph_.types[call_.operands[operand]].shape;
  }
  int from_front(int axis) const { return axis_from_front({}, axis, shape_of(0).rank()); }

  /// Null if the operand has no such layout.
  PartialRead* add(Index operand, int sample_axis, int position_axis, ValueId source = no_value,
                   const RowNeed& need = {}) {
    const auto layout = PaddedLayout::of(shape_of(operand), sample_axis, position_axis);
    if (!layout) return nullptr;
    reads_.push_back({operand, *layout});
    if (source != no_value) reads_.back().needs.emplace_back(source, need);
    return &reads_.back();
  }

  /// `x[:, 0]`.
  void find_fixed(const SelectPosition& op) {
    const Index position = op.position.known().value_or(-1);
    const int axis = from_front(op.axis);
    if (position < 0 || position > max_elements || axis > 1) return;
    if (PartialRead* const read = add(0, 1 - axis, axis)) read->least = position + 1;
  }

  /// `x[arange(B), last]`, which takes rows of the flattened samples and positions.
  void find_indexed(const std::vector<const OpCall*>& readers) {
    const Shape from = shape_of(0);
    const Shape& to = graph_.types[call_.outputs[0]].shape;
    if (readers.empty() || from.rank() != to.rank() + 1 || to.rank() == 0 ||
        !std::equal(to.begin() + 1, to.end(), from.begin() + 2))
      return;
    for (const OpCall* const reader : readers) {
      const auto* const gather = reader->as<Gather<true>>();
      if (gather == nullptr || gather->axis != 0 || reader->operands[1] == call_.outputs[0]) return;
    }
    if (PartialRead* const read = add(0, 0, 1)) {
      for (const OpCall* const reader : readers)
        read->needs.emplace_back(reader->operands[1], RowNeed{NeedKind::flat_positions});
    }
  }

  /// `x[:, :3]`, and `x[:, :-1]` if that is read in part.
  void find_sliced(const SliceAxis& op, const std::vector<PartialRead>& later) {
    const Index end = op.end ? op.end->known().value_or(-1) : -1;
    // A mask might be broadcast over a slice of one sample, which `gather` does not allow.
    const auto fits = [&](const auto& need) {
      return from_front(op.axis) == 0 ? need.second.kind == NeedKind::positions
                                      : need.second.kind != NeedKind::flat_positions;
    };
    const auto counts_from_start = [&](const PartialRead& read) {
      return read.layout.place().sample_axis == 0 && read.layout.place().position_axis == 1 &&
             std::ranges::all_of(read.needs, fits);
    };
    const bool passes_on =
        op.start.known() == 0 && op.step == 1 && !later.empty() && std::ranges::all_of(later, counts_from_start);
    PartialRead* const read = passes_on || (from_front(op.axis) == 1 && end >= 0) ? add(0, 0, 1) : nullptr;
    if (read == nullptr) return;
    read->least = passes_on ? 0 : end;
    for (std::size_t i = 0; passes_on && i < later.size(); ++i) {
      read->needs.insert(read->needs.end(), later[i].needs.begin(), later[i].needs.end());
      read->least = std::max(read->least, later[i].least);
    }
  }

  /// `x * weights[..., None]` and `weights[:, None] @ x`, to which a position does not matter where its weight is 0.
  void find_weighted() {
    const auto may_mask = [&](Index operand) { return context_.may_mask[call_.operands[operand]]; };
    for (Index i = 0; call_.function() == ElementwiseFunction::multiply && i < 2; ++i) {
      if (may_mask(1 - i)) find_masked(i, 1 - i, NeedKind::nonzeros);
    }
    const auto* const product = call_.as<MatMul>();
    if (product == nullptr || product->transpose_left || product->transpose_right || !may_mask(0)) return;
    if (shape_of(0).rank() == 3 && shape_of(0)[1] == 1 && shape_of(1).rank() == 3)
      add(1, 0, 1, call_.operands[0], {NeedKind::nonzeros, {0, 2}});
  }

  /// A mask as it was before any `expand`. It has the same zeros, and the same rank.
  ValueId unexpanded(ValueId mask) const {
    const OpCall& call = context_.producer_of(mask);
    if (call.operands.empty() || call.operands[0] == no_value) return mask;
    const TensorType& from = graph_.types[call.operands[0]];
    const TensorType& to = graph_.types[mask];
    const auto* const spread = call.as<Spread>();
    const bool repeats = call.as<Expand>() != nullptr || (spread != nullptr && from.shape[spread->axis] == 1);
    const bool widens = call.as<Cast>() != nullptr && !is_floating(from.dtype) && is_floating(to.dtype);
    return (repeats || widens) && from.shape.rank() == to.shape.rank() ? unexpanded(call.operands[0]) : mask;
  }

  /// The mask has two axes, of which the first that is dynamic has the samples.
  void find_masked(Index operand, Index mask, NeedKind kind) {
    const ValueId source = unexpanded(call_.operands[mask]);
    const Shape& shape = graph_.types[source].shape;
    std::vector<int> axes;
    for (int axis = 0; axis < shape.rank(); ++axis) {
      if (shape[axis] != 1) axes.push_back(axis);
    }
    if (axes.size() != 2) return;
    if (shape[axes[0]] != dynamic) std::swap(axes[0], axes[1]);
    const int shift = shape_of(operand).rank() - shape.rank();
    add(operand, axes[0] + shift, axes[1] + shift, source, {kind, {axes[0], axes[1]}});
  }

  /// The keys and values of an attention by other queries, such as a target's.
  void find_keys() {
    for (Index mask = AttentionSlot::first_mask; mask < AttentionSlot::query_offsets; ++mask) {
      const Shape shape = shape_of(mask);
      if (shape.rank() < 3 || shape[0] != dynamic || shape.end()[-2] != 1) continue;
      for (const Index operand : {AttentionSlot::key, AttentionSlot::value}) {
        if (shape_of(operand).rank() != shape.rank()) continue;
        add(operand, 0, shape.rank() - 2, call_.operands[mask], {NeedKind::keys, {0, shape.rank() - 1}});
      }
      return;
    }
  }

  const ReadContext& context_;
  const GraphData& graph_;
  const OpCall& call_;
  std::vector<PartialRead> reads_;
};

}  // namespace jagrec::detail
