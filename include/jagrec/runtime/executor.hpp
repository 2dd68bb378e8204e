#pragma once

#include <memory>
#include <span>
#include <string_view>
#include <vector>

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

  /// Starts a run. Its parameters and inputs are then given to `bind`.
  JAGREC_INLINE void begin(const Plan& plan);

  void bind(ValueId value, const TensorRef& tensor) { values_[value] = tensor; }

  std::span<const TensorRef> values() const { return values_; }

  /// Lets go of any slot that one of these `owners` of inputs has, as when one run's result is the next run's argument.
  JAGREC_INLINE void release_slots_of(std::span<const void*> owners);

  /// Runs the steps. If `keeps_memory`, another run of these sizes will allocate nothing.
  JAGREC_INLINE void run(const Plan& plan, const Target& target, bool keeps_memory);

  /// Later runs append the time of each step to `times`, unless it is null.
  void time_steps(std::vector<StepTime>* times) { step_times_ = times; }

  /// A value that has a slot, with a share in that memory.
  JAGREC_INLINE TensorState result(const Plan& plan, ValueId value) const;

  /// The memory that it holds.
  JAGREC_INLINE Index bytes() const;

  /// Gives that back. Results keep their own part.
  JAGREC_INLINE void release();

 private:
  static constexpr Index no_buffer = -1;

  struct Slot {
    std::shared_ptr<void> memory;
    Index bytes = 0;
  };

  JAGREC_INLINE void run_step(const Plan& plan, const PlanStep& step, const Target& target);
  JAGREC_INLINE void run_timed_step(const Plan& plan, const PlanStep& step, const Target& target);
  JAGREC_INLINE static void* reserve(Slot& slot, Index bytes, const Target& target);

  std::shared_ptr<const Communicator> communicator_;
  Arena arena_;
  std::vector<Slot> slots_;
  Scratch scratch_;
  std::vector<TensorRef> values_;
  std::vector<Index> buffer_of_;  // For each value that is in the arena.
  std::vector<TensorRef> operands_;
  std::vector<TensorRef> outputs_;
  std::vector<StepTime>* step_times_ = nullptr;
};

}  // namespace jagrec::detail

#ifndef JAGREC_SEPARATE_COMPILATION
#include "jagrec/runtime/executor.ipp"
#endif
