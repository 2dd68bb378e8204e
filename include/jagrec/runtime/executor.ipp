#pragma once

#include <algorithm>
#include <chrono>
#include <cstddef>

#include "jagrec/graph/step.hpp"
#include "jagrec/runtime/executor.hpp"

namespace jagrec::detail {

JAGREC_INLINE void Executor::begin(const Plan& plan) {
  slots_.resize(std::max<std::size_t>(slots_.size(), plan.slot_count));
  values_.resize(plan.slot_of.size());
  buffer_of_.assign(plan.slot_of.size(), no_buffer);
  for (const auto& [value, constant] : plan.constants) values_[value] = {constant.type, constant.address};
}

JAGREC_INLINE void Executor::release_slots_of(std::span<const void*> owners) {
  std::ranges::sort(owners);
  for (Slot& slot : slots_) {
    if (std::ranges::binary_search(owners, slot.memory.get())) slot = {};
  }
}

JAGREC_INLINE void Executor::run(const Plan& plan, const Target& target, bool keeps_memory) {
  try {
    if (step_times_ == nullptr) {
      for (const PlanStep& step : plan.steps) run_step(plan, step, target);
    } else {
      for (const PlanStep& step : plan.steps) run_timed_step(plan, step, target);
    }
    if (keeps_memory) arena_.grow(target.allocate);
  } catch (...) {
    arena_.reset();
    throw;
  }
  arena_.reset();
}

JAGREC_INLINE void Executor::run_step(const Plan& plan, const PlanStep& step, const Target& target) {
  operands_.clear();
  for (const ValueId operand : step.operands) operands_.push_back(operand == no_value ? TensorRef{} : values_[operand]);
  const Step call(*step.op.definition, step.op.op.get(), operands_, outputs_);
  if (outputs_.size() != step.outputs.size()) {
    fail(step.op.definition->name, "expected the ", step.outputs.size(), " outputs that were traced, got ",
         outputs_.size());
  }
  // A result is a view only of its own slot.
  const bool may_view = step.outputs.size() == 1 && !step.operands.empty() && step.operands[0] != no_value &&
                        (plan.slot_of[step.outputs[0]] == Plan::no_slot ||
                         plan.slot_of[step.outputs[0]] == plan.slot_of[step.operands[0]]);
  if (may_view && call.make_view()) {
    const Index buffer = buffer_of_[step.outputs[0]] = buffer_of_[step.operands[0]];
    if (buffer != no_buffer) arena_.add_user(buffer);
  } else {
    const auto allocate = [&](Index output, const TensorType& type) {
      const ValueId value = step.outputs[output];
      if (plan.slot_of[value] != Plan::no_slot) return reserve(slots_[plan.slot_of[value]], type.bytes(), target);
      buffer_of_[value] = arena_.take(type.bytes(), target.allocate);
      return arena_.address_of(buffer_of_[value]);
    };
    call.run(target.backend, scratch_, allocate, communicator_.get(), step.prepared.get());
  }
  for (std::size_t i = 0; i < outputs_.size(); ++i) values_[step.outputs[i]] = outputs_[i];
  for (const ValueId value : step.last_uses) {
    if (buffer_of_[value] != no_buffer) arena_.remove_user(buffer_of_[value]);
  }
}

[[gnu::cold]] JAGREC_INLINE void Executor::run_timed_step(const Plan& plan, const PlanStep& step,
                                                          const Target& target) {
  const auto start = std::chrono::steady_clock::now();
  run_step(plan, step, target);
  const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
  step_times_->push_back({step.op.definition->name, outputs_.empty() ? TensorType{} : outputs_[0], elapsed.count()});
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
  return total;
}

JAGREC_INLINE void Executor::release() {
  arena_ = {};
  slots_.clear();
  scratch_ = {};
}

}  // namespace jagrec::detail
