#pragma once

#include <algorithm>
#include <atomic>
#include <limits>
#include <vector>

#include "jagrec/graph/step.hpp"
#include "jagrec/ops/any_lookup.hpp"
#include "jagrec/runtime/executor.hpp"

namespace jagrec::detail {

/// 0 if its lookups are best run whole.
JAGREC_INLINE Index Executor::count_rows(const Plan& plan, const TiledSteps& tiled) {
  Index rows = 0;
  for (const ValueId input : tiled.sliced_inputs) rows = std::max(rows, values_[input].shape[0]);
  for (const PlanStep& step : std::span(plan.steps).subspan(tiled.begin, tiled.lookups)) {
    start_step(step);
    if (outputs_.empty() ||
        !as_pooled_lookup(step.op)->gains_from_tiles(std::span(operands_).subspan(step.first_operand), outputs_))
      return 0;
    if (rows > 1 && rows != outputs_[0].shape[0]) return 0;
    rows = outputs_[0].shape[0];
  }
  return rows;
}

/// It runs the shape rules for all of the rows, and so finds any mistake in their sizes.
JAGREC_INLINE Index Executor::count_tiles(const Plan& plan, const TiledSteps& tiled, Index rows, int threads) {
  // Tuned with benchmarks/compare. A step's largest value, and a few like it, stay in L2.
  constexpr Index tile_bytes = 128 << 10;
  constexpr Index rows_for_large_weights = 120;
  constexpr Index least_rows_for_a_thread = 48;
  const auto has_rows = [&](ValueId value) { return values_[value].shape[0] == rows; };
  const auto has_one_row = [&](ValueId value) { return values_[value].shape[0] == 1; };
  for (const ValueId input : tiled.sliced_inputs) {
    if (!has_rows(input) && !has_one_row(input)) return 1;
  }
  Index largest = 0;
  for (Index i = tiled.begin; i < tiled.end; ++i) {
    const PlanStep& step = plan.steps[i];
    start_step(step);
    for (std::size_t j = 0; j < outputs_.size(); ++j) {
      values_[step.outputs[j]] = outputs_[j];
      if (!has_rows(step.outputs[j]) && !has_one_row(step.outputs[j])) return 1;
      largest = std::max(largest, outputs_[j].bytes());
    }
  }
  if (!std::ranges::all_of(tiled.outputs, has_rows)) return 1;
  // A lookup takes up each of its tables for each tile, as a product does its weights.
  Index product_rows = tiled.lookups > 0 ? rows : std::numeric_limits<Index>::max();
  for (const ValueId product : tiled.large_products) {
    const Shape& shape = values_[product].shape;
    product_rows = std::min(product_rows, shape.numel() / shape.end()[-1]);
  }
  const Index tiles = std::min({rows, product_rows / rows_for_large_weights, largest / tile_bytes});
  if (tiles >= threads) return tiles / threads * threads;
  // With a tile each, threads pass nothing between steps. With too few rows for that, they share each step.
  return std::min({rows, product_rows / least_rows_for_a_thread, 4 * largest / tile_bytes}) >= threads ? threads : 1;
}

JAGREC_INLINE bool Executor::run_in_tiles(const Plan& plan, const TiledSteps& tiled, const Target& target) {
  const Cpu& cpu = *static_cast<const Cpu*>(target.backend);
  const Index rows = count_rows(plan, tiled);
  const int threads = step_times_ != nullptr ? 1 : cpu.threads();
  const Index wanted = rows > 1 ? count_tiles(plan, tiled, rows, threads) : 1;
  if (wanted < 2) return false;
  const Index tile_rows = (rows + wanted - 1) / wanted;
  const Index tiles = (rows + tile_rows - 1) / tile_rows;
  for (const ValueId output : tiled.outputs)
    values_[output].address = memory_for(plan, output, values_[output], target);

  if (std::ssize(tile_runners_) < threads) tile_runners_.resize(threads);
  const Cpu alone({.instruction_set = cpu.instruction_set()});
  const auto allocate = [&](Index bytes) { return alone.allocate(bytes); };
  // Each runner starts on a tile of its own, so that one request is enough to grow the memory of all.
  std::atomic<Index> next{threads};
  cpu.parallel_for(std::min<Index>(threads, tiles), 1, [&](Index task, Index /*end*/, int /*worker*/) {
    Executor& runner = tile_runners_[task];
    runner.step_times_ = step_times_;
    for (Index tile = task; tile < tiles; tile = next++) {
      const Index first = tile * tile_rows;
      runner.run_tile(plan, tiled, values_, {first, std::min(tile_rows, rows - first), rows},
                      {&alone, allocate, target.overlays});
      if (step_times_ != nullptr && tile > 0) add_up_last_times(tiled.end - tiled.begin);
    }
  });
  for (Index i = tiled.begin; i < tiled.end; ++i) {
    const PlanStep& step = plan.steps[i];
    if (step_times_ != nullptr) step_times_->end()[i - tiled.end].first_output = values_[step.outputs[0]];
    finish_step(step);
  }
  return true;
}

JAGREC_INLINE void Executor::run_tile(const Plan& plan, const TiledSteps& tiled, std::span<const TensorRef> whole,
                                      const TileRows& tile, const Target& target) {
  bind_constants(plan);
  if (destinations_.size() < whole.size()) {
    buffer_of_.resize(whole.size());
    destinations_.resize(whole.size());
  }
  for (Index i = tiled.begin; i < tiled.end; ++i) {
    for (const ValueId output : plan.steps[i].outputs) {
      buffer_of_[output] = no_buffer;
      destinations_[output] = nullptr;
    }
  }
  const auto rows_of = [&](ValueId value) {
    const TensorRef& all = whole[value];
    if (all.shape[0] != tile.all) return all;
    return TensorRef{{all.dtype, all.shape.with_size(0, tile.count)}, element_at(all, tile.first * all.shape.numel(1))};
  };
  for (const ValueId input : tiled.whole_inputs) {
    values_[input] = whole[input];
    buffer_of_[input] = no_buffer;
  }
  for (const ValueId input : tiled.sliced_inputs) {
    values_[input] = rows_of(input);
    buffer_of_[input] = no_buffer;
  }
  for (const ValueId output : tiled.outputs) destinations_[output] = rows_of(output).address;
  // A value of which an output is a view is written straight into that output.
  for (Index i = tiled.end - 1; i >= tiled.begin; --i) {
    const PlanStep& step = plan.steps[i];
    if (step.op.definition->traits.is_view && destinations_[step.operands[0]] == nullptr)
      destinations_[step.operands[0]] = destinations_[step.outputs[0]];
  }
  const auto run_all = [&] {
    for (Index i = tiled.begin; i < tiled.end; ++i)
      run_step(plan, plan.steps[i], target, i < tiled.begin + tiled.lookups ? &tile : nullptr);
  };
  run_in_arena(run_all, target, /*keeps_memory=*/true);
}

/// Adds the times of a tile's steps to those of the tile before.
[[gnu::cold]] JAGREC_INLINE void Executor::add_up_last_times(Index count) {
  for (Index i = 1; i <= count; ++i) step_times_->end()[-count - i].seconds += step_times_->end()[-i].seconds;
  step_times_->resize(step_times_->size() - count);
}

}  // namespace jagrec::detail
