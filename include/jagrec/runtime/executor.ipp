#pragma once

#include <algorithm>
#include <chrono>
#include <cstddef>

#include "jagrec/graph/step.hpp"
#include "jagrec/runtime/executor.hpp"

namespace jagrec::detail {

JAGREC_INLINE void Executor::begin(const Plan& plan) {
  slots_.resize(std::max<std::size_t>(slots_.size(), plan.slot_count));
  buffer_of_.assign(plan.slot_of.size(), no_buffer);
  bind_constants(plan);
}

JAGREC_INLINE void Executor::bind_constants(const Plan& plan) {
  if (bound_plan_ == plan.identity) return;
  bound_plan_ = nullptr;
  values_.resize(plan.slot_of.size());
  operands_.resize(plan.operand_count);
  for (const auto& [value, constant] : plan.constants) values_[value] = {constant.type, constant.address};
  for (const PlanStep& step : plan.steps) bind_operands(step, step.bound.first, std::ssize(step.operands));
  bound_plan_ = plan.identity;
}

JAGREC_INLINE void Executor::bind_operands(const PlanStep& step, Index begin, Index end) {
  for (Index i = begin; i < end; ++i) {
    operands_[step.first_operand + i] = step.operands[i] == no_value ? TensorRef{} : values_[step.operands[i]];
  }
}

JAGREC_INLINE void Executor::release_slots_of(std::span<const void*> owners) {
  std::ranges::sort(owners);
  for (Slot& slot : slots_) {
    if (std::ranges::binary_search(owners, slot.memory.get())) slot = {};
  }
}

JAGREC_INLINE void Executor::run(const Plan& plan, const Target& target, bool keeps_memory) {
  const auto run_all = [&] {
    auto tiled = plan.tiled.begin();
    for (Index i = 0; i < std::ssize(plan.steps);) {
      while (tiled != plan.tiled.end() && tiled->begin < i) ++tiled;
      const TiledSteps* const run = tiled != plan.tiled.end() && tiled->begin == i ? &*tiled++ : nullptr;
      if (run != nullptr && run_in_tiles(plan, *run, target)) {
        i = run->end;
      } else {
        run_step(plan, plan.steps[i++], target);
      }
    }
  };
  run_in_arena(run_all, target, keeps_memory);
}

JAGREC_INLINE void Executor::run_in_arena(FunctionRef<void()> steps, const Target& target, bool keeps_memory) {
  try {
    steps();
    if (keeps_memory) arena_.grow(target.allocate);
  } catch (...) {
    arena_.reset();
    throw;
  }
  arena_.reset();
}

JAGREC_INLINE void Executor::run_step(const Plan& plan, const PlanStep& step, const Target& target,
                                      const TileRows* tile) {
  using Clock = std::chrono::steady_clock;
  const Clock::time_point start = step_times_ != nullptr ? Clock::now() : Clock::time_point();
  const Step call = start_step(step);
  for (std::size_t i = 0; tile != nullptr && i < outputs_.size(); ++i)
    outputs_[i].shape = outputs_[i].shape.with_size(0, tile->count);
  if (may_view(plan, step) && call.make_view()) {
    const Index buffer = buffer_of_[step.outputs[0]] = buffer_of_[step.operands[0]];
    if (buffer != no_buffer) arena_.add_user(buffer);
  } else {
    const auto allocate = [&](Index output, const TensorType& type) {
      return memory_for(plan, step.outputs[output], type, target);
    };
    call.run(target.backend, scratch_, allocate, communicator_.get(), step.prepared.get(), target.overlays,
             training_step_, tile, step_on_device_);
  }
  for (std::size_t i = 0; i < outputs_.size(); ++i) values_[step.outputs[i]] = outputs_[i];
  finish_step(step);
  if (step_times_ == nullptr) return;
  const std::chrono::duration<double> elapsed = Clock::now() - start;
  step_times_->push_back({step.op.definition->name, outputs_.empty() ? TensorType{} : outputs_[0], elapsed.count()});
}

/// Runs the step's shape rule.
JAGREC_INLINE Step Executor::start_step(const PlanStep& step) {
  bind_operands(step, 0, step.bound.first);
  const auto operands = std::span(operands_).subspan(step.first_operand, step.operands.size());
  const Step call(*step.op.definition, step.op.op.get(), operands, outputs_, step.bound);
  if (outputs_.size() != step.outputs.size()) {
    fail(step.op.definition->name, "expected the ", step.outputs.size(), " outputs that were traced, got ",
         outputs_.size());
  }
  return call;
}

/// A value with memory set aside for it is a view only of that.
JAGREC_INLINE bool Executor::may_view(const Plan& plan, const PlanStep& step) const {
  if (step.outputs.size() != 1 || step.operands.empty() || step.operands[0] == no_value) return false;
  if (runs_tiles()) {
    const void* const destination = destinations_[step.outputs[0]];
    return destination == nullptr || destination == operands_[step.first_operand].address;
  }
  const Index slot = plan.slot_of[step.outputs[0]];
  return slot == Plan::no_slot || slot == plan.slot_of[step.operands[0]];
}

JAGREC_INLINE void* Executor::memory_for(const Plan& plan, ValueId value, const TensorType& type,
                                         const Target& target) {
  if (runs_tiles() && destinations_[value] != nullptr) return destinations_[value];
  if (!runs_tiles() && plan.slot_of[value] != Plan::no_slot)
    return reserve(slots_[plan.slot_of[value]], type.bytes(), target);
  buffer_of_[value] = arena_.take(type.bytes(), target.allocate);
  return arena_.address_of(buffer_of_[value]);
}

JAGREC_INLINE void Executor::finish_step(const PlanStep& step) {
  for (const ValueId value : step.last_uses) {
    if (buffer_of_[value] != no_buffer) arena_.remove_user(buffer_of_[value]);
  }
}

/// A slot grows by half again when it must, so that batches of varying size soon stop allocating.
JAGREC_INLINE void* Executor::reserve(Slot& slot, Index bytes, const Target& target) {
  if (!slot.memory || slot.bytes < bytes) {
    const Index capacity = slot.memory ? bytes + bytes / 2 : bytes;
    slot = {};
    slot = {target.allocate(capacity), capacity};
  }
  return slot.memory.get();
}

JAGREC_INLINE TensorState Executor::result(const Plan& plan, ValueId value) const {
  return {.type = values_[value], .address = values_[value].address, .owner = slots_[plan.slot_of[value]].memory};
}

JAGREC_INLINE Index Executor::bytes() const {
  Index total = scratch_.bytes() + arena_.bytes();
  for (const Slot& slot : slots_) total += slot.bytes;
  for (const Executor& runner : tile_runners_) total += runner.bytes();
  return total;
}

JAGREC_INLINE void Executor::share_memory(HeldMemory& shares) const {
  shares.push_back(arena_.block());
  for (const Slot& slot : slots_) shares.push_back(slot.memory);
  scratch_.share_memory(shares);
}

JAGREC_INLINE void Executor::release() {
  arena_ = {};
  slots_.clear();
  scratch_ = {};
  tile_runners_.clear();
}

}  // namespace jagrec::detail
