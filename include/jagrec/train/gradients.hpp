#pragma once

#include <algorithm>
#include <any>
#include <concepts>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "jagrec/core/dict.hpp"
#include "jagrec/ops/builtin.hpp"
#include "jagrec/ops/spread.hpp"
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

/// A program that also computes gradients. Like a Program it is immutable, and changes no weight. On the CPU, for a
/// deduplicated batch, it computes what follows from a user's inputs once for that user, forward and backward.
template <Eager B = Cpu>
class Differentiated {
 public:
  Differentiated(const Exported<B>& model, const GradientRules<B>& rules)
      : Differentiated(detail::with_dropout_on(detail::fuse_lookups(detail::narrow_reads(model))), rules, Prepared{}) {}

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
    const auto finish = [&](detail::Unflatten<B> results, const detail::SharedPlan* shared) {
      auto result =
          results.template build<Result>(graph().output_spec().children.front(), {.root = detail::output_root});
      const Layouts& layouts = shared != nullptr ? std::any_cast<const Layouts&>(shared->output_layout) : layouts_;
      return ResultAndGradients<Result, B>{std::move(result), gather(layouts, results.leaves)};
    };
    return detail::ProgramAccess::run(program_, workspace, finish, arguments...);
  }

 private:
  struct Prepared {};

  /// Where one graph's gradients are.
  struct Layouts {
    std::vector<detail::GradientLayout> of_parameter;
    Keys paths;

    explicit Layouts(const detail::GradientGraph<B>& built) : of_parameter(built.layouts) {
      std::vector<std::string> own;
      own.reserve(of_parameter.size());
      for (const detail::GradientLayout& layout : of_parameter)
        own.push_back(built.exported.parameters().keys()[layout.parameter]);
      paths = std::move(own);
    }
  };

  Differentiated(const Exported<B>& model, const GradientRules<B>& rules, Prepared /*tag*/)
      : Differentiated(detail::BackwardPass<B>(model, rules).run()) {
    if constexpr (std::same_as<B, Cpu>) {
      if (std::ranges::count(program_.inputs(), ValueKind::keyed_jagged_tensor, &Port::kind) == 0) return;
      const auto planner = [model, rules, plain = layouts_](const auto& shared) {
        return plan_shared(model, rules, plain, shared);
      };
      detail::ProgramAccess::share_with(
          program_, std::make_shared<const detail::SharedPlans>(model, detail::ProgramAccess::plan(program_), planner));
    }
  }

  explicit Differentiated(const detail::GradientGraph<B>& built) : program_(built.exported), layouts_(built) {}

  /// The backward pass of a model that computes shared values once computes their gradients once too.
  [[gnu::cold]] static detail::SharedPlan plan_shared(const Exported<B>& model, GradientRules<B> rules,
                                                      const Layouts& plain,
                                                      const std::vector<detail::SharedInput>& shared) {
    rules.template add<detail::Spread, detail::JoinColumns>();
    const Exported<B> forward = detail::share_for_training(model, shared);
    const detail::GradientGraph<B> built = detail::BackwardPass<B>(forward, rules).run();
    // Sharing may drop what the loss does not read. But to an optimizer, a gradient of zero is not the same as none.
    const auto has_same_terms = [](const detail::GradientLayout& a, const detail::GradientLayout& b) {
      return a.parameter == b.parameter && a.sparse.size() == b.sparse.size() &&
             (a.dense == detail::GradientLayout::absent) == (b.dense == detail::GradientLayout::absent);
    };
    return {.plan = detail::ProgramAccess::plan(Program<B>(built.exported)),
            .graph_outputs = built.exported.graph().outputs(),
            .output_layout = Layouts(built),
            .is_usable = std::ranges::equal(built.layouts, plain.of_parameter, has_same_terms)};
  }

  Gradients<B> gather(const Layouts& layouts, std::span<const AnyTensor<B>> tensors) const {
    const auto at = [&](Index i) { return i == detail::GradientLayout::absent ? AnyTensor<B>() : tensors[i]; };
    std::vector<Gradient<B>> gradients;
    gradients.reserve(layouts.of_parameter.size());
    for (const detail::GradientLayout& layout : layouts.of_parameter) {
      Gradient<B>& gradient = gradients.emplace_back();
      gradient.parameter_ = program_.parameters().values()[layout.parameter];
      gradient.dense_ = at(layout.dense);
      for (const detail::SparseTerm<Index>& term : layout.sparse) gradient.sparse_.push_back(term.transform(at));
    }
    return {layouts.paths, std::move(gradients)};
  }

  Program<B> program_;
  Layouts layouts_;
};

/// Compiles a traced or loaded model together with its backward pass. The first tensor that the model returns is the
/// loss, and must be a scalar. Throws if a parameter reaches it through an op that has no gradient rule.
template <Eager B>
Differentiated<B> differentiate(const Exported<B>& model, const GradientRules<B>& rules = builtin_gradient_rules<B>()) {
  return {model, rules};
}

}  // namespace jagrec
