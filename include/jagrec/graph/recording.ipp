#pragma once

#include <utility>

#include "jagrec/graph/recording.hpp"

namespace jagrec::detail {

JAGREC_INLINE ValueId Recording::add_value(const TensorType& type, const std::vector<Dim>& sizes) {
  // Or a chain of concatenations would double its sizes' terms at each link.
  constexpr Index most_terms = 16;
  std::vector<Dim> own;
  for (int axis = 0; type.shape.numel() == dynamic && axis < type.shape.rank(); ++axis) {
    const DimExpression* const told = axis < std::ssize(sizes) ? sizes[axis].expression() : nullptr;
    if (type.shape[axis] != dynamic) {
      own.emplace_back(type.shape[axis]);
    } else if (told != nullptr && !told->is_unknown && told->term_count <= most_terms) {
      own.push_back(sizes[axis]);
    } else {
      own.push_back(symbolic({graph.sizes.symbol_count++}));
    }
  }
  graph.types.push_back(type);
  graph.sizes.of_value.push_back(std::move(own));
  return std::ssize(graph.types) - 1;
}

JAGREC_INLINE void Recording::add_hint(ValueId value, const SizeHint& hint) {
  graph.hints.push_back(hint);
  if (hint.size.name.empty() || graph.types[value].shape[hint.axis] != dynamic) return;
  const Dim symbol = symbolic({.source = graph.sizes.symbol_count++, .name = hint.size.name});
  const Dim& first = named_sizes.emplace(hint.size.name, symbol).first->second;
  graph.sizes.of_value[value][hint.axis] = first * hint.scale + hint.offset;
}

JAGREC_INLINE const Node& Recording::add_node(Node node) {
  std::vector<TensorRef> operands;
  SymbolicSizes sizes;
  for (const ValueId operand : node.operands) {
    if (operand < no_value || operand >= std::ssize(graph.types)) {
      fail(node.op, "expected operands among the ", graph.types.size(), " earlier values, got %", operand);
    }
    operands.push_back({operand == no_value ? TensorType{} : graph.types[operand]});
    sizes.of_operand.push_back(operand == no_value ? nullptr : &graph.sizes.of_value[operand]);
  }
  if (const auto defaults = ops[node.op].defaults) {
    if (node.attributes.is_null()) node.attributes = defaults();
    if (node.attributes.is<Attribute::Record>()) node.attributes = with_defaults(node.attributes, defaults());
  }
  std::vector<TensorRef> outputs;
  const AnyOp op = ops.instantiate(node);
  op.definition->infer(op.op.get(), Signature(node.op, operands, outputs, sizes));
  sizes.of_output.resize(outputs.size());
  node.outputs.clear();
  for (std::size_t i = 0; i < outputs.size(); ++i) node.outputs.push_back(add_value(outputs[i], sizes.of_output[i]));
  return graph.nodes.emplace_back(std::move(node));
}

}  // namespace jagrec::detail
