#pragma once

#include <memory>
#include <span>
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
  /// The values, other than constants, that no later step reads.
  std::vector<ValueId> last_uses{};
  /// Where its operands start in the list of every step's.
  Index first_operand = 0;
  BoundOperands bound{};
};

/// The steps [begin, end) of a plan, in which each row follows from that row of the sliced inputs. A tile of rows can
/// go through them all while it is in cache.
struct TiledSteps {
  Index begin = 0;
  Index end = 0;
  /// So many of the first steps are pooled lookups, which read whole batches and give one tile's rows.
  Index lookups = 0;
  std::vector<ValueId> sliced_inputs{};
  std::vector<ValueId> whole_inputs{};
  /// Those of their values that are needed afterwards.
  std::vector<ValueId> outputs{};
  /// The outputs of the products whose weights do not stay in cache.
  std::vector<ValueId> large_products{};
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
  std::vector<ValueId> output_values{};
  /// The weights, and the values that were computed when the plan was made.
  std::vector<std::pair<ValueId, TensorState>> constants{};
  /// An executor keeps a copy, by which it knows that it has these constants already.
  std::shared_ptr<const void> identity = std::make_shared<char>();
  std::vector<PlanStep> steps{};
  /// Of all the steps.
  Index operand_count = 0;
  /// In order. One with lookups is followed by any that is the same without them. Only a plan for serving has any.
  std::vector<TiledSteps> tiled{};
  /// For each value. A result has a slot, which is memory that it can keep after the run. The others live in the arena.
  std::vector<Index> slot_of{};
  Index slot_count = 0;
  /// On a GPU, what keeps the constants from being freed under other streams' runs. Last, so that it goes before them.
  std::shared_ptr<void> readers{};
};

/// A backend value, for code that does not know its type.
struct Target {
  const void* backend;
  Allocate allocate;
  const RowOverlays* overlays = nullptr;
};

struct PlanOptions {
  bool fuses_elementwise = true;
  bool folds_transposes = true;
  bool folds_constants = true;
  /// Whether steps may be prepared from the weights, and run in tiles. The target must be a Cpu.
  bool is_for_serving = false;
};

template <Eager B>
std::vector<TensorState> states_of(const std::vector<AnyTensor<B>>& tensors) {
  std::vector<TensorState> states;
  states.reserve(tensors.size());
  for (const AnyTensor<B>& tensor : tensors) states.push_back(state_of(tensor));
  return states;
}

/// `ops` have their kernels for the target, on which constants are computed and steps are prepared.
JAGREC_INLINE Plan make_plan(const Graph& graph, const OpSet& ops, std::span<const TensorState> weights,
                             const Target& target, const PlanOptions& options);

}  // namespace jagrec::detail

#ifndef JAGREC_SEPARATE_COMPILATION
#include "jagrec/runtime/plan.ipp"
#endif
