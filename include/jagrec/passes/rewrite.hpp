#pragma once

#include <map>
#include <memory>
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
      : backend_{std::make_shared<Recording<B>>(Recording<B>{data_of(model.graph()), model.ops()})} {
    for (const auto& [path, tensor] : model.parameters())
      parameters_.push_back({path, tensor, std::ssize(parameters_)});
    first_input_ = std::ssize(parameters_);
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

  std::vector<AnyTensor<Traced<B>>> tensors(const std::vector<ValueId>& values) const {
    std::vector<AnyTensor<Traced<B>>> all;
    all.reserve(values.size());
    for (const ValueId value : values) all.push_back(traced_tensor(backend_, value));
    return all;
  }

  /// Whatever uses `old` will use `replacement`, new nodes included.
  void substitute(ValueId old, ValueId replacement) {
    if (old != replacement) substitutes_[old] = replacement;
  }

  Exported<B> finish() && {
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
    for (Index i = 0, inputs = graph().input_spec.leaf_count(); i < inputs; ++i) sources.push_back(first_input_ + i);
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
  ValueId first_input_;
  std::map<ValueId, ValueId> substitutes_;
};

}  // namespace jagrec::detail
