#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <tuple>
#include <utility>
#include <vector>

#include "jagrec/core/disjoint_sets.hpp"
#include "jagrec/ops/any_lookup.hpp"
#include "jagrec/passes/serving/row_uses.hpp"
#include "jagrec/runtime/plan.hpp"

namespace jagrec::detail {

/// Orders a plan's steps so that those which pass rows to each other are together, and finds those runs.
class StepTiling {
 public:
  [[gnu::cold]] StepTiling(const GraphData& graph, std::vector<PlanStep>& steps)
      : graph_(graph), steps_(steps), groups_(std::ssize(steps)) {
    for (const PlanStep& step : steps) {
      // With several columns, `linear` picks its kernel by its number of rows, so tiles would change its last bits.
      const bool is_unpacked = as<LinearOp>(step.op) != nullptr || as<QuantizedLinear>(step.op) != nullptr;
      const bool may_tile = !is_unpacked || graph.types[step.operands[1]].shape[0] == 1;
      const auto uses = may_tile ? row_uses(graph, step.op, step.operands, step.outputs) : std::nullopt;
      facts_.push_back({uses, uses ? wish_of(step) : Wish::none});
      for (Index i = 0; i < std::ssize(step.operands); ++i) {
        readers_[step.operands[i]].push_back({std::ssize(facts_) - 1, i});
      }
    }
  }

  [[gnu::cold]] std::vector<TiledSteps> run() && {
    for (Index step = std::ssize(steps_) - 1; step >= 0; --step) place(step);
    for (Index step = 0; step < std::ssize(steps_); ++step) join_lookup_to_readers(step);
    std::vector<std::tuple<Index, Index, bool, Index>> order;
    order.reserve(steps_.size());
    for (Index step = 0; step < std::ssize(steps_); ++step)
      order.emplace_back(facts_[step].phase, groups_.find(step), !facts_[step].is_lookup, step);
    std::sort(order.begin(), order.end());

    std::vector<TiledSteps> runs;
    std::vector<Index> members;
    for (Index i = 0; i < std::ssize(order); ++i) {
      members.push_back(std::get<3>(order[i]));
      if (i + 1 < std::ssize(order) && std::get<1>(order[i + 1]) == std::get<1>(order[i])) continue;
      if (std::optional<TiledSteps> run = describe(members, i + 1)) runs.push_back(std::move(*run));
      if (std::erase_if(members, [&](Index step) { return facts_[step].is_lookup; }) > 0) {
        if (std::optional<TiledSteps> run = describe(members, i + 1)) runs.push_back(std::move(*run));
      }
      members.clear();
    }
    std::vector<PlanStep> ordered;
    ordered.reserve(order.size());
    for (const auto& place : order) ordered.push_back(std::move(steps_[std::get<3>(place)]));
    steps_ = std::move(ordered);
    return runs;
  }

 private:
  /// Large weights are worth reading only for many rows, and large rows fit in the cache only if they are few.
  enum class Wish : std::uint8_t { none, many_rows, few_rows };

  struct Facts {
    std::optional<std::vector<RowUse>> uses;
    Wish wish;
    Index phase = 0;         // A step that needs all of another's output has a later one.
    bool is_lookup = false;  // That has joined its readers.
  };

  struct Reader {
    Index step;
    Index operand;
  };

  static bool has_large_weights(const PlanStep& step) {
    constexpr Index large_bytes = 128 << 10;
    const auto* const layer = as<PackedLinear>(step.op);
    return layer != nullptr && layer->layout.packed_type().bytes() > large_bytes;
  }

  Wish wish_of(const PlanStep& step) const {
    constexpr Index most_small_row = 8 << 10;
    if (has_large_weights(step) && graph_.types[step.outputs[0]].shape.rank() == 2) return Wish::many_rows;
    for (const std::vector<ValueId>* values : {&step.operands, &step.outputs}) {
      for (const ValueId value : *values) {
        if (value == no_value || graph_.types[value].shape.rank() < 3) continue;
        const Index row = graph_.types[value].shape.numel(1);
        if (row == dynamic || row > most_small_row) return Wish::few_rows;
      }
    }
    return Wish::none;
  }

