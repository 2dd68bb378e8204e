#pragma once

#include <algorithm>
#include <optional>
#include <utility>
#include <vector>

#include "jagrec/ops/padding.hpp"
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

/// Finds those reads in one op.
class ReadFinder {
 public:
  /// `producer_of` gives a call of no op for an input or a weight.
  ReadFinder(const GraphData& graph, const OpCall& call, FunctionRef<const OpCall&(ValueId)> producer_of)
      : graph_(graph), call_(call), producer_of_(producer_of) {}

  /// `readers` are those of its output, or none if the model returns that.
  [[gnu::cold]] std::vector<PartialRead> find(const std::vector<const OpCall*>& readers) && {
    if (call_.as<UnpadBags>()) add(0, 0, 1, call_.operands[1], {NeedKind::offsets});
    if (const auto* const gather = call_.as<Gather<false>>(); gather != nullptr && from_front(gather->axis) == 1) {
      add(0, 0, 1, call_.operands[1], {NeedKind::positions});
    }
    if (const auto* const select = call_.as<SelectPosition>()) find_fixed(*select);
    if (call_.as<Reshape>()) find_indexed(readers);
    if (call_.function() == ElementwiseFunction::where) {
      find_masked(1, 0, NeedKind::nonzeros);
      find_masked(2, 0, NeedKind::zeros);
    }
    for (Index i = 0; call_.function() == ElementwiseFunction::multiply && i < 2; ++i) {
      if (comes_from_bools(call_.operands[1 - i])) find_masked(i, 1 - i, NeedKind::nonzeros);
    }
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

  bool comes_from_bools(ValueId value) const {
    const OpCall& call = producer_of_(value);
    if (graph_.types[value].dtype == DType::boolean) return true;
    return (call.as<Cast>() || call.as<Reshape>() || call.as<PermuteAxes>()) && comes_from_bools(call.operands[0]);
  }

  /// The mask has two axes, of which the first that is dynamic has the samples.
  void find_masked(Index operand, Index mask, NeedKind kind) {
    const Shape shape = shape_of(mask);
    std::vector<int> axes;
    for (int axis = 0; axis < shape.rank(); ++axis) {
      if (shape[axis] != 1) axes.push_back(axis);
    }
    if (axes.size() != 2) return;
    if (shape[axes[0]] != dynamic) std::swap(axes[0], axes[1]);
    const int shift = shape_of(operand).rank() - shape.rank();
    add(operand, axes[0] + shift, axes[1] + shift, call_.operands[mask], {kind, {axes[0], axes[1]}});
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

  const GraphData& graph_;
  const OpCall& call_;
  FunctionRef<const OpCall&(ValueId)> producer_of_;
  std::vector<PartialRead> reads_;
};

}  // namespace jagrec::detail
