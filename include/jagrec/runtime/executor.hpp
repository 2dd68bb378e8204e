#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "jagrec/graph/step.hpp"
#include "jagrec/runtime/plan.hpp"

namespace jagrec::detail {

/// How long one step of a run took on the host.
struct StepTime {
  std::string_view op;
  TensorType first_output;
  double seconds;
};

/// Runs plans, and keeps the memory that they need from one run to the next. It does not know the backend's type.
class Executor {
 public:
  Executor() = default;
  explicit Executor(std::shared_ptr<const Communicator> communicator) : communicator_(std::move(communicator)) {}

  /// Starts a run. Its inputs are then given to `bind`.
  JAGREC_INLINE void begin(const Plan& plan);

  void bind(ValueId value, const TensorRef& tensor) { values_[value] = tensor; }

  /// Lets go of any slot that one of these `owners` of inputs has, as when one run's result is the next run's argument.
  JAGREC_INLINE void release_slots_of(std::span<const void*> owners);

  /// Runs the steps. If `keeps_memory`, another run of these sizes will allocate nothing.
  JAGREC_INLINE void run(const Plan& plan, const Target& target, bool keeps_memory);

  /// Later runs append the time of each step to `times`, unless it is null.
  void time_steps(std::vector<StepTime>* times) { step_times_ = times; }

  /// `on_device`, unless it is null, counts in place of `step`.
  void set_training_step(Index step, const Index* on_device = nullptr) {
    training_step_ = on_device == nullptr ? std::optional(step) : std::nullopt;
    step_on_device_ = on_device;
  }

  /// A value that has a slot, with a share in that memory.
  JAGREC_INLINE TensorState result(const Plan& plan, ValueId value) const;

  /// The memory that it holds.
  JAGREC_INLINE Index bytes() const;

  /// Adds a share in each piece of that.
  JAGREC_INLINE void share_memory(HeldMemory& shares) const;

  /// Gives that back. Results keep their own part.
  JAGREC_INLINE void release();

 private:
  static constexpr Index no_buffer = -1;

  struct Slot {
    std::shared_ptr<void> memory;
    Index bytes = 0;
  };

  JAGREC_INLINE void bind_constants(const Plan& plan);
  JAGREC_INLINE void bind_operands(const PlanStep& step, Index begin, Index end);
  JAGREC_INLINE void run_in_arena(FunctionRef<void()> steps, const Target& target, bool keeps_memory);
  /// `tile` is for a lookup that is to give only those rows.
  JAGREC_INLINE void run_step(const Plan& plan, const PlanStep& step, const Target& target,
                              const TileRows* tile = nullptr);
  JAGREC_INLINE Step start_step(const PlanStep& step);
  JAGREC_INLINE bool may_view(const Plan& plan, const PlanStep& step) const;
  JAGREC_INLINE void* memory_for(const Plan& plan, ValueId value, const TensorType& type, const Target& target);
  JAGREC_INLINE void finish_step(const PlanStep& step);
  JAGREC_INLINE static void* reserve(Slot& slot, Index bytes, const Target& target);

  /// Returns false, having run nothing, if these rows are best run all at once.
  JAGREC_INLINE bool run_in_tiles(const Plan& plan, const TiledSteps& tiled, const Target& target);
  JAGREC_INLINE Index count_rows(const Plan& plan, const TiledSteps& tiled);
  JAGREC_INLINE Index count_tiles(const Plan& plan, const TiledSteps& tiled, Index rows, int threads);
  JAGREC_INLINE void run_tile(const Plan& plan, const TiledSteps& tiled, std::span<const TensorRef> whole,
                              const TileRows& tile, const Target& target);
  JAGREC_INLINE void add_up_last_times(Index count);
  bool runs_tiles() const { return !destinations_.empty(); }

  std::shared_ptr<const Communicator> communicator_;
  std::optional<Index> training_step_;
  const Index* step_on_device_ = nullptr;
  Arena arena_;
  std::vector<Slot> slots_;
  Scratch scratch_;
  std::vector<TensorRef> values_;
  std::vector<Index> buffer_of_;     // For each value that is in the arena.
  std::vector<TensorRef> operands_;  // Of every step.
  std::vector<TensorRef> outputs_;
  std::vector<StepTime>* step_times_ = nullptr;
  std::shared_ptr<const void> bound_plan_;
  std::vector<Executor> tile_runners_;  // One for each thread.
  std::vector<void*> destinations_;     // In one of those: for each value, null unless it is written in place.
};

}  // namespace jagrec::detail

#ifndef JAGREC_SEPARATE_COMPILATION
#include "jagrec/runtime/executor.ipp"
#include "jagrec/runtime/executor_tiles.ipp"
#endif
