#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "jagrec/ops/needed_rows.hpp"
#include "jagrec/passes/serving/sample_axis.hpp"

namespace jagrec::detail {

/// What an op needs of an operand to give some rows of its outputs, a row being a slice along the first axis.
enum class RowUse : std::uint8_t {
  same_rows,    ///< Those rows. The operand has as many as the outputs.
  may_repeat,   ///< Those rows, or its one row, which is then broadcast.
  whole,        ///< All of it.
  other_sizes,  ///< Only its sizes beyond the first.
};

/// For an op that takes sizes. Only the first size of its output may be a number of rows, and then just that.
[[gnu::cold]] inline bool mark_size_uses(const AnyOp& op, std::vector<RowUse>& uses) {
  std::vector<Dim> sizes;
  const Dims* const shape = as<Reshape>(op)  ? &as<Reshape>(op)->shape
                            : as<Expand>(op) ? &as<Expand>(op)->shape
                                             : nullptr;
  if (shape != nullptr) sizes.assign(shape->begin() + 1, shape->end());
  if (const auto* const slice = as<SliceAxis>(op)) sizes = {slice->start, slice->end.value_or(0)};
  if (const auto* const select = as<SelectPosition>(op)) sizes = {select->position};
  if (const auto* const top = as<TopIndices>(op)) sizes = {top->k};
  bool counts_rows = false;
  for (const Dim& size : sizes) {
    substitute(size, [&](const Symbol& symbol) {
      counts_rows = counts_rows || symbol.axis == 0;
      return symbolic(symbol);
    });
  }
  std::fill(uses.begin() + 1, uses.end(), RowUse::other_sizes);
  if (counts_rows || shape == nullptr || (*shape)[0].known() == dynamic) return !counts_rows;
  const DimExpression* const rows = (*shape)[0].expression();
  if (rows == nullptr || rows->op != DimOperator::none || rows->symbol.axis != 0) return false;
  if (as<Expand>(op) != nullptr) uses[0] = RowUse::may_repeat;
  uses[rows->symbol.source] = RowUse::same_rows;
  return true;
}

/// One for each operand. Nothing unless each row of the outputs follows from that row of some operands.
[[gnu::cold]] inline std::optional<std::vector<RowUse>> row_uses(const GraphData& graph, const AnyOp& op,
                                                                 std::span<const ValueId> operands,
                                                                 std::span<const ValueId> outputs) {
  const auto has_rows = [&](ValueId value) {
    if (value == no_value || value >= std::ssize(graph.types)) return false;
    return graph.types[value].shape.rank() > 0 && graph.types[value].shape[0] == dynamic;
  };
  if (outputs.empty() || operands.empty() || !std::ranges::all_of(outputs, has_rows)) return std::nullopt;
  const auto has_output_rank = [&](Index i) {
    return graph.types[operands[i]].shape.rank() == graph.types[outputs[0]].shape.rank();
  };
  std::vector<RowUse> uses(operands.size(), RowUse::whole);
  if (as<TakeRows>(op) != nullptr) {
    uses[1] = RowUse::same_rows;
    return uses;
  }
  if (const auto* const spread = as<Spread>(op)) {
    const bool is_by_rows = spread->axis == 0;
    if (is_by_rows && (spread->span > 1 || (operands.size() > 2 && !has_output_rank(2)))) return std::nullopt;
    uses[is_by_rows ? 1 : 0] = RowUse::same_rows;
    if (operands.size() == 2) return uses;
    // What it takes of the third must not be a number of rows, unless it is its own.
    const int like_axis = spread->axis + graph.types[operands[2]].shape.rank() - graph.types[outputs[0]].shape.rank();
    uses[2] = is_by_rows ? RowUse::may_repeat : like_axis == 0 ? RowUse::whole : RowUse::other_sizes;
    return uses;
  }

  const auto* const layer = as<PackedLinear>(op);
  const bool broadcasts = as_elementwise(op) != nullptr || as<MatMul>(op) != nullptr || as<Attention>(op) != nullptr;
  const bool has_broadcast_rows = as<PairDots>(op) != nullptr && as<PairDots>(op)->attributes().broadcasts;
  std::vector<MaybeSamples> given(operands.size());
  for (Index i = 0; i < first_size_operand(op).value_or(std::ssize(operands)); ++i) {
    const bool may_repeat = broadcasts || has_broadcast_rows || (layer != nullptr && i < layer->first_source());
    if (!has_rows(operands[i]) || (may_repeat && !has_output_rank(i))) continue;
    given[i] = SampleAxis{};
    uses[i] = may_repeat ? RowUse::may_repeat : RowUse::same_rows;
  }
  if (SampleFollower(graph, op, operands, outputs[0], given).follow() != SampleAxis{}) return std::nullopt;
  if (std::ranges::count(given, SampleAxis{}) == 1) std::ranges::replace(uses, RowUse::may_repeat, RowUse::same_rows);
  if (first_size_operand(op) && !mark_size_uses(op, uses)) return std::nullopt;
  return uses;
}

}  // namespace jagrec::detail
