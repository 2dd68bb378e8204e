#pragma once

#include <deque>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "jagrec/ops/elementwise_op.hpp"
#include "jagrec/ops/reshape.hpp"
#include "jagrec/passes/rewrite.hpp"

namespace jagrec::detail {

/// Null unless the op is a T.
template <Op T>
const T* as(const AnyOp& op) {
  return op.definition == &definition_of<T, Cpu> ? static_cast<const T*>(op.op.get()) : nullptr;
}

/// A node, with its op.
struct OpCall : Node {
  AnyOp instance{};

  template <Op T>
  const T* as() const {
    return detail::as<T>(instance);
  }

  /// Nothing unless it is an elementwise op.
  std::optional<ElementwiseFunction> function() const {
    const Elementwise* const chain = instance.op ? as_elementwise(instance) : nullptr;
    return chain != nullptr ? std::optional(chain->links[0].function) : std::nullopt;
  }
};

/// Applies a rule to each node of a model in turn. A rule looks back at what made the node's operands, which have been
/// rewritten already, and may replace the node's outputs. The nodes that it emits get the rule too.
class GraphEditor {
 public:
  using Rule = FunctionRef<void(const OpCall&)>;

  [[gnu::cold]] explicit GraphEditor(const Exported<Cpu>& model)
      : rewrite_(model), old_nodes_(std::ssize(model.graph().nodes())), facts_(model.graph().types().size()) {
    for (const Node& node : model.graph().nodes()) {
      for (const ValueId operand : node.operands) {
        if (operand != no_value) ++facts_[operand].readers;
      }
    }
    for (const ValueId output : model.graph().outputs()) {
      ++facts_[output].readers;
      facts_[output].is_result = true;
    }
    for (const auto& parameter : rewrite_.parameters()) {
      weights_.emplace(parameter.value, parameter);
      paths_.insert(parameter.path);
    }
    old_values_ = std::ssize(facts_);
  }

  [[gnu::cold]] Exported<Cpu> apply(Rule rule) && {
    rule_ = &rule;
    for (Index i = 0; i < old_nodes_; ++i) {
      Node& node = graph().nodes[i];
      for (ValueId& operand : node.operands) operand = current(operand);
      rule(note(node));
    }
    return std::move(rewrite_).finish();
  }

  Rewrite<Cpu>& rewrite() { return rewrite_; }
  GraphData& graph() const { return rewrite_.graph(); }
  TensorType type(ValueId value) const { return value == no_value ? TensorType{} : graph().types[value]; }
  Shape shape(ValueId value) const { return type(value).shape; }
  int rank(ValueId value) const { return shape(value).rank(); }
  Dims sizes(ValueId value) const { return graph().sizes_of(value); }

  /// Whether a rule emitted it.
  bool is_new(ValueId value) const { return value >= old_values_; }

  /// Whether the model reads it just once, and does not return it.
  bool has_one_reader(ValueId value) const { return facts_[value].readers == 1 && !facts_[value].is_result; }

  /// A call of no op, for a parameter or an input.
  const OpCall& producer(ValueId value) const {
    return value == no_value || facts_[value].producer == nullptr ? none_ : *facts_[value].producer;
  }

  /// Null unless the value is a parameter.
  const Rewrite<Cpu>::Parameter* weight(ValueId value) const {
    const auto found = weights_.find(value);
    return found != weights_.end() ? &found->second : nullptr;
  }

  /// Nothing unless the value is a weight with one float.
  std::optional<float> number(ValueId value) const {
    if (weight(value) == nullptr || type(value) != TensorType{DType::float32, {}}) return std::nullopt;
    return *ref_of(weight(value)->tensor).data<const float>();
  }

  /// What stands for a value now.
  ValueId current(ValueId value) const {
    while (value != no_value && facts_[value].replacement != no_value) value = facts_[value].replacement;
    return value;
  }

  ValueId add_value(const TensorType& type) {
    facts_.emplace_back();
    return rewrite_.backend().recording->add_value(type);
  }

