#pragma once

#include <algorithm>
#include <functional>
#include <map>
#include <numeric>
#include <set>
#include <utility>

#include "jagrec/passes/input_needs.hpp"
#include "jagrec/passes/serving/attention_forms.hpp"
#include "jagrec/passes/serving/attention_masks.hpp"
#include "jagrec/passes/serving/drop_padding.hpp"
#include "jagrec/passes/serving/merge.hpp"
#include "jagrec/passes/serving/own_weights.hpp"
#include "jagrec/passes/serving/share.hpp"
#include "jagrec/passes/serving/simplify.hpp"
#include "jagrec/runtime/row_ties.hpp"
#include "jagrec/runtime/serving_plans.hpp"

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
      const Index* const ends = offsets.data<const Index>() + first + own;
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

/// The passes that do not depend on a request.
[[gnu::cold]] inline Exported<Cpu> pack_for_serving(const Exported<Cpu>& given) {
  Rewrite<Cpu> without_leaves(given);
  without_leaves.graph().leaves.clear();
  without_leaves.graph().input_needs = input_needs(given.graph());
  Exported<Cpu> model = std::move(without_leaves).finish();
  model = fold_weights(Simplification(model).run());
  model = InteractionFinding(model).run();
  model = fold_weights(AttentionFinding(model).run());
  model = fold_weights(MaskSimplification(model).run());
  model = fold_weights(LayerPacking(model).run());
  model = fold_weights(LayerMerging(model).run());
  return own_dense_weights(model);
}

[[gnu::cold]] JAGREC_INLINE ServingPlans::ServingPlans(const Exported<Cpu>& model, bool fuses_elementwise)
    : packed_(pack_for_serving(model)),
      fuses_elementwise_(fuses_elementwise),
      plain_(plan_of(rewrite_for({}))),
      ties_(RowTies(packed_).of_inputs()) {}

[[gnu::cold]] JAGREC_INLINE Plan ServingPlans::plan_of(const Exported<Cpu>& model) const {
  const Cpu cpu;
  const auto allocate = [&](Index bytes) { return cpu.allocate(bytes); };
  return make_plan(model.graph(), ops_of(model.ops()), states_of(model.parameters().values()), {&cpu, allocate},
                   {.fuses_elementwise = fuses_elementwise_, .is_for_serving = true});
}

/// An empty pattern shares nothing.
[[gnu::cold]] JAGREC_INLINE Exported<Cpu> ServingPlans::rewrite_for(const SharingPattern& pattern) const {
  std::vector<SharedInput> shared;
  for (std::size_t i = 0; !pattern.empty() && i < ties_.of_port.size(); ++i) {
    if (pattern[ties_.first_entry[i]] == Shared::none) continue;
    const std::vector keys(pattern.begin() + ties_.first_entry[i] + 1, pattern.begin() + ties_.first_entry[i + 1]);
    SharedInput& input = shared.emplace_back(SharedInput{plain_.inputs.leaves[i].of_slot, keys});
    // Without those that the plain plan has added.
    for (Index& leaf : input.leaves) leaf = leaf < std::ssize(plain_.inputs.place_of_leaf) ? leaf : PortLeaves::absent;
  }
  return fold_weights(PaddingRemoval(fold_weights(SharedWork(packed_).run(shared))).run());
}

