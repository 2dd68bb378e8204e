#pragma once

#include <algorithm>
#include <map>
#include <numeric>
#include <utility>
#include <vector>

#include "jagrec/ops/padding.hpp"
#include "jagrec/passes/serving/early_sizes.hpp"
#include "jagrec/passes/serving/padded_regions.hpp"

namespace jagrec::detail {

/// Runs each of a model's PaddedRegions on jagged rows. A NeededRows finds, in each run, how many of each sample's
/// first positions matter, from the model's own lengths, masks and indices. So no length is assumed: a model that does
/// read its padding keeps those rows, and gives what it gave. Where a value leaves a region it is padded with zeros.
class PaddingRemoval {
 public:
  explicit PaddingRemoval(const Exported<Cpu>& model)
      : given_(model), model_(EarlySizes(model).run()), regions_(model_), editor_(model_) {}

  [[gnu::cold]] Exported<Cpu> run() && {
    if (regions_.nodes().empty() || regions_.sources().empty()) return given_;
    add_needs();
    for (Index i = 0; i < std::ssize(regions_.nodes()); ++i) {
      const Facts& node = regions_.nodes()[i];
      if (node.on_rows) run_on_rows(node, kept_.at(regions_.region_of_node(i)));
      if (node.reads.empty()) continue;
      Node reader = node.call;
      for (const PartialRead& read : node.reads)
        reader.operands[read.operand] = padded(reader.operands[read.operand], read.layout);
      editor_.replace(node.call.outputs[0], editor_.add(std::move(reader)).outputs[0]);
    }
    return std::move(editor_).apply([](const OpCall& /*call*/) {});
  }

 private:
  using Facts = PaddedRegions::NodeFacts;
  using Slot = AttentionSlot;

  /// A region's NeededRows.
  struct Kept {
    NeededRows op{};
    std::vector<ValueId> operands{};
    ValueId offsets = no_value;
    ValueId places = no_value;
    ValueId sizes = no_value;

    void add(ValueId operand, const RowNeed& need) {
      operands.push_back(operand);
      op.needs.push_back(need);
    }
  };

  [[gnu::cold]] void add_needs() {
    for (const PaddedRegions::Source& source : regions_.sources()) {
      if (!source.is_late)
        kept_[regions_.region_of_node(source.reader)].add(source.value, {NeedKind::sizes, source.layout.place()});
    }
    for (Index i = 0; i < std::ssize(regions_.nodes()); ++i) {
      const Facts& node = regions_.nodes()[i];
      for (const PartialRead& read : node.reads) {
        Kept& kept = kept_.at(regions_.region_of_value(node.call.operands[read.operand]));
        for (const auto& [value, need] : read.needs) kept.add(value, need);
        kept.op.least = std::max(kept.op.least, read.least);
      }
      // A causal query needs no later key.
      const Attention* const attention = node.on_rows ? node.call.as<Attention>() : nullptr;
      if (attention == nullptr || attention->is_causal) continue;
      Kept& kept = kept_.at(regions_.region_of_node(i));
      kept.add(mask_by_head(node, Slot::first_mask), {NeedKind::self_attention});
      kept.add(mask_by_head(node, Slot::first_mask + 1), {NeedKind::second_mask});
    }
    for (auto& [region, kept] : kept_) {
      const std::vector<ValueId> outputs = editor_.add(editor_.node_of(kept.op, kept.operands)).outputs;
      kept.offsets = outputs[0];
      kept.places = outputs[1];
      kept.sizes = outputs[2];
    }
  }

  /// As [samples, heads, L, S], of which any may be 1.
  [[gnu::cold]] ValueId mask_by_head(const Facts& attention, Index slot) {
    const ValueId mask = attention.call.operands[slot];
    if (!editor_.type(mask).present()) return no_value;
    const Shape shape = editor_.shape(mask);
    const PaddedLayout& layout = *attention.layout;
    Dims sizes{1, 1, 1, 1};
    for (int axis = 0; axis < shape.rank(); ++axis) {
      const int of_output = axis + layout.rank() - shape.rank();
      if (shape[axis] == 1) continue;
      if (const int back = shape.rank() - axis; back <= 2) {
        sizes[4 - back] = size_of_value(0, axis);
        continue;
      }
      if (of_output == 0) sizes[0] = size_of_value(0, axis) / layout.plain_size(0);
      sizes[1] = sizes[1] * layout.plain_size(of_output);
    }
    return editor_.add(Reshape{sizes}, {mask});
  }

  ValueId with_row_sizes(ValueId rows, const std::vector<Index>& row) {
    const Shape shape = editor_.shape(rows);
    if (std::equal(shape.begin() + 1, shape.end(), row.begin(), row.end())) return rows;
    Reshape op{{size_of_value(0, 0)}};
    for (const Index size : row) op.shape.push_back(size);
    return editor_.add(op, {rows});
  }

