#pragma once

#include <map>
#include <memory>
#include <numeric>
#include <string>
#include <utility>
#include <vector>

#include "jagrec/graph/canonicalize.hpp"
#include "jagrec/graph/exported.hpp"

namespace jagrec::detail {

/// Edits a copy of a model: a pass records new nodes after the old ones, and says which old values they stand for.
/// `finish` puts the nodes in order and drops what is left unused.
template <Eager B>
class Rewrite {
 public:
  explicit Rewrite(const Exported<B>& model)
      : backend_{std::make_shared<Recording>(Recording{data_of(model.graph()), ops_of(model.ops())})} {
    for (const auto& [path, tensor] : model.parameters())
      parameters_.push_back({path, tensor, std::ssize(parameters_)});
    inputs_.resize(model.graph().input_spec().leaf_count());
    std::iota(inputs_.begin(), inputs_.end(), std::ssize(parameters_));
  }

  struct Parameter {
    std::string path;
    AnyTensor<B> tensor;
    ValueId value;
  };

  const Traced<B>& backend() const { return backend_; }
  GraphData& graph() const { return backend_.recording->graph; }

  /// Those that `finish` will keep. A pass may add and rename them, and remove any that nothing uses.
  std::vector<Parameter>& parameters() { return parameters_; }

  /// The value of each leaf of the input spec. A pass may make any values the inputs.
  std::vector<ValueId>& inputs() { return inputs_; }

  /// Adds a node, and returns its outputs.
  template <Op T>
  std::vector<ValueId> record(const T& op, std::vector<ValueId> operands) const {
    backend_.recording->ops.add(definition_of<T, B>);
    return backend_.recording->add_node({std::string(T::name), to_attribute(op), std::move(operands)}).outputs;
  }

  std::vector<AnyTensor<Traced<B>>> tensors(const std::vector<ValueId>& values) const {
    return traced_tensors(backend_, values);
  }

  /// Whatever uses `old` will use `replacement`, new nodes included.
  void substitute(ValueId old, ValueId replacement) {
    if (old != replacement) substitutes_[old] = replacement;
  }

  [[gnu::cold]] Exported<B> finish() && {
    for (Node& node : graph().nodes) apply_substitutes(node.operands);
    for (LeafCall& leaf : graph().leaves) {
      apply_substitutes(leaf.operands);
      apply_substitutes(leaf.outputs);
    }
    apply_substitutes(graph().outputs);

    std::vector<ValueId> sources;
    std::vector<AnyTensor<B>> weights;
    graph().parameter_paths.clear();
    for (const Parameter& parameter : parameters_) {
      sources.push_back(parameter.value);
      weights.push_back(parameter.tensor);
      graph().parameter_paths.push_back(parameter.path);
    }
    sources.insert(sources.end(), inputs_.begin(), inputs_.end());
    Canonicalizer(graph()).run(sources);
    return {std::move(*backend_.recording), std::move(weights)};
  }

 private:
  void apply_substitutes(std::vector<ValueId>& values) const {
    for (ValueId& value : values) {
      while (substitutes_.contains(value)) value = substitutes_.at(value);
    }
  }

  Traced<B> backend_;
  std::vector<Parameter> parameters_;
  std::vector<ValueId> inputs_;
  std::map<ValueId, ValueId> substitutes_;
};

}  // namespace jagrec::detail
