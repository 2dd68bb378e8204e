#pragma once

#include <algorithm>
#include <functional>
#include <utility>

#include "jagrec/passes/serving/share.hpp"
#include "jagrec/runtime/row_ties.hpp"
#include "jagrec/runtime/shared_plans.hpp"

namespace jagrec::detail {

JAGREC_INLINE void bind_users(Executor& executor, const SharedPlan& shared, const Users& users) {
  const auto bind = [&](ValueId value, std::span<const Index> numbers) {
    executor.bind(value, {{DType::int64, {std::ssize(numbers)}}, const_cast<Index*>(numbers.data())});
  };
  bind(shared.user_of_sample, users.user_of_sample());
  bind(shared.sample_of_user, users.sample_of_user());
  for (Index port = 0; port < std::ssize(shared.row_of_user); ++port) {
    if (shared.row_of_user[port] != no_value) bind(shared.row_of_user[port], users.row_of_user(port));
  }
}

/// The values of all of the samples' bags. A batch that is damaged gives any number, and is reported by what reads it.
inline Index count_expanded_values(const PortTensors& batch) {
  const auto& [values, weights, offsets, strides, inverse] = batch;
  const Index bags = offsets.shape[0] - 1;
  Index count = 0;
  for (Index key = 0, first = 0; key < inverse.shape[0]; ++key) {
    for (const Index own : std::span(inverse.data<const Index>() + key * inverse.shape[1], inverse.shape[1])) {
      if (!is_row(own, bags - first)) continue;
      const Integers ends = Integers(offsets) + (first + own);
      if (ends[0] >= 0 && ends[0] <= ends[1] && ends[1] <= values.shape[0]) count += ends[1] - ends[0];
    }
    for (const Index own : std::span(strides.data<const Index>() + key * strides.shape[1], strides.shape[1])) {
      first += std::clamp<Index>(own, 0, bags - first);
    }
  }
  return count;
}

JAGREC_INLINE void expand_hinted_sizes(std::span<TensorRef> inputs, std::span<const SizeHint> hints,
                                       const SharedPlan& shared, std::span<const PortTensors> given, Index samples) {
  const Ports& ports = shared.plan.inputs;
  for (const SizeHint& hint : hints) {
    const auto [port, slot] = ports.place_of_leaf[hint.input];
    const TensorRef& inverse = given[port][JaggedSlot::inverse];
    const bool is_expanded = ports.leaves[port].takes_any_form && inverse.present();
    if (hint.axis != 0 || (!is_expanded && shared.row_of_user[port] == no_value)) continue;
    const Index size = !is_expanded                  ? samples
                       : slot == JaggedSlot::offsets ? inverse.shape.numel() + 1
                                                     : count_expanded_values(given[port]);
    inputs[hint.input].shape = inputs[hint.input].shape.with_size(0, size);
  }
}

[[gnu::cold]] JAGREC_INLINE Exported<Cpu> share_for_training(const Exported<Cpu>& model,
                                                             const std::vector<SharedInput>& shared) {
  return SharedWork(model, SharedWork::Purpose::training).run(shared);
}

[[gnu::cold]] JAGREC_INLINE SharedPlans::SharedPlans(const Exported<Cpu>& model, const Plan& plain, Planner planner)
    : inputs_(input_ports(model.graph())),
      plain_leaves_(plain.inputs.leaves),
      first_hint_with_name_(plain.first_hint_with_name),
      planner_(std::move(planner)),
      ties_(RowTies(model).of_inputs()) {}

[[gnu::cold]] JAGREC_INLINE std::vector<SharedInput> SharedPlans::inputs_of(const SharingPattern& pattern) const {
  std::vector<SharedInput> shared;
  for (std::size_t i = 0; !pattern.empty() && i < ties_.of_port.size(); ++i) {
    if (pattern[ties_.first_entry[i]] == Shared::none) continue;
    const std::vector keys(pattern.begin() + ties_.first_entry[i] + 1, pattern.begin() + ties_.first_entry[i + 1]);
    shared.push_back({inputs_.leaves[i].of_slot, keys});
  }
  return shared;
}

[[gnu::cold]] JAGREC_INLINE SharedPlan SharedPlans::make(const SharingPattern& pattern) const {
  SharedPlan made = planner_(inputs_of(pattern));
  made.pattern = pattern;
  Plan& plan = made.plan;
  plan.inputs = inputs_;
  plan.first_hint_with_name = first_hint_with_name_;
  Index leaf = std::ssize(plan.inputs.place_of_leaf);
  made.user_of_sample = plan.input_values[leaf++];
  made.sample_of_user = plan.input_values[leaf++];
  for (std::size_t i = 0; i < plan.inputs.ports.size(); ++i) {
    const Port& port = plan.inputs.ports[i];
    const bool is_batch = port.kind == ValueKind::keyed_jagged_tensor;
    const bool is_listed = pattern[ties_.first_entry[i]] != Shared::none;
    made.row_of_user.push_back(is_listed && !is_batch ? plan.input_values[leaf++] : no_value);
    PortLeaves& leaves = plan.inputs.leaves[i];
    if (!is_listed || !is_batch || leaves.of_slot[JaggedSlot::inverse] != PortLeaves::absent) continue;
    leaves.takes_any_form = true;
    leaves.of_slot[JaggedSlot::strides] = leaf++;
    leaves.of_slot[JaggedSlot::inverse] = leaf++;
  }
  return made;
}

inline Index count_shared(const SharingPattern& pattern) {
  return std::ssize(pattern) - std::ranges::count(pattern, Shared::none);
}

/// Whether a plan for `known` can run the request, and shares at least nine tenths of what that does.
inline bool is_nearly_as_good(const SharingPattern& known, const Users& users) {
  return std::ranges::equal(known, users.pattern(), std::less_equal()) &&
         std::ranges::equal(users.required(), known, std::less_equal()) &&
         10 * count_shared(known) >= 9 * count_shared(users.pattern());
}

JAGREC_INLINE const SharedPlan* SharedPlans::find(const Users& users) const {
  const int count = plan_count_.load(std::memory_order_acquire);
  for (int i = 0; i < count; ++i) {
    if (plans_[i]->pattern == users.pattern()) return plans_[i].get();
  }
  for (int i = 0; count >= most_exact_plans && i < count; ++i) {
    if (is_nearly_as_good(plans_[i]->pattern, users)) return plans_[i].get();
  }
  return nullptr;
}

JAGREC_INLINE const SharedPlan* SharedPlans::choose(const Users& users, std::span<const PortTensors> given,
                                                    std::shared_ptr<const SharedPlan>& unkept) const {
  // The plain plan would have to allocate a fixed copy of such a batch.
  bool would_convert = false;
  for (std::size_t i = 0; i < given.size(); ++i) {
    const PortLeaves& leaves = plain_leaves_[i];
    would_convert =
        would_convert || (given[i][JaggedSlot::inverse].present() && leaves.of_slot[JaggedSlot::strides] < 0);
  }
  if (!users.share_anything() && (!would_convert || count_shared(users.pattern()) == 0)) return nullptr;
  if (const SharedPlan* const found = find(users)) return found;
  // A few samples share bags by chance, and would not repay the making of one more plan.
  constexpr Index least_saved_samples = 16;
  const bool saves_little = users.samples() - std::ssize(users.sample_of_user()) < least_saved_samples;
  if (plan_count_ >= most_exact_plans && saves_little && count_shared(users.required()) == 0) return nullptr;

  const std::scoped_lock lock(adding_);
  if (const SharedPlan* const found = find(users)) return found;
  const int count = plan_count_;
  if (!latest_ || !is_nearly_as_good(latest_->pattern, users)) {
    // What two requests both share is less likely to be shared by chance.
    SharingPattern common = users.pattern();
    if (count >= most_exact_plans) {
      const SharingPattern& last = latest_ ? latest_->pattern : plans_[count - 1]->pattern;
      for (std::size_t i = 0; i < common.size(); ++i) common[i] = std::min(common[i], last[i]);
    }
    SharedPlan made = make(is_nearly_as_good(common, users) ? common : users.pattern());
    if (count < most_plans) {
      plans_[count] = std::make_unique<const SharedPlan>(std::move(made));
      plan_count_.store(count + 1, std::memory_order_release);
      return plans_[count].get();
    }
    latest_ = std::make_shared<const SharedPlan>(std::move(made));
  }
  unkept = latest_;
  return unkept.get();
}

[[gnu::cold]] JAGREC_INLINE void SharedPlans::make_like(const SharedPlans& other) const {
  const std::scoped_lock lock(adding_);
  for (int i = plan_count_; i < other.plan_count_.load(std::memory_order_acquire); ++i) {
    plans_[i] = std::make_unique<const SharedPlan>(make(other.plans_[i]->pattern));
    plan_count_.store(i + 1, std::memory_order_release);
  }
}

}  // namespace jagrec::detail
