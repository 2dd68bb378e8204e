#pragma once

#include <memory>
#include <utility>
#include <vector>

#include "jagrec/graph/op_table.hpp"
#include "jagrec/runtime/arena.hpp"
#include "jagrec/runtime/ports.hpp"

namespace jagrec::detail {

/// One kernel call of a plan: a node of the graph, or several that were fused.
struct PlanStep {
  AnyOp op{};
  std::vector<ValueId> operands{};
  std::vector<ValueId> outputs{};
  std::shared_ptr<const void> prepared{};
  /// The values that no later step reads.
  std::vector<ValueId> last_uses{};
};

/// How a graph is run. It is made when a model is compiled and is never stored, so it may change in any release. Its
/// values are the graph's, and then some of its own.
struct Plan {
  static constexpr Index no_slot = -1;

  Ports inputs{};
  Ports outputs{};
  /// The value of each leaf of the input ports. The graph's own inputs come first.
  std::vector<ValueId> input_values{};
  std::vector<Index> first_hint_with_name{};
  /// The values that were computed when the plan was made.
  std::vector<std::pair<ValueId, TensorState>> constants{};
  std::vector<PlanStep> steps{};
  /// For each value. A result has a slot, which is memory that it can keep after the run. The others live in the arena.
  std::vector<Index> slot_of{};
  Index slot_count = 0;
};

/// A backend value, for code that does not know its type.
struct Target {
  const void* backend;
  Allocate allocate;
};

struct PlanOptions {
  bool fuses_elementwise = true;
  bool folds_transposes = true;
  bool folds_constants = true;
};

/// `ops` have their kernels for the target, on which constants are computed and steps are prepared.
JAGREC_INLINE Plan make_plan(const Graph& graph, const OpSet& ops, const Target& target, const PlanOptions& options);

}  // namespace jagrec::detail

#ifndef JAGREC_SEPARATE_COMPILATION
#include "jagrec/runtime/plan.ipp"
#endif
