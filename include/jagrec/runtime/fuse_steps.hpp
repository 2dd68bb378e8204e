#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <vector>

#include "jagrec/ops/elementwise_op.hpp"
#include "jagrec/ops/linear.hpp"
#include "jagrec/ops/strided.hpp"
#include "jagrec/runtime/plan.hpp"

namespace jagrec::detail {

/// Folds steps into the one step that reads their output, so that it never goes to memory. No bit of a result changes.
class StepFusion {
 public:
  /// There is still a step for each of the graph's nodes, with a null op if it is not to run. So has one that is
  /// folded.
  StepFusion(const Graph& graph, const OpSet& ops, std::vector<PlanStep>& steps)
      : graph_(graph), ops_(ops), steps_(steps), producer_(graph.types().size(), none), reader_(producer_) {
    for (Index i = 0; i < std::ssize(steps); ++i) {
      for (const ValueId output : graph.nodes()[i].outputs) producer_[output] = i;
      for (const ValueId operand : graph.nodes()[i].operands) {
        if (operand != no_value) reader_[operand] = reader_[operand] == none || reader_[operand] == i ? i : several;
      }
    }
    for (const ValueId output : graph.outputs()) reader_[output] = several;
  }

  /// Joins elementwise steps on floats into chains.
  void fuse_elementwise(Index reader) {
    if (!is_chain_on_floats(reader)) return;
    const Node& node = graph_.nodes()[reader];
    for (const ValueId operand : node.operands) {
      const Index supplier = sole_supplier(operand);
      // One that is broadcast would be computed again for each of its copies.
      if (supplier == none || graph_.types()[operand].shape != graph_.types()[node.outputs[0]].shape) continue;
      if (is_chain_on_floats(supplier)) prepend(steps_[supplier], steps_[reader]);
    }
  }

  /// Has a matmul read its right operand transposed, in place of a transposed copy.
  void fold_transpose(Index reader) {
    const Node& node = graph_.nodes()[reader];
    if (!steps_[reader].op.op || node.op != MatMul::name || node.operands[0] == node.operands[1]) return;
    const Index supplier = sole_supplier(node.operands[1]);
    if (supplier == none || graph_.nodes()[supplier].op != PermuteAxes::name) return;
    if (!from_attribute<PermuteAxes>(graph_.nodes()[supplier].attributes).is_transpose()) return;
    auto product = from_attribute<MatMul>(node.attributes);
    product.transpose_right = !product.transpose_right;
    steps_[reader].op = ops_.instantiate({node.op, to_attribute(product)});
    steps_[reader].operands[1] = steps_[supplier].operands[0];
    steps_[supplier].op = {};
  }

  /// Has a product apply the ReLU after it, or on the CPU that one's gradient, as it stores its output.
  void finish_in_product(Index reader) {
    if (!is_chain_on_floats(reader)) return;
    const Node& node = graph_.nodes()[reader];
    const Index supplier = sole_supplier(node.operands[0]);
    if (supplier == none) return;
    PlanStep& step = steps_[reader];
    PlanStep& product = steps_[supplier];
    const ElementwiseFunction function = as_elementwise(step.op)->links[0].function;
    if (function == ElementwiseFunction::relu && product.op.definition->with_relu != nullptr) {
      step.op = {product.op.definition->with_relu, std::make_shared<const LinearRelu>()};
    } else if (function == ElementwiseFunction::gate && product.op.definition == &definition_of<MatMul, Cpu> &&
               node.operands[0] != node.operands[1] && graph_.types()[node.operands[0]].shape.rank() == 2 &&
               is_same_size(graph_.sizes(node.operands[0]), graph_.sizes(node.operands[1]))) {
      const GatedMatMul gated{*static_cast<const MatMul*>(product.op.op.get())};
      step.op = {&definition_of<GatedMatMul, Cpu>, std::make_shared<const GatedMatMul>(gated)};
      product.operands.push_back(node.operands[1]);
    } else {
      return;
    }
    step.operands = product.operands;
    product.op = {};
  }

 private:
  static constexpr Index none = -1;
  static constexpr Index several = -2;

  /// The step that makes a value, if it is to run and only one reads the value.
  Index sole_supplier(ValueId value) const {
    const Index step = reader_[value] == several ? none : producer_[value];
    return step != none && steps_[step].op.op ? step : none;
  }

  bool is_chain_on_floats(Index step) const {
    const Elementwise* const op = steps_[step].op.op ? as_elementwise(steps_[step].op) : nullptr;
    return op != nullptr && op->last_row().types != ElementwiseTypes::loss &&
           graph_.types()[graph_.nodes()[step].operands.back()].dtype == DType::float32;
  }

  /// Puts the links of `first` before those of `second`, if one chain has room for them all.
  static void prepend(PlanStep& first, PlanStep& second) {
    const Elementwise& head = *as_elementwise(first.op);
    const Elementwise& tail = *as_elementwise(second.op);
    std::vector<ValueId> operands = first.operands;
    for (const ValueId operand : second.operands) {
      if (operand != first.outputs[0] && std::ranges::count(operands, operand) == 0) operands.push_back(operand);
    }
    if (std::ssize(operands) > Elementwise::most_operands ||
        head.link_count + tail.link_count > Elementwise::most_links) {
      return;
    }
    const auto renumbered = [&](int old) -> Index {
      if (old >= Elementwise::most_operands) return old + head.link_count;
      if (second.operands[old] == first.outputs[0]) return Elementwise::most_operands + head.link_count - 1;
      return std::ranges::find(operands, second.operands[old]) - operands.begin();
    };
    Elementwise chain = head;
    for (int i = 0; i < tail.link_count; ++i) {
      Elementwise::Link& link = chain.links[chain.link_count++];
      link = tail.links[i];
      for (std::uint8_t& from : link.registers) from = static_cast<std::uint8_t>(renumbered(from));
    }
    second.op.op = std::make_shared<const Elementwise>(chain);
    second.operands = std::move(operands);
    first.op = {};
  }

  const Graph& graph_;
  const OpSet& ops_;
  std::vector<PlanStep>& steps_;
  std::vector<Index> producer_;  // For each value.
  std::vector<Index> reader_;
};

}  // namespace jagrec::detail