  /// The path gets a number if it is taken.
  [[gnu::cold]] ValueId add_weight(std::string path, const AnyTensor<Cpu>& tensor) {
    const ValueId value = add_value(tensor.type());
    while (!paths_.insert(path).second) path = text(path.substr(0, path.rfind('#')), '#', paths_.size(), '.', ++taken_);
    weights_.emplace(value,
                     rewrite_.parameters().emplace_back(Rewrite<Cpu>::Parameter{std::move(path), tensor, value}));
    return value;
  }

  /// Adds a node, which the rule does not see. Its op must be among the model's.
  [[gnu::cold]] const OpCall& add(Node node) {
    const Node& added = rewrite_.backend().recording->add_node(std::move(node));
    facts_.resize(graph().types.size());
    return note(added);
  }

  /// As above, for an op of the library. It returns the first output.
  template <Op T>
  ValueId add(const T& op, std::vector<ValueId> operands) {
    return add(node_of(op, std::move(operands))).outputs.front();
  }

  /// Adds a node and applies the rule to it. It returns what then stands for the outputs.
  [[gnu::cold]] std::vector<ValueId> emit(Node node) {
    const OpCall& call = add(std::move(node));
    (*rule_)(call);
    std::vector<ValueId> outputs = call.outputs;
    for (ValueId& output : outputs) output = current(output);
    return outputs;
  }

  template <Op T>
  ValueId emit(const T& op, std::vector<ValueId> operands) {
    return emit(node_of(op, std::move(operands))).front();
  }

  [[gnu::cold]] ValueId emit(ElementwiseFunction function, std::vector<ValueId> operands) {
    const OpDefinition& definition = elementwise_definitions<Cpu>[static_cast<std::size_t>(function)];
    rewrite_.backend().recording->ops.add(definition);
    return emit({std::string(definition.name), {}, std::move(operands)}).front();
  }

  template <Op T>
  Node node_of(const T& op, std::vector<ValueId> operands) {
    rewrite_.backend().recording->ops.add(definition_of<T, Cpu>);
    return {std::string(T::name), to_attribute(op), std::move(operands)};
  }

  /// A new value takes over what the graph knew of the old one's sizes.
  [[gnu::cold]] void replace(ValueId old, ValueId replacement) {
    if (old == replacement || !type(old).present()) return;
    // A result has memory of its own.
    if (facts_[old].is_result && facts_[replacement].producer == nullptr) replacement = add(Detach{}, {replacement});
    if (is_new(replacement) && weight(replacement) == nullptr) {
      graph().types[replacement] = graph().types[old];
      graph().sizes.of_value[replacement] = graph().sizes.of_value[old];
    }
    facts_[replacement].readers += facts_[old].readers;
    facts_[replacement].is_result = facts_[replacement].is_result || facts_[old].is_result;
    facts_[old].replacement = replacement;
    rewrite_.substitute(old, replacement);
  }

 private:
  struct Facts {
    const OpCall* producer = nullptr;
    ValueId replacement = no_value;
    Index readers = 0;
    bool is_result = false;
  };

  const OpCall& note(const Node& node) {
    const OpCall& call = calls_.emplace_back(OpCall{node, rewrite_.backend().recording->ops.instantiate(node)});
    for (const ValueId output : call.outputs) facts_[output].producer = &call;
    return call;
  }

  Rewrite<Cpu> rewrite_;
  Index old_nodes_;
  Index old_values_ = 0;
  std::vector<Facts> facts_;  // For each value.
  std::deque<OpCall> calls_;
  std::map<ValueId, Rewrite<Cpu>::Parameter> weights_;
  std::set<std::string> paths_;
  Index taken_ = 0;
  const Rule* rule_ = nullptr;
  OpCall none_;
};

/// Where a size's expression names an axis of a value, and not of an operand.
inline Dim size_of_value(ValueId value, int axis) { return symbolic({value, axis}); }

/// Such a size as an op's attributes hold it. The values that it names are found among `operands`, or added to them.
inline Dim bind_size(const Dim& size, std::vector<ValueId>& operands) {
  return substitute(size, [&](const Symbol& symbol) {
    const Index place = std::ranges::find(operands, symbol.source) - operands.begin();
    if (place == std::ssize(operands)) operands.push_back(symbol.source);
    return symbolic({place, symbol.axis});
  });
}

}  // namespace jagrec::detail
