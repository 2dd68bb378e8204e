#pragma once

#include <algorithm>
#include <string>
#include <utility>
#include <vector>

#include "jagrec/ops/any_lookup.hpp"
#include "jagrec/passes/rewrite.hpp"

namespace jagrec::detail {

/// For each value, whether it follows from the weights alone. A lookup's counts of bad ids change, and so do not.
[[gnu::cold]] inline std::vector<bool> find_fixed_values(const Exported<Cpu>& model) {
  const Graph& graph = model.graph();
  std::vector<bool> is_fixed(graph.types().size());
  std::fill_n(is_fixed.begin(), model.parameters().size(), true);
  for (const Node& node : graph.nodes()) {
    const std::optional<LookupNode> lookup = as_lookup(node);
    if (!lookup) continue;
    const LookupPlan& plan = lookup->plan;
    for (Index i = plan.table_operand(plan.tables().size()); i < plan.operand_count(); ++i)
      is_fixed[node.operands[i]] = false;
  }
  for (const Node& node : graph.nodes()) {
    const auto has_fixed_type = [&](ValueId value) {
      return graph.types()[value].present() && graph.types()[value].shape.numel() != dynamic;
    };
    const bool is_computable =
        ops_of(model.ops())[node.op].traits.is_pure && std::ranges::all_of(node.outputs, has_fixed_type) &&
        std::ranges::all_of(node.operands, [&](ValueId operand) { return operand == no_value || is_fixed[operand]; });
    for (const ValueId output : node.outputs) is_fixed[output] = is_computable;
  }
  return is_fixed;
}

/// Computes what follows from the weights alone, and makes weights of whatever the rest of the graph reads of that. It
/// drops the weights that nothing reads then.
class WeightFolding {
 public:
  [[gnu::cold]] explicit WeightFolding(const Exported<Cpu>& model)
      : model_(model),
        rewrite_(model),
        is_fixed_(find_fixed_values(model)),
        tensors_(model.parameters().values()),
        paths_(model.graph().parameter_paths()),
        readers_(is_fixed_.size()),
        is_result_(is_fixed_.size()) {
    tensors_.resize(is_fixed_.size());
    paths_.resize(is_fixed_.size());
    for (const Node& node : model.graph().nodes()) {
      for (const ValueId operand : node.operands) {
        if (operand != no_value) ++readers_[operand];
      }
    }
    for (const ValueId output : model.graph().outputs()) {
      ++readers_[output];
      is_result_[output] = true;
    }
  }

  [[gnu::cold]] Exported<Cpu> run() && {
    for (const Node& node : model_.graph().nodes()) {
      if (can_fold(node)) fold(node);
    }
    std::erase_if(rewrite_.parameters(), [&](const auto& parameter) { return readers_[parameter.value] == 0; });
    Keys taken = model_.parameters().keys();
    for (ValueId value = model_.parameters().size(); value < std::ssize(tensors_); ++value) {
      if (!tensors_[value].type().present()) continue;
      std::string path = text(paths_[value], '#', value);
      while (taken.contains(path)) path += '#';
      const ValueId weight = rewrite_.backend().recording->add_value(tensors_[value].type());
      rewrite_.parameters().push_back({std::move(path), tensors_[value], weight});
      rewrite_.substitute(value, weight);
    }
    return std::move(rewrite_).finish();
  }

 private:
  /// A result is not folded, since its caller may write to it. Nor is what would make a small file take much memory.
  bool can_fold(const Node& node) {
    Index growth = 0;
    Index largest_operand = 0;
    for (const ValueId operand : node.operands) {
      if (operand == no_value) continue;
      if (!tensors_[operand].type().present()) return false;
      largest_operand = std::max(largest_operand, tensors_[operand].type().bytes());
    }
    for (const ValueId output : node.outputs) {
      if (!is_fixed_[output] || is_result_[output]) return false;
      const Index bytes = model_.graph().types()[output].bytes();
      if (bytes > largest_operand + spare_bytes_ - growth) return false;
      growth += bytes;
    }
    spare_bytes_ -= std::max<Index>(growth - largest_operand, 0);
    return true;
  }

  [[gnu::cold]] void fold(const Node& node) {
    OperandList<Cpu> operands;
    std::string path;
    for (const ValueId operand : node.operands) {
      operands.push_back(operand == no_value ? nullptr : &tensors_[operand]);
      if (path.empty() && operand != no_value) path = paths_[operand];
    }
    const AnyOp op = ops_of(model_.ops()).instantiate(node);
    std::vector<AnyTensor<Cpu>> results = call_eagerly(*op.definition, op.op.get(), Cpu{}, operands);
    for (std::size_t i = 0; i < results.size(); ++i) {
      if (readers_[node.outputs[i]] > 0) tensors_[node.outputs[i]] = std::move(results[i]);
      paths_[node.outputs[i]] = path;
    }
    for (const ValueId operand : node.operands) {
      if (operand != no_value && --readers_[operand] == 0) tensors_[operand] = {};
    }
  }

  const Exported<Cpu>& model_;
  Rewrite<Cpu> rewrite_;
  std::vector<bool> is_fixed_;
  // For each value. A computed one is named after a weight that it came from.
  std::vector<AnyTensor<Cpu>> tensors_;
  std::vector<std::string> paths_;
  std::vector<Index> readers_;  // That have not been folded.
  std::vector<bool> is_result_;
  Index spare_bytes_ = Index{64} << 20;
};

inline Exported<Cpu> fold_weights(const Exported<Cpu>& model) { return WeightFolding(model).run(); }

}  // namespace jagrec::detail
