#pragma once

#include <algorithm>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "jagrec/ops/lookup.hpp"
#include "jagrec/passes/serving/sample_axis.hpp"

namespace jagrec::detail {

/// A value that a Spread makes, which is computed only if something comes to need it whole.
struct SpreadValue {
  Spread op{};
  ValueId compact = no_value;
  ValueId index = no_value;

  SampleAxis samples() const { return {op.axis, op.span}; }
};

/// The rules that put off each Spread for as long as they can, so that what comes before it runs on fewer rows.
class SpreadRules {
 public:
  explicit SpreadRules(GraphEditor& editor) : editor_(editor) {}

  /// Nothing for any other value, and for a Spread that was made for one reader to broadcast.
  std::optional<SpreadValue> spread_of(ValueId value) const {
    const OpCall& call = editor_.producer(value);
    if (call.as<Spread>() == nullptr || call.operands.size() > 2) return std::nullopt;
    return SpreadValue{*call.as<Spread>(), call.operands[0], call.operands[1]};
  }

  /// An axis of a value, as a size that does not make a Spread run, nor what joins one to other columns.
  Dim size_without_spreads(ValueId value, int axis) const {
    if (const Index known = editor_.shape(value)[axis]; known != dynamic) return known;
    for (;; value = editor_.producer(value).operands[0]) {
      const std::optional<SpreadValue> spread = spread_of(value);
      if (spread && spread->op.axis == axis) return size_without_spreads(spread->index, 0) * spread->op.span;
      if (!spread && as_column_plan(editor_.producer(value).instance) == nullptr) return size_of_value(value, axis);
    }
  }

  /// Makes a Spread of each axis that an Expand stretches from 1, with the first axis outermost.
  [[gnu::cold]] bool split_expand(const OpCall& call) {
    const auto* const expand = call.as<Expand>();
    if (expand == nullptr) return false;
    ValueId x = call.operands[0];
    const int added = expand->shape.rank() - editor_.rank(x);
    const Dims from = editor_.sizes(x);
    const Dims to = editor_.sizes(call.outputs[0]);
    // Whether an axis of a dynamic size is stretched is known only in a run, so it keeps its Expand.
    Expand rest;
    std::vector<int> stretched;
    bool is_rest_needed = added > 0;
    for (int axis = 0; axis < to.rank(); ++axis) {
      const Dim own = axis < added ? 1 : from[axis - added];
      const bool stretches = own.known() == 1 && to[axis].known() != 1;
      if (stretches) stretched.push_back(axis);
      const bool stays = stretches || is_same_size(own, to[axis]);
      rest.shape.push_back(axis < added ? Dim(1) : stays ? Dim(dynamic) : expand->shape[axis]);
      is_rest_needed = is_rest_needed || !stays;
    }
    if (stretched.empty()) return false;
    if (is_rest_needed) {
      std::vector<ValueId> operands{x};
      for (int axis = 0; axis < to.rank(); ++axis)
        rest.shape[axis] = bind_size(of_values(rest.shape[axis], call), operands);
      x = editor_.emit(rest, std::move(operands));
    }
    for (auto axis = stretched.rbegin(); axis != stretched.rend(); ++axis) {
      x = editor_.emit(Spread{*axis, 1, true}, {x, counter(of_values(expand->shape[*axis], call))});
    }
    editor_.replace(call.outputs[0], x);
    return true;
  }

  /// Runs an op before the Spread that makes its operands, if it treats each sample by itself.
  [[gnu::cold]] bool run_before_spread(const OpCall& call) {
    const Index data = first_size_operand(call.instance).value_or(std::ssize(call.operands));
    std::vector<std::optional<SpreadValue>> spreads(call.operands.size());
    for (Index i = 0; i < data; ++i) spreads[i] = spread_of(call.operands[i]);
    for (const bool repeats : {false, true}) {
      // Of two that repeat, either may be the outer.
      if (repeats && call.as<Spread>() != nullptr) break;
      for (const std::optional<SpreadValue>& lead : spreads) {
        if (!lead || lead->op.repeats != repeats) continue;
        if ((!repeats && run_before(call, spreads, *lead, true)) || run_before(call, spreads, *lead, false))
          return true;
        break;
      }
    }
    return false;
  }

  /// For the lookup of `embedding`, which has a bag for each id.
  [[gnu::cold]] void look_up_before_spread(const OpCall& call) {
    const ValueId ids = call.operands[JaggedSlot::values];
    const ValueId offsets = call.operands[JaggedSlot::offsets];
    const std::vector<LookupInput>& batches = call.as<EmbeddingBagLookup>()->inputs();
    const std::optional<SpreadValue> spread = spread_of(ids);
    if (!spread || batches.size() != 1 || batches[0].keys.size() != 1 || !editor_.producer(offsets).as<Arange>())
      return;
    if (editor_.type(call.operands[JaggedSlot::weights]).present() ||
        editor_.type(call.operands[JaggedSlot::strides]).present())
      return;
    if (!is_same_size(editor_.sizes(offsets)[0], editor_.sizes(ids)[0] + 1)) return;
    Node compact{call.op, call.attributes, call.operands};
    compact.operands[JaggedSlot::values] = spread->compact;
    compact.operands[JaggedSlot::offsets] = editor_.add(Arange{size_of_value(0, 0) + 1}, {spread->compact});
    const std::vector<ValueId>& outputs = editor_.add(std::move(compact)).outputs;
    for (std::size_t i = 0; i < outputs.size(); ++i) {
      editor_.replace(call.outputs[i], editor_.add(spread->op, {outputs[i], spread->index}));
    }
  }

