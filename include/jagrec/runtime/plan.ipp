#pragma once

#include <algorithm>
#include <cstddef>
#include <numeric>
#include <utility>

#include "jagrec/graph/step.hpp"
#include "jagrec/ops/any_lookup.hpp"
#include "jagrec/runtime/fuse_steps.hpp"
#include "jagrec/runtime/plan.hpp"
#include "jagrec/runtime/tiling.hpp"

namespace jagrec::detail {

class PlanMaker {
 public:
  [[gnu::cold]] PlanMaker(const Graph& graph, const OpSet& ops, const Target& target)
      : graph_(graph),
        ops_(ops),
        target_(target),
        value_count_(std::ssize(graph.types())),
        constants_(value_count_),
        is_result_(value_count_) {
    plan_.inputs = input_ports(graph);
    plan_.outputs = output_ports(graph);
    plan_.input_values.resize(graph.input_spec().leaf_count());
    std::iota(plan_.input_values.begin(), plan_.input_values.end(), std::ssize(graph.parameter_paths()));
    plan_.output_values = graph.outputs();
    plan_.first_hint_with_name = first_hint_with_name(graph.hints());
    for (const Node& node : graph.nodes()) plan_.steps.push_back({ops.instantiate(node), node.operands, node.outputs});
    for (const ValueId output : graph.outputs()) is_result_[output] = true;
  }

  [[gnu::cold]] Plan make(std::span<const TensorState> weights, const PlanOptions& options) && {
    for (PlanStep& step : plan_.steps) {
      if (options.folds_constants && can_fold(step)) fold(step);
    }
    StepFusion fusion(graph_, ops_, plan_.steps);
    for (Index i = 0; i < std::ssize(plan_.steps); ++i) {
      if (options.fuses_elementwise && !options.is_for_serving) fusion.finish_in_product(i);
      if (options.fuses_elementwise) fusion.fuse_elementwise(i);
      if (options.folds_transposes) fusion.fold_transpose(i);
    }
    if (options.is_for_serving) std::ranges::copy(weights, constants_.begin());
    for (PlanStep& step : plan_.steps) prepare(step);
    std::ranges::copy(weights, constants_.begin());
    pass_batches_through();
    std::erase_if(plan_.steps, [](const PlanStep& step) { return !step.op.op; });
    if (options.is_for_serving) plan_.tiled = StepTiling(data_of(graph_), plan_.steps).run();
    assign_slots();
    find_last_uses();
    list_operands();
    return std::move(plan_);
  }

 private:
  /// Beyond this, constants are computed in each run, so that a small graph cannot make a large plan.
  static constexpr Index most_constant_bytes = Index{64} << 20;

  bool is_constant(ValueId value) const { return value < std::ssize(constants_) && constants_[value].type.present(); }

  /// A result is not folded: its caller may write to it.
  bool can_fold(const PlanStep& step) const {
    if (!step.op.definition->traits.is_pure) return false;
    for (const ValueId operand : step.operands) {
      if (operand != no_value && !is_constant(operand)) return false;
    }
    Index bytes = constant_bytes_;
    for (const ValueId output : step.outputs) {
      const TensorType& type = graph_.types()[output];
      if (is_result_[output] || !type.present() || type.shape.numel() == dynamic) return false;
      if (type.bytes() > most_constant_bytes - bytes) return false;
      bytes += type.bytes();
    }
    return true;
  }

  /// With the traced types of those that are not constant.
  std::vector<TensorRef> operands_of(const PlanStep& step) const {
    std::vector<TensorRef> operands;
    operands.reserve(step.operands.size());
    for (const ValueId operand : step.operands) {
      operands.push_back(operand == no_value ? TensorRef{}
                                             : TensorRef{graph_.types()[operand], constants_[operand].address});
    }
    return operands;
  }

  void fold(PlanStep& step) {
    const std::vector<TensorRef> operands = operands_of(step);
    std::vector<TensorRef> outputs;
    const auto allocate = [&](Index output, const TensorType& type) {
      constant_bytes_ += type.bytes();
      const std::shared_ptr<void> memory = target_.allocate(type.bytes());
      constants_[step.outputs.at(output)] = {.type = type, .address = memory.get(), .owner = memory};
      return memory.get();
    };
    Scratch scratch;
    Step(*step.op.definition, step.op.op.get(), operands, outputs).run(target_.backend, scratch, allocate);
    step.op = {};
  }

  void prepare(PlanStep& step) const {
    if (!step.op.op || step.op.definition->prepare == nullptr) return;
    step.prepared = step.op.definition->prepare(step.op.op.get(), target_.backend, operands_of(step));
  }

  /// Where a pooled lookup's operands have a batch.
  struct BatchRead {
    PlanStep* step;
    Index first;
  };