[[gnu::cold]] JAGREC_INLINE SharedPlan ServingPlans::make(const SharingPattern& pattern) const {
  SharedPlan made{pattern, plan_of(rewrite_for(pattern))};
  Plan& plan = made.plan;
  plan.inputs = input_ports(packed_.graph());
  plan.first_hint_with_name = plain_.first_hint_with_name;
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

JAGREC_INLINE const SharedPlan* ServingPlans::find(const Users& users) const {
  const int count = plan_count_.load(std::memory_order_acquire);
  for (int i = 0; i < count; ++i) {
    if (plans_[i]->pattern == users.pattern()) return plans_[i].get();
  }
  for (int i = 0; count >= most_exact_plans && i < count; ++i) {
    if (is_nearly_as_good(plans_[i]->pattern, users)) return plans_[i].get();
  }
  return nullptr;
}

JAGREC_INLINE const SharedPlan* ServingPlans::choose(const Users& users, std::span<const PortTensors> given,
                                                     std::shared_ptr<const SharedPlan>& unkept) const {
  // The plain plan would have to allocate a fixed copy of such a batch.
  bool would_convert = false;
  for (std::size_t i = 0; i < given.size(); ++i) {
    const PortLeaves& leaves = plain_.inputs.leaves[i];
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

[[gnu::cold]] JAGREC_INLINE void ServingPlans::warm_up_like(const ServingPlans& other) const {
  const std::scoped_lock lock(adding_);
  for (int i = plan_count_; i < other.plan_count_.load(std::memory_order_acquire); ++i) {
    plans_[i] = std::make_unique<const SharedPlan>(make(other.plans_[i]->pattern));
    plan_count_.store(i + 1, std::memory_order_release);
  }
  // A large copy goes around the cache. Without this, the first few requests to a DLRM take three times as long.
  for (const Node& node : packed_.graph().nodes()) {
    if (node.op != PackedLinear::name) continue;
    const TensorRef weight = ref_of(packed_.parameters().values()[node.operands[0]]);
    for (Index at = 0; at < weight.bytes(); at += cache_line_bytes) [[maybe_unused]]
      const char read = weight.data<const volatile char>()[at];
  }
}

/// For each of the graph's nodes, the ops of the plan's step that ends with it. Empty if there is no such step.
[[gnu::cold]] inline std::vector<std::string> step_names(const Graph& graph, const Plan& plan) {
  std::set<ValueId> computed;
  for (const PlanStep& step : plan.steps) computed.insert(step.outputs.begin(), step.outputs.end());
  std::map<ValueId, std::string> fused;
  std::set<ValueId> constants;
  for (const auto& constant : plan.constants) constants.insert(constant.first);
  std::vector<std::string> names;
  for (const Node& node : graph.nodes()) {
    std::string& name = names.emplace_back();
    for (const ValueId operand : node.operands) {
      if (const auto earlier = fused.extract(operand)) name += earlier.mapped() + " + ";
    }
    name += node.op;
    const ValueId output = node.outputs.at(0);
    if (computed.contains(output)) continue;
    if (!constants.contains(output)) fused.emplace(output, name);
    name.clear();
  }
  return names;
}

[[gnu::cold]] JAGREC_INLINE std::vector<StepSummary> ServingPlans::describe(const Keys& shared) const {
  SharingPattern pattern;
  std::vector<std::string> names;
  for (std::size_t i = 0; i < ties_.of_port.size(); ++i) {
    const Port& port = plain_.inputs.ports[i];
    const bool is_batch = port.kind == ValueKind::keyed_jagged_tensor;
    const bool can_share = ties_.of_port[i] != RowTie::none || ties_.values_entry[i] != InputTies::no_entry;
    if (can_share && !is_batch) names.push_back(port.name);
    pattern.push_back(can_share && (is_batch || shared.contains(port.name)) ? Shared::by_user : Shared::none);
    for (const std::string& key : is_batch ? port.keys : Keys()) {
      if (can_share) names.push_back(key);
      const Shared if_shared = ties_.is_read_as_rows[pattern.size()] ? Shared::one_id_by_user : Shared::by_user;
      pattern.push_back(can_share && shared.contains(key) ? if_shared : Shared::none);
    }
  }
  const Keys known(std::move(names));
  for (const std::string& name : shared) {
    if (!known.contains(name))
      fail("inspect", "expected keys or tensors to share among ", known, ", got \"", name, '"');
  }
  if (shared.empty()) pattern.clear();
  const Exported<Cpu> model = rewrite_for(pattern);
  const Graph& graph = model.graph();

  // A step runs for each candidate if it reads one's own inputs, or spreads to them.
  std::vector<bool> is_per_candidate(graph.types().size());
  const Index first_input = model.parameters().size();
  for (Index leaf = 0; leaf < graph.input_spec().leaf_count(); ++leaf) {
    is_per_candidate[first_input + leaf] = graph.types()[first_input + leaf].shape.numel() == dynamic;
  }
  const auto is_input = [&](ValueId value) {
    return value >= first_input && value < first_input + graph.input_spec().leaf_count();
  };
  const Index own_leaves = std::ssize(plain_.inputs.place_of_leaf);
  if (!pattern.empty()) is_per_candidate[first_input + own_leaves + 1] = false;
  const std::vector<std::string> ops = step_names(graph, plan_of(model));
  std::vector<StepSummary> steps;
  for (std::size_t i = 0; i < ops.size(); ++i) {
    const Node& node = graph.nodes()[i];
    // Only these two take one of the lists of users that follow the model's own inputs.
    const bool picks_users = !node.operands.empty() && is_input(node.operands.back()) &&
                             node.operands.back() > first_input + own_leaves &&
                             (node.op == Gather<true>::name || std::ssize(node.operands) > JaggedSlot::count);
    const auto is_own = [&](ValueId value) { return value != no_value && is_per_candidate[value]; };
    const bool runs_once = picks_users || std::ranges::none_of(node.operands, is_own);
    for (const ValueId output : node.outputs) is_per_candidate[output] = !runs_once;
    if (ops[i].empty()) continue;
    StepSummary& step = steps.emplace_back(StepSummary{ops[i], graph.types()[node.outputs.at(0)], runs_once});
    if (node.op != PackedLinear::name) continue;
    const auto layer = from_attribute<PackedLinear>(node.attributes);
    const std::string& path = graph.parameter_paths()[node.operands[0]];
    step.weight = path.substr(0, path.find('#'));
    step.inputs = layer.layout.depth;
    for (const InputRun& run : layer.runs) step.inputs_read += run.count;
  }
  return steps;
}

}  // namespace jagrec::detail
