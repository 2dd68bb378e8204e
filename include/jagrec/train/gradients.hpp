#pragma once

#include <string>
#include <utility>
#include <vector>

#include "jagrec/core/dict.hpp"
#include "jagrec/ops/builtin.hpp"
#include "jagrec/ops/update.hpp"
#include "jagrec/passes/dropout.hpp"
#include "jagrec/passes/gradient_graph.hpp"
#include "jagrec/runtime/compile.hpp"

namespace jagrec {

template <Eager B>
class Differentiated;
template <Eager B>
class Optimizer;

namespace detail {
template <Eager B>
class GradientSum;
}

/// The gradient of a loss by one parameter. A table's stays sparse: it refers to the batch and to the gradient of the
/// pooled output, and takes no memory of its own.
template <Eager B = Cpu>
class Gradient {
 public:
  const AnyTensor<B>& parameter() const { return parameter_; }

  /// Whether only lookups use the parameter, so that an optimizer touches only the rows they read.
  bool is_sparse() const { return !dense_.type().present(); }

  /// The whole gradient, shaped like the parameter. It is float even if the parameter has 16 bits.
  Tensor<float, B> to_dense() const {
    Tensor<float, B> total =
        is_sparse() ? Tensor<float, B>::zeros(parameter_.shape(), backend()) : Tensor<float, B>(dense_.clone());
    const std::vector<detail::SparseTerm<TensorRef>> terms = sparse_refs();
    // A step of SGD at a rate of -1 adds the gradient.
    const detail::ParameterUpdate add{
        .rule = Sgd{-1}, .weight = detail::ref_of(total), .sparse = terms, .must_be_bounded = false};
    Scratch scratch;
    apply_updates(backend(), std::span(&add, 1), scratch);
    return total;
  }

  /// The square root of the sum of the whole gradient's squares. For a table it reads only the rows that were looked
  /// up.
  double norm() const {
    if (is_sparse()) {
      const std::vector<detail::SparseTerm<TensorRef>> terms = sparse_refs();
      Scratch scratch;
      return std::sqrt(sparse_squared_norm(
          backend(),
          detail::ParameterUpdate{.weight = detail::ref_of(parameter_), .sparse = terms, .must_be_bounded = false},
          scratch));
    }
    return std::sqrt(sum(square(sparse_.empty() ? Tensor<float, B>(dense_) : to_dense())).item());
  }

 private:
  friend Differentiated<B>;
  friend Optimizer<B>;
  friend detail::GradientSum<B>;

  /// That of the run, which is the batch's.
  const B& backend() const { return sparse_.empty() ? dense_.backend() : sparse_.front().output_gradient.backend(); }

  std::vector<detail::SparseTerm<TensorRef>> sparse_refs() const {
    std::vector<detail::SparseTerm<TensorRef>> refs;
    refs.reserve(sparse_.size());
    for (const auto& term : sparse_) refs.push_back(term.transform(&detail::ref_of<B>));
    return refs;
  }

  AnyTensor<B> parameter_;
  AnyTensor<B> dense_;
  std::vector<detail::SparseTerm<AnyTensor<B>>> sparse_;
};

/// Under their paths, the gradients of the trainable parameters that the loss depends on.
template <Eager B = Cpu>
using Gradients = Dict<Gradient<B>>;

template <class Result, Eager B = Cpu>
struct ResultAndGradients {
  Result result;
  Gradients<B> gradients;
};

/// A program that also computes gradients. Like a Program it is immutable, and changes no weight.
template <Eager B = Cpu>
class Differentiated {
 public:
  Differentiated(const Exported<B>& model, const GradientRules<B>& rules)
      : Differentiated(detail::BackwardPass<B>(detail::with_dropout_on(detail::narrow_reads(model)), rules).run()) {}

  /// The forward and the backward nodes.
  const Graph& graph() const { return program_.graph(); }

  /// As Program::run, with the gradients beside the result.
  template <class Result, class... Arguments>
  ResultAndGradients<Result, B> run(const Arguments&... arguments) const {
    Workspace<B> workspace;
    return run<Result>(workspace, arguments...);
  }

  template <class Result, class... Arguments>
  ResultAndGradients<Result, B> run(Workspace<B>& workspace, const Arguments&... arguments) const {
    auto outputs = program_.template run<std::pair<Result, std::vector<AnyTensor<B>>>>(workspace, arguments...);
    return {std::move(outputs.first), gather(outputs.second)};
  }

 private:
  explicit Differentiated(detail::GradientGraph<B> built)
      : program_(built.exported), parameters_(built.exported.parameters()), layouts_(std::move(built.layouts)) {
    std::vector<std::string> paths;
    paths.reserve(layouts_.size());
    for (const detail::GradientLayout& layout : layouts_) paths.push_back(parameters_.keys()[layout.parameter]);
    paths_ = std::move(paths);
  }

  Gradients<B> gather(const std::vector<AnyTensor<B>>& tensors) const {
    const auto at = [&](Index i) { return i == detail::GradientLayout::absent ? AnyTensor<B>() : tensors[i]; };
    std::vector<Gradient<B>> gradients;
    gradients.reserve(layouts_.size());
    for (const detail::GradientLayout& layout : layouts_) {
      Gradient<B>& gradient = gradients.emplace_back();
      gradient.parameter_ = parameters_.values()[layout.parameter];
      gradient.dense_ = at(layout.dense);
      for (const detail::SparseTerm<Index>& term : layout.sparse) gradient.sparse_.push_back(term.transform(at));
    }
    return {paths_, std::move(gradients)};
  }

  Program<B> program_;
  Dict<AnyTensor<B>> parameters_;
  std::vector<detail::GradientLayout> layouts_;
  Keys paths_;
};

/// Compiles a traced or loaded model together with its backward pass. The first tensor that the model returns is the
/// loss, and must be a scalar. Throws if a parameter reaches it through an op that has no gradient rule.
template <Eager B>
Differentiated<B> differentiate(const Exported<B>& model, const GradientRules<B>& rules = builtin_gradient_rules<B>()) {
  return {model, rules};
}

}  // namespace jagrec
