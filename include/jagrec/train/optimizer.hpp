#pragma once

#include <cmath>
#include <concepts>
#include <cstddef>
#include <map>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "jagrec/ops/update.hpp"
#include "jagrec/train/gradients.hpp"

namespace jagrec {
namespace detail {

inline void check_rule(const UpdateRule& any_rule) {
  const auto expect = [](bool holds, std::string_view what, float value) {
    if (!holds || !std::isfinite(value)) fail("Optimizer", "expected ", what, ", got ", value);
  };
  std::visit(
      [&]<class Rule>(const Rule& rule) {
        expect(rule.learning_rate >= 0, "a learning rate of 0 or more", rule.learning_rate);
        if constexpr (requires { rule.epsilon; }) expect(rule.epsilon > 0, "an epsilon above 0", rule.epsilon);
        if constexpr (requires { rule.weight_decay; }) {
          expect(rule.weight_decay >= 0, "a weight decay of 0 or more", rule.weight_decay);
        }
        if constexpr (std::same_as<Rule, Adam>) {
          expect(rule.beta1 >= 0 && rule.beta1 < 1, "betas in [0, 1)", rule.beta1);
          expect(rule.beta2 >= 0 && rule.beta2 < 1, "betas in [0, 1)", rule.beta2);
        }
      },
      any_rule);
}

template <class Model>
class PipelineBase;
template <Eager B>
class TrainingState;

}  // namespace detail

/// Applies gradients to their parameters, in place, and keeps each parameter's state under its path. A table's update
/// is sparse and fused: each row that the batch used gets one update from the sum of its gradients, and the other
/// rows and their state are left alone. The result does not depend on the number of threads.
template <Eager B = Cpu>
class Optimizer {
 public:
  /// One rule for every parameter. Throws if a setting is out of range.
  template <std::convertible_to<UpdateRule> Rule>
  Optimizer(const Rule& rule) : Optimizer(rule, rule) {}

  /// One rule for dense parameters, and another for tables.
  Optimizer(const UpdateRule& dense, const UpdateRule& tables) : dense_rule_(dense), table_rule_(tables) {
    detail::check_rule(dense);
    detail::check_rule(tables);
  }

  Optimizer(Optimizer&&) noexcept = default;
  Optimizer& operator=(Optimizer&&) noexcept = default;

  /// Throws, with every weight and all state as they were, if a gradient is not finite, or so large that its square
  /// might not be, or if memory runs out. No other thread may use the weights meanwhile. On a GPU it waits
  /// for the gradients, and queues the update.
  void step(const Gradients<B>& gradients) {
    if (gradients.size() == 0)
      detail::fail("Optimizer", "expected gradients, got none: the loss reaches no trainable parameter");
    apply(gradients);
  }

  /// How many steps have succeeded.
  Index steps() const { return steps_; }

 private:
  template <class Model>
  friend class detail::PipelineBase;
  friend detail::TrainingState<B>;

  void apply(const Gradients<B>& gradients) {
    if (gradients.size() > 0) update_all(gradients);
    ++steps_;
  }

  void update_all(const Gradients<B>& gradients) {
    const B& backend = gradients.values().front().backend();
    std::vector<detail::ParameterUpdate> updates;
    std::vector<std::vector<detail::SparseTerm<TensorRef>>> sparse_terms;
    std::vector<Tensor<float, B>> merged;
    detail::QueueOrder<B> order(backend);
    for (Index i = 0; i < gradients.size(); ++i) {
      const Gradient<B>& gradient = gradients.values()[i];
      detail::ParameterUpdate& update = updates.emplace_back(prepare(gradients.keys()[i], gradient, order));
      if (gradient.is_sparse()) {
        update.sparse = sparse_terms.emplace_back(gradient.sparse_refs());
      } else {
        update.dense =
            detail::ref_of<B>(gradient.sparse_.empty() ? gradient.dense_ : merged.emplace_back(gradient.to_dense()));
      }
    }
    if constexpr (detail::Queued<B>) {
      // Scratch memory is used and freed in one queue's order.
      if (std::exchange(scratch_backend_, backend) != backend) scratch_ = {};
    }
    scratch_.reset();
    order.start();
    apply_updates(backend, updates, scratch_);
    order.finish();
  }

  /// All of a parameter's update but its gradient. State is made on first use.
  detail::ParameterUpdate prepare(const std::string& path, const Gradient<B>& gradient, detail::QueueOrder<B>& order) {
    const AnyTensor<B>& parameter = gradient.parameter();
    order.add(parameter);
    detail::ParameterUpdate update{.name = path,
                                   .rule = gradient.sparse_.empty() ? dense_rule_ : table_rule_,
                                   .step = steps_ + 1,
                                   .weight = detail::ref_of(parameter)};
    const std::vector<Shape> shapes = detail::state_shapes(update.rule, parameter.shape());
    std::vector<Tensor<float, B>>& state = state_[path];
    for (std::size_t i = 0; i < shapes.size(); ++i) {
      if (i == state.size()) state.push_back(Tensor<float, B>::zeros(shapes[i], gradient.backend()));
      if (state[i].shape() != shapes[i]) {
        detail::fail("Optimizer", "expected ", path, " to keep its shape, got ", parameter.type(),
                     "; use one optimizer for each model");
      }
      order.add(state[i]);
      update.state[i] = state[i].mutable_data();
    }
    return update;
  }

  UpdateRule dense_rule_;
  UpdateRule table_rule_;
  std::map<std::string, std::vector<Tensor<float, B>>> state_;
  Index steps_ = 0;
  Scratch scratch_;
  B scratch_backend_;
};

}  // namespace jagrec