  /// The axes of a simple layout, with those of the samples and the positions first.
  static std::vector<int> leading_order(const PaddedLayout& layout) {
    std::vector<int> order;
    for (const std::optional<int> axis : {layout.place().sample_axis, layout.place().position_axis}) {
      if (axis) order.push_back(*axis);
    }
    for (int axis = 0; axis < layout.rank(); ++axis) {
      if (layout.is_plain(axis)) order.push_back(axis);
    }
    return order;
  }

  ValueId permuted(ValueId value, const std::vector<int>& axes) {
    return std::ranges::is_sorted(axes) ? value : editor_.add(PermuteAxes{axes}, {value});
  }

  [[gnu::cold]] ValueId rows_of(ValueId value, const PaddedLayout& layout, const Kept& kept) {
    if (regions_.is_in_region(value)) return rows_.at(value);
    TakeRows op;
    if (layout.place().sample_axis) op.place.sample_axis = 0;
    if (layout.place().position_axis) op.place.position_axis = op.leading_axes();
    return editor_.add(op, {permuted(value, leading_order(layout)), kept.places, kept.sizes});
  }

  /// An operand that is broadcast to an output of `layout`, lined up with that one's rows.
  [[gnu::cold]] ValueId broadcast_rows(ValueId value, const PaddedLayout& own, const PaddedLayout& layout,
                                       const Kept& kept) {
    std::vector<Index> row;
    for (int axis = 0; axis < layout.rank(); ++axis) {
      const int own_axis = axis + own.rank() - layout.rank();
      if (layout.is_in_rows(axis)) row.push_back(own_axis < 0 ? 1 : own.plain_size(own_axis));
    }
    if (own.place().sample_axis || own.place().position_axis) return with_row_sizes(rows_of(value, own, kept), row);
    Dims sizes;
    for (const Index size : row) {
      if (size != 1 || sizes.rank() > 0 || (editor_.rank(value) > 0 && &size == &row.back())) sizes.push_back(size);
    }
    return sizes.to_shape() == editor_.shape(value) ? value : editor_.add(Reshape{sizes}, {value});
  }

  [[gnu::cold]] void run_on_rows(const Facts& node, const Kept& kept) {
    const OpCall& call = node.call;
    const std::vector<std::optional<PaddedLayout>>& layouts = node.on_rows->operands;
    const auto* const layer = call.as<PackedLinear>();
    Node own{call.op, node.on_rows->attributes, {call.operands.begin(), call.operands.begin() + std::ssize(layouts)}};
    for (Index i = 0; i < std::ssize(layouts); ++i) {
      if (!layouts[i]) continue;
      ValueId& operand = own.operands[i];
      const bool broadcasts = call.function() || (layer != nullptr && i < layer->first_source());
      operand =
          broadcasts ? broadcast_rows(operand, *layouts[i], *node.layout, kept) : rows_of(operand, *layouts[i], kept);
      if (call.as<Attention>() == nullptr) continue;
      const Index width = editor_.shape(operand).end()[-1];
      operand = with_row_sizes(operand, {editor_.shape(operand).numel(1) / width, width});
    }
    if (call.as<Attention>() != nullptr) {
      for (const Index slot : {Slot::first_mask, Slot::first_mask + 1}) own.operands[slot] = mask_by_head(node, slot);
      own.operands[Slot::query_offsets] = own.operands[Slot::key_offsets] = kept.offsets;
    }
    const bool only_reshapes =
        call.as<Reshape>() != nullptr ||
        (call.as<PermuteAxes>() != nullptr && std::ranges::is_sorted(from_attribute<PermuteAxes>(own.attributes).axes));
    const ValueId rows = only_reshapes ? own.operands[0] : editor_.add(std::move(own)).outputs[0];
    rows_[call.outputs[0]] = with_row_sizes(rows, node.layout->row_sizes());
  }

  [[gnu::cold]] ValueId padded(ValueId value, const PaddedLayout& layout) {
    const auto [entry, is_new] = padded_.try_emplace(value);
    if (!is_new) return entry->second;
    const Kept& kept = kept_.at(regions_.region_of_value(value));
    std::vector<int> back(layout.rank());
    for (int place = 0; const int axis : leading_order(layout)) back[axis] = place++;
    return entry->second = permuted(editor_.add(PadBags{}, {rows_.at(value), kept.offsets, kept.sizes}), back);
  }

  const Exported<Cpu>& given_;
  Exported<Cpu> model_;
  PaddedRegions regions_;
  GraphEditor editor_;
  std::map<Index, Kept> kept_;  // For each region.
  // For the values of regions.
  std::map<ValueId, ValueId> rows_;
  std::map<ValueId, ValueId> padded_;
};

}  // namespace jagrec::detail