  bool can_join(Index step, const Reader& reader) const {
    const Facts& own = facts_[step];
    const Facts& other = facts_[reader.step];
    if (!own.uses || !other.uses || (*other.uses)[reader.operand] == RowUse::whole) return false;
    return own.wish == Wish::none || other.wish == Wish::none || own.wish == other.wish;
  }

  /// As late as it can be, so that a copy is made in the tile that reads it.
  void place(Index step) {
    Facts& own = facts_[step];
    std::vector<Reader> readers;
    for (const ValueId output : steps_[step].outputs) {
      readers.insert(readers.end(), readers_[output].begin(), readers_[output].end());
    }
    for (const Reader& reader : readers) {
      own.phase = std::min(own.phase, facts_[reader.step].phase - (can_join(step, reader) ? 0 : 1));
    }
    // Steps that may involve other ranks keep their order.
    if (!steps_[step].op.definition->traits.is_pure) own.phase = impure_phase_ = std::min(own.phase, impure_phase_);
    for (const Reader& reader : readers) {
      if (facts_[reader.step].phase != own.phase) continue;
      groups_.join(step, reader.step);
      if (own.wish == Wish::none) own.wish = facts_[reader.step].wish;
    }
  }

  /// Its rows then need not go to memory and back. Its readers must all be in one group, and take it a tile at a time.
  [[gnu::cold]] void join_lookup_to_readers(Index step) {
    const PlanStep& lookup = steps_[step];
    if (as_pooled_lookup(lookup.op) == nullptr) return;
    std::optional<Index> first;
    for (const ValueId output : lookup.outputs) {
      for (const Reader& reader : readers_[output]) {
        const auto& uses = facts_[reader.step].uses;
        if (!first) first = reader.step;
        if (!uses || (*uses)[reader.operand] == RowUse::whole || groups_.find(reader.step) != groups_.find(*first))
          return;
      }
    }
    if (!first) return;
    facts_[step] = {std::vector(lookup.operands.size(), RowUse::whole), Wish::none, facts_[*first].phase, true};
    groups_.join(step, *first);
  }

  /// Nothing if there is no gain, or an operand is needed both in part and whole.
  [[gnu::cold]] std::optional<TiledSteps> describe(const std::vector<Index>& members, Index end) {
    const auto computes = [&](Index step) { return !steps_[step].op.definition->traits.is_view; };
    if (std::ranges::count_if(members, computes) < 2) return std::nullopt;
    TiledSteps run{.begin = end - std::ssize(members), .end = end};
    const Index group = groups_.find(members.front());
    std::set<ValueId> made;
    std::map<ValueId, RowUse> inputs;
    for (const Index member : members) {
      const PlanStep& step = steps_[member];
      for (std::size_t i = 0; i < step.operands.size(); ++i) {
        if (step.operands[i] == no_value || made.contains(step.operands[i])) continue;
        const RowUse own = (*facts_[member].uses)[i];
        RowUse& use = inputs.try_emplace(step.operands[i], own).first->second;
        if (use == RowUse::other_sizes) use = own;
        if (own != RowUse::other_sizes && (own == RowUse::whole) != (use == RowUse::whole)) return std::nullopt;
      }
      for (const ValueId output : step.outputs) {
        made.insert(output);
        const auto is_outside = [&](const Reader& reader) { return groups_.find(reader.step) != group; };
        if (std::ranges::count(graph_.outputs, output) > 0 || std::ranges::any_of(readers_[output], is_outside)) {
          run.outputs.push_back(output);
        }
      }
      if (facts_[member].is_lookup) ++run.lookups;
      if (has_large_weights(step)) run.large_products.push_back(step.outputs[0]);
    }
    for (const auto& [value, use] : inputs) {
      (use == RowUse::whole || use == RowUse::other_sizes ? run.whole_inputs : run.sliced_inputs).push_back(value);
    }
    return run;
  }

  const GraphData& graph_;
  std::vector<PlanStep>& steps_;
  std::vector<Facts> facts_;  // For each step.
  std::map<ValueId, std::vector<Reader>> readers_;
  DisjointSets groups_;
  Index impure_phase_ = 0;
};

}  // namespace jagrec::detail