  /// What an op may read in place of `value`, if it broadcasts that against `others`: no copy of what they stretch
  /// anyway. The `kept` last axes stay whole.
  [[gnu::cold]] ValueId for_broadcast(ValueId value, std::span<const ValueId> others, int kept = 0) {
    const std::optional<SpreadValue> spread = spread_of(value);
    if (!spread) return value;
    const ValueId x = for_broadcast(spread->compact, others, kept);
    const int back = editor_.rank(value) - spread->op.axis;
    for (const ValueId other : others) {
      const ValueId like = spread->op.span == 1 && back > kept ? whole_along(other, back) : no_value;
      if (like == no_value) continue;
      const bool is_sure = is_same_size(editor_.sizes(other).end()[-back], editor_.sizes(value).end()[-back]);
      return spread->op.repeats && is_sure ? x : editor_.add(spread->op, {x, spread->index, like});
    }
    return x == spread->compact ? value : editor_.add(spread->op, {x, spread->index});
  }

 private:
  /// A size among a node's attributes, with values in place of its operands.
  Dim of_values(const Dim& size, const OpCall& call) const {
    return substitute(
        size, [&](const Symbol& symbol) { return size_without_spreads(call.operands[symbol.source], symbol.axis); });
  }

  /// A vector of this length. Equal lengths share one, by which their Spreads are known to be alike.
  ValueId counter(const Dim& length) {
    for (const auto& [known, value] : counters_) {
      if (is_same_size(known, length)) return value;
    }
    std::vector<ValueId> operands;
    const Arange op{bind_size(length, operands)};
    return counters_.emplace_back(length, editor_.add(op, std::move(operands))).second;
  }

  /// A value with the size that `value` has along an axis, counted from the end, unless that is 1 or comes from a
  /// Spread.
  ValueId whole_along(ValueId value, int back) const {
    if (editor_.rank(value) < back || editor_.shape(value).end()[-back] == 1) return no_value;
    for (std::optional<SpreadValue> spread; (spread = spread_of(value)); value = spread->compact) {
      if (editor_.rank(value) - spread->op.axis == back) return no_value;
    }
    return value;
  }

  /// With `takes_repeats`, an operand that is the same for every sample counts as each user's.
  [[gnu::cold]] bool run_before(const OpCall& call, std::span<const std::optional<SpreadValue>> spreads,
                                const SpreadValue& lead, bool takes_repeats) {
    std::vector<MaybeSamples> given(spreads.size());
    for (std::size_t i = 0; i < spreads.size(); ++i) {
      if (!spreads[i]) continue;
      const bool is_for_all = takes_repeats && spreads[i]->op.repeats && editor_.shape(spreads[i]->index)[0] == dynamic;
      if (spreads[i]->index == lead.index || is_for_all) given[i] = spreads[i]->samples();
    }
    const MaybeSamples samples =
        SampleFollower(editor_.graph(), call.instance, call.operands, call.outputs[0], given).follow();
    if (!samples) return false;

    Node compact{call.op, call.attributes, call.operands};
    if (const auto* const reshape = call.as<Reshape>()) {
      Reshape own = *reshape;
      own.shape[samples->axis] = size_of_value(0, lead.op.axis) / lead.op.span * samples->span;
      compact.attributes = to_attribute(own);
    } else if (const auto* const expand = call.as<Expand>()) {
      // One repeat may itself be stretched.
      const Dim before = editor_.sizes(call.operands[0])[lead.op.axis];
      if (lead.op.repeats && !is_same_size(before, editor_.sizes(call.outputs[0])[samples->axis])) return false;
      Expand own = *expand;
      own.shape[samples->axis] = dynamic;
      compact.attributes = to_attribute(own);
    }
    for (std::size_t i = 0; i < spreads.size(); ++i) {
      if (!given[i]) continue;
      compact.operands[i] = spreads[i]->compact;
      if (spreads[i]->index == lead.index) continue;
      const ValueId users = counter(size_without_spreads(lead.compact, lead.op.axis) / lead.op.span);
      compact.operands[i] = editor_.add(spreads[i]->op, {spreads[i]->compact, users});
    }
    drop_unread_sizes(call, compact);
    const std::vector<ValueId> outputs = editor_.emit(std::move(compact));
    for (std::size_t i = 0; i < outputs.size(); ++i) {
      const Spread spread{samples->axis, samples->span, lead.op.repeats};
      editor_.replace(call.outputs[i], editor_.emit(spread, {outputs[i], lead.index}));
    }
    return true;
  }

  /// What runs once must not wait for what gave it the number of samples.
  void drop_unread_sizes(const OpCall& call, Node& compact) const {
    if (call.as<Reshape>() == nullptr && call.as<Expand>() == nullptr) return;
    std::vector<ValueId> operands{compact.operands[0]};
    auto sizes = from_attribute<Dims>(compact.attributes["shape"]);
    for (int axis = 0; axis < sizes.rank(); ++axis) {
      const auto to_value = [&](const Symbol& symbol) {
        // The operand has become another, in which only the samples' axis has changed.
        return size_without_spreads(compact.operands[symbol.source], symbol.axis);
      };
      sizes[axis] = bind_size(substitute(sizes[axis], to_value), operands);
    }
    compact.attributes = with_field(compact.attributes, "shape", to_attribute(sizes));
    compact.operands = std::move(operands);
  }

  GraphEditor& editor_;
  std::vector<std::pair<Dim, ValueId>> counters_;
};

}  // namespace jagrec::detail