  /// A pooled lookup takes fixed and variable batches alike. So a keyed input that nothing else reads need not be
  /// brought into the form that was traced, and a bag that its samples share is pooled once.
  [[gnu::cold]] void pass_batches_through() {
    std::vector<Index> read_counts(value_count_);
    std::vector<std::vector<BatchRead>> reads_by_offsets(value_count_);
    for (std::size_t i = 0; i < plan_.steps.size(); ++i) {
      const Node& node = graph_.nodes()[i];
      for (const ValueId operand : node.operands) {
        if (operand != no_value) ++read_counts[operand];
      }
      const std::optional<LookupNode> lookup = as_lookup(node);
      for (Index first = 0; lookup && lookup->plan.is_pooled() && first < lookup->plan.table_operand(0);
           first += JaggedSlot::count) {
        reads_by_offsets[node.operands[first + JaggedSlot::offsets]].push_back({&plan_.steps[i], first});
      }
    }
    // A hint is about the shapes of one form.
    for (const SizeHint& hint : graph_.hints()) ++read_counts[plan_.input_values[hint.input]];
    for (const ValueId output : graph_.outputs()) ++read_counts[output];

    for (std::size_t port = 0; port < plan_.inputs.ports.size(); ++port) {
      if (plan_.inputs.ports[port].kind != ValueKind::keyed_jagged_tensor) continue;
      PortLeaves& leaves = plan_.inputs.leaves[port];
      const std::vector<BatchRead>& reads = reads_by_offsets[value_of(leaves, JaggedSlot::offsets)];
      if (are_all_reads(reads, leaves, read_counts)) take_any_form(leaves, reads);
    }
  }

  ValueId value_of(const PortLeaves& leaves, Index slot) const {
    return leaves.of_slot[slot] == PortLeaves::absent ? no_value : plan_.input_values[leaves.of_slot[slot]];
  }

  /// Whether `reads` take the port's batch whole, or without its weights, and nothing else reads any of it.
  bool are_all_reads(const std::vector<BatchRead>& reads, const PortLeaves& leaves,
                     const std::vector<Index>& read_counts) const {
    for (Index slot = 0; slot < JaggedSlot::count; ++slot) {
      const ValueId value = value_of(leaves, slot);
      Index count = 0;
      for (const BatchRead& read : reads) {
        const ValueId operand = read.step->operands[read.first + slot];
        if (operand != value && (slot != JaggedSlot::weights || operand != no_value)) return false;
        if (operand == value) ++count;
      }
      if (value != no_value && count != read_counts[value]) return false;
    }
    return true;
  }

  void take_any_form(PortLeaves& leaves, const std::vector<BatchRead>& reads) {
    leaves.takes_any_form = leaves.takes_narrow_offsets = true;
    for (const Index slot : {JaggedSlot::strides, JaggedSlot::inverse}) {
      if (leaves.of_slot[slot] != PortLeaves::absent) continue;
      leaves.of_slot[slot] = std::ssize(plan_.input_values);
      plan_.input_values.push_back(value_count_++);
      for (const BatchRead& read : reads) read.step->operands[read.first + slot] = plan_.input_values.back();
    }
  }

  /// A value of which a result is a view is written straight into that result's slot.
  void assign_slots() {
    plan_.slot_of.assign(value_count_, Plan::no_slot);
    std::vector<bool> is_computed(value_count_);
    for (const PlanStep& step : plan_.steps) {
      for (const ValueId output : step.outputs) {
        is_computed[output] = true;
        if (is_result_[output]) plan_.slot_of[output] = plan_.slot_count++;
      }
    }
    for (auto step = plan_.steps.rbegin(); step != plan_.steps.rend(); ++step) {
      if (!step->op.definition->traits.is_view) continue;
      const ValueId whole = step->operands[0];
      if (is_computed[whole] && plan_.slot_of[whole] == Plan::no_slot)
        plan_.slot_of[whole] = plan_.slot_of[step->outputs[0]];
    }
  }

  /// It also keeps the constants that a step reads.
  [[gnu::cold]] void find_last_uses() {
    std::vector<bool> is_used_later(value_count_);
    for (auto step = plan_.steps.rbegin(); step != plan_.steps.rend(); ++step) {
      for (const std::vector<ValueId>* values : {&step->operands, &step->outputs}) {
        for (const ValueId value : *values) {
          if (value == no_value || is_used_later[value]) continue;
          is_used_later[value] = true;
          if (is_constant(value)) {
            plan_.constants.emplace_back(value, constants_[value]);
          } else {
            step->last_uses.push_back(value);
          }
        }
      }
    }
  }

  [[gnu::cold]] void list_operands() {
    // No size of such a value is dynamic, so a tile too reads it whole.
    const auto is_bound = [&](ValueId value) {
      return value == no_value || (is_constant(value) && constants_[value].type == graph_.types()[value]);
    };
    for (PlanStep& step : plan_.steps) {
      step.first_operand = plan_.operand_count;
      plan_.operand_count += std::ssize(step.operands);
      step.bound.first =
          step.operands.rend() - std::find_if_not(step.operands.rbegin(), step.operands.rend(), is_bound);
    }
  }

  const Graph& graph_;
  const OpSet& ops_;
  const Target& target_;
  Plan plan_;
  Index value_count_;
  std::vector<TensorState> constants_;  // For each of the graph's values.
  std::vector<bool> is_result_;
  Index constant_bytes_ = 0;
};

[[gnu::cold]] JAGREC_INLINE Plan make_plan(const Graph& graph, const OpSet& ops, std::span<const TensorState> weights,
                                           const Target& target, const PlanOptions& options) {
  return PlanMaker(graph, ops, target).make(weights, options);
}

}  // namespace jagrec::detail
