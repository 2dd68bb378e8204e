#pragma once

#include <algorithm>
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
#include "jagrec/runtime/serving_plans.hpp"

namespace jagrec::detail {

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
      shared_(packed_, plain_,
              [this](const auto& shared) { return SharedPlan{.plan = plan_of(rewrite_for(shared))}; }) {}

[[gnu::cold]] JAGREC_INLINE Plan ServingPlans::plan_of(const Exported<Cpu>& model) const {
  const Cpu cpu;
  const auto allocate = [&](Index bytes) { return cpu.allocate(bytes); };
  return make_plan(model.graph(), ops_of(model.ops()), states_of(model.parameters().values()), {&cpu, allocate},
                   {.fuses_elementwise = fuses_elementwise_, .is_for_serving = true});
}

[[gnu::cold]] JAGREC_INLINE Exported<Cpu> ServingPlans::rewrite_for(const std::vector<SharedInput>& shared) const {
  return fold_weights(
      PaddingRemoval(fold_weights(SharedWork(packed_, SharedWork::Purpose::serving).run(shared))).run());
}

[[gnu::cold]] JAGREC_INLINE void ServingPlans::warm_up_like(const ServingPlans& other) const {
  shared_.make_like(other.shared_);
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
  const InputTies& ties = shared_.ties();
  SharingPattern pattern;
  std::vector<std::string> names;
  for (std::size_t i = 0; i < ties.of_port.size(); ++i) {
    const Port& port = plain_.inputs.ports[i];
    const bool is_batch = port.kind == ValueKind::keyed_jagged_tensor;
    const bool can_share = ties.of_port[i] != RowTie::none || ties.values_entry[i] != InputTies::no_entry;
    if (can_share && !is_batch) names.push_back(port.name);
    pattern.push_back(can_share && (is_batch || shared.contains(port.name)) ? Shared::by_user : Shared::none);
    for (const std::string& key : is_batch ? port.keys : Keys()) {
      if (can_share) names.push_back(key);
      const Shared if_shared = ties.is_read_as_rows[pattern.size()] ? Shared::one_id_by_user : Shared::by_user;
      pattern.push_back(can_share && shared.contains(key) ? if_shared : Shared::none);
    }
  }
  const Keys known(std::move(names));
  for (const std::string& name : shared) {
    if (!known.contains(name))
      fail("inspect", "expected keys or tensors to share among ", known, ", got \"", name, '"');
  }
  if (shared.empty()) pattern.clear();
  const Exported<Cpu> model = rewrite_for(shared_.inputs_of(pattern));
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
