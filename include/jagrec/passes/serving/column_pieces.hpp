#pragma once

#include <algorithm>
#include <map>
#include <utility>
#include <vector>

#include "jagrec/passes/serving/sample_axis.hpp"

namespace jagrec::detail {

/// `count` columns of a value, from `column` on.
struct Piece {
  ValueId source = no_value;
  Index column = 0;
  Index count = 0;

  bool operator==(const Piece&) const = default;
};

/// Finds where a tensor's columns were computed, through the ops that only move them. A row is all of a tensor but its
/// `lead` first axes, flattened. With more than one of those, it is just the last axis.
class ColumnTracer {
 public:
  explicit ColumnTracer(GraphEditor& editor) : editor_(editor) {}

  /// `dynamic` unless it is known.
  Index width(ValueId value, int lead) const {
    return editor_.rank(value) >= lead ? editor_.shape(value).numel(lead) : dynamic;
  }

  /// The pieces that make up `whole`, in order. Their sources have an axis for the columns, and that is their last.
  [[gnu::cold]] std::vector<Piece> trace(const Piece& whole, int lead) {
    std::vector<Piece> pieces;
    steps_left_ = most_steps;
    collect(whole, lead, 0, pieces);
    for (Piece& piece : pieces) {
      if (lead == 1) piece.source = as_matrix(piece.source);
    }
    return pieces;
  }

  /// Whether its op only moves the columns of others.
  bool is_moved(ValueId value) const { return !parts_of(value, 1).empty(); }

  /// A matrix of these pieces of matrices.
  [[gnu::cold]] ValueId join(const std::vector<Piece>& pieces) {
    ColumnPlan plan;
    std::vector<ValueId> sources;
    plan.start_output();
    for (const Piece& piece : pieces) plan.append(place_among(sources, piece.source), piece.column, piece.count);
    plan.input_widths.reserve(sources.size());
    for (const ValueId source : sources) plan.input_widths.push_back(width(source, 1));
    if (plan.blocks.size() == 1 && plan.output_widths == plan.input_widths) return sources.front();
    return editor_.emit(JoinColumns(std::move(plan)), std::move(sources));
  }

  /// A matrix's rows in the shape of `like`.
  [[gnu::cold]] ValueId shaped_like(ValueId matrix, ValueId like) {
    if (editor_.rank(like) == 2) return matrix;
    Dims sizes = editor_.shape(like);
    sizes[0] = size_of_value(0, 0);
    return editor_.emit(Reshape{sizes}, {matrix});
  }

  /// It adds the value if it is not there.
  static Index place_among(std::vector<ValueId>& values, ValueId value) {
    const Index place = std::ranges::find(values, value) - values.begin();
    if (place == std::ssize(values)) values.push_back(value);
    return place;
  }

 private:
  // A chain of concatenations can double its pieces at each link.
  static constexpr Index most_steps = 1 << 14;
  static constexpr int most_depth = 32;

  ValueId as_matrix(ValueId value) {
    if (editor_.rank(value) == 2) return value;
    if (!matrices_.contains(value)) {
      const ValueId matrix = editor_.emit(Reshape{{size_of_value(0, 0), width(value, 1)}}, {value});
      matrices_.emplace(value, matrix);
    }
    return matrices_.at(value);
  }

  /// The pieces of its operands that a value's row is made of. None if it is computed.
  [[gnu::cold]] std::vector<Piece> parts_of(ValueId value, int lead) const {
    const OpCall& call = editor_.producer(value);
    if (!call.instance.op || call.operands.empty()) return {};
    const ValueId x = call.operands[0];
    const Index own = width(value, lead);
    if (call.as<Reshape>() || call.as<Detach>()) {
      return lead == 1 && width(x, 1) == own ? std::vector<Piece>{{x, 0, own}} : std::vector<Piece>();
    }
    std::vector<Piece> parts;
    if (const ColumnPlan* const plan = as_column_plan(call.instance)) {
      for (const ColumnBlock& block : plan->blocks) {
        if (call.outputs[block.output] != value) continue;
        parts.push_back({call.operands[block.input], block.input_column, block.width});
      }
      return parts;
    }
    // Along the first axis of a row, or one before which all have a size of 1.
    const Shape from = editor_.shape(x);
    const auto is_outermost = [&](int given) {
      const int axis = axis_from_front({}, given, from.rank());
      return axis >= lead && from.numel(lead) != dynamic &&
             std::all_of(from.begin() + lead, from.begin() + axis, [](Index size) { return size == 1; });
    };
    if (const auto* const concat = call.as<ConcatAxis>(); concat != nullptr && is_outermost(concat->axis)) {
      for (const ValueId part : call.operands) {
        if (width(part, lead) == dynamic) return {};
        parts.push_back({part, 0, width(part, lead)});
      }
      return parts;
    }
    const auto* const select = call.as<SelectPosition>();
    if (call.as<SliceAxis>() == nullptr && (select == nullptr || lead > 1)) return {};
    const SliceAxis slice = select != nullptr ? SliceAxis{select->axis, select->position} : *call.as<SliceAxis>();
    if (!is_outermost(slice.axis) || slice.step != 1 || !slice.start.known()) return {};
    const int axis = axis_from_front({}, slice.axis, from.rank());
    return {{x, SliceAxis::clamped(*slice.start.known(), from[axis]) * from.numel(axis + 1), own}};
  }

  void collect(const Piece& wanted, int lead, int depth, std::vector<Piece>& pieces) {
    const bool goes_on = depth < most_depth && steps_left_ > 0;
    const std::vector<Piece> parts = goes_on ? parts_of(wanted.source, lead) : std::vector<Piece>();
    --steps_left_;
    if (parts.empty()) {
      Piece* const last = pieces.empty() ? nullptr : &pieces.back();
      if (last != nullptr && last->source == wanted.source && last->column + last->count == wanted.column) {
        last->count += wanted.count;
      } else {
        pieces.push_back(wanted);
      }
    }
    for (Index start = 0; const Piece& part : parts) {
      const Index first = std::max(start, wanted.column);
      const Index end = std::min(start + part.count, wanted.column + wanted.count);
      if (first < end) collect({part.source, part.column + first - start, end - first}, lead, depth + 1, pieces);
      start += part.count;
    }
  }

  GraphEditor& editor_;
  std::map<ValueId, ValueId> matrices_;
  Index steps_left_ = 0;
};

}  // namespace jagrec::detail
