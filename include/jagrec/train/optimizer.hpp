#pragma once

#include <cmath>
#include <concepts>
#include <cstddef>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <tuple>
#include <utility>
#include <variant>
#include <vector>

#include "jagrec/dist/communicator.hpp"
#include "jagrec/ops/update.hpp"
#include "jagrec/train/gradients.hpp"

namespace jagrec {

struct OptimizerOptions {
  /// Whether a 16-bit weight's new value is rounded up or down at random, so that small steps count on average. The
  /// choice is the same on every run. Otherwise it is rounded to nearest, and a step below half its last place is lost.
  bool stochastic_rounding = true;
  /// If the norm of all gradients together is above this, they are scaled down to it, as by PyTorch's
  /// `clip_grad_norm_`. Tables count, on every rank.
  std::optional<float> max_gradient_norm{};
  /// Warm-up and decay, of both learning rates.
  LearningRateSchedule schedule{};
  /// Whether a step on a GPU goes without waiting for it, so that the host runs ahead and a CudaGraph can hold the
  /// step. The GPU then counts the steps, and skips one that is bad. Its error is thrown by the next call that waits.
  bool capturable = false;
};

struct LearningRates {
  float dense = 0;
  float tables = 0;
  JAGREC_FIELDS(dense, tables)

  bool operator==(const LearningRates&) const = default;
};

namespace detail {

/// By path, the tables of which this rank holds only a block.
using TableBlocks = std::map<std::string, PlaceInTable>;

inline float learning_rate_of(const UpdateRule& any_rule) {
  return std::visit([](const auto& rule) { return rule.learning_rate; }, any_rule);
}

inline UpdateRule with_learning_rate(UpdateRule any_rule, float rate) {
  std::visit([rate](auto& rule) { rule.learning_rate = rate; }, any_rule);
  return any_rule;
}

inline void check_learning_rate(float rate) {
  if (rate < 0 || !std::isfinite(rate)) fail("Optimizer", "expected a learning rate of 0 or more, got ", rate);
}

inline void check_rule(const UpdateRule& any_rule) {
  const auto expect = [](bool holds, std::string_view what, float value) {
    if (!holds || !std::isfinite(value)) fail("Optimizer", "expected ", what, ", got ", value);
  };
  std::visit(
      [&]<class Rule>(const Rule& rule) {
        check_learning_rate(rule.learning_rate);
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
  Optimizer(const UpdateRule& dense, const UpdateRule& tables, const OptimizerOptions& options = {})
      : dense_rule_(dense), table_rule_(tables), options_(options) {
    detail::check_rule(dense);
    detail::check_rule(tables);
    options.schedule.factor(0);
    if (!(options.max_gradient_norm.value_or(1) > 0)) {
      detail::fail("Optimizer", "expected a max_gradient_norm above 0, got ", *options.max_gradient_norm);
    }
  }

  Optimizer(Optimizer&&) noexcept = default;
  Optimizer& operator=(Optimizer&&) noexcept = default;

  /// Throws, with every weight and all state as they were, if a gradient is not finite, or so large that its square
  /// might not be, or if memory runs out. No other thread may use the weights meanwhile. On a GPU it waits
  /// for the gradients, unless it is `capturable`, and queues the update.
  void step(const Gradients<B>& gradients) {
    if (gradients.size() == 0)
      detail::fail("Optimizer", "expected gradients, got none: the loss reaches no trainable parameter");
    apply(gradients);
  }

  /// How many steps have succeeded. It waits if a GPU counts them.
  Index steps() const { return on_device_ ? on_device_->steps.item() : steps_; }

  /// For the steps from the next on. All state is kept. Throws, with nothing changed, unless the rates are finite and 0
  /// or more.
  void set_learning_rate(float rate) { set_learning_rate(rate, rate); }
  void set_learning_rate(float dense, float tables) {
    detail::check_learning_rate(dense);
    detail::check_learning_rate(tables);
    set_rates_ = LearningRates{dense, tables};
    send_rates();
  }

  /// Those that the next step will use, before any schedule's factor.
  LearningRates learning_rates() const {
    return set_rates_.value_or(
        LearningRates{detail::learning_rate_of(dense_rule_), detail::learning_rate_of(table_rule_)});
  }

 private:
  template <class Model>
  friend class detail::PipelineBase;
  friend detail::TrainingState<B>;

  void apply(const Gradients<B>& gradients, const detail::TableBlocks& blocks = {}, const Communicator& ranks = {}) {
    const float factor = options_.max_gradient_norm ? clipping_factor(gradients, blocks, ranks) : 1;
    if (gradients.size() == 0) return set_steps(steps() + 1);
    update_all(factor < 1 ? scaled(gradients, factor) : gradients, blocks);
    ++steps_;
  }

  /// Null unless a GPU counts the steps. The count is made on first use, on `backend`, which is the weights'.
  const Index* steps_on_device([[maybe_unused]] const B& backend) {
    if constexpr (detail::Queued<B>) {
      if (options_.capturable && !on_device_) {
        on_device_ = OnDevice{Tensor<Index, B>::empty({}, backend), Tensor<float, B>::empty({2}, backend)};
        set_steps(steps_);
        send_rates();
      }
    }
    return on_device_ ? on_device_->steps.data() : nullptr;
  }

  // These write in place, where a captured graph reads.

  void set_steps(Index steps) {
    steps_ = steps;
    if constexpr (detail::Queued<B>) {
      if (on_device_)
        on_device_->steps.backend().copy_from_host(on_device_->steps.mutable_data(), &steps, sizeof steps);
    }
  }

  void send_rates() {
    if constexpr (detail::Queued<B>) {
      const LearningRates rates = learning_rates();
      if (on_device_)
        on_device_->rates.backend().copy_from_host(on_device_->rates.mutable_data(), &rates, sizeof rates);
    }
  }

  /// Collective. It is 1 if a gradient is not finite, which the update then reports.
  float clipping_factor(const Gradients<B>& gradients, const detail::TableBlocks& blocks,
                        const Communicator& ranks) const {
    double squares = 0;
    double of_own_blocks = 0;
    for (const auto& [path, gradient] : gradients)
      (blocks.contains(path) ? of_own_blocks : squares) += std::pow(gradient.norm(), 2);
    for (const double of_rank : ranks.all_gather(of_own_blocks)) squares += of_rank;
    return std::isfinite(squares) ? static_cast<float>(*options_.max_gradient_norm / (std::sqrt(squares) + 1e-6)) : 1;
  }

  static Gradients<B> scaled(const Gradients<B>& gradients, float factor) {
    std::map<const void*, AnyTensor<B>> known;  // The tables of a collection share one output gradient.
    const auto scale = [&](AnyTensor<B>& tensor) {
      if (!tensor.type().present() || tensor.numel() == 0) return;
      AnyTensor<B>& result = known[detail::ref_of(tensor).address];
      if (result.type() != tensor.type()) result = Tensor<float, B>(tensor) * factor;
      tensor = result;
    };
    std::vector<Gradient<B>> all = gradients.values();
    for (Gradient<B>& gradient : all) {
      scale(gradient.dense_);
      for (auto& term : gradient.sparse_) scale(term.output_gradient);
    }
    return {gradients.keys(), std::move(all)};
  }

  void update_all(const Gradients<B>& gradients, const detail::TableBlocks& blocks) {
    const B& backend = gradients.values().front().backend();
    std::vector<detail::ParameterUpdate> updates;
    std::vector<std::vector<detail::SparseTerm<TensorRef>>> sparse_terms;
    std::vector<Tensor<float, B>> merged;
    detail::QueueOrder<B> order(backend);
    for (Index i = 0; i < gradients.size(); ++i) {
      const Gradient<B>& gradient = gradients.values()[i];
      detail::ParameterUpdate& update = updates.emplace_back(prepare(gradients.keys()[i], gradient, order));
      update.rounding = rounding_of(gradients.keys()[i], update.weight, blocks);
      if (gradient.is_sparse()) {
        update.sparse = sparse_terms.emplace_back(gradient.sparse_refs());
      } else {
        update.dense =
            detail::ref_of<B>(gradient.sparse_.empty() ? gradient.dense_ : merged.emplace_back(gradient.to_dense()));
      }
    }
    scratch_.reset();
    if constexpr (detail::Queued<B>) {
      // Scratch memory is used and freed in one queue's order.
      if (std::exchange(scratch_backend_, backend) != backend) scratch_ = {};
      std::optional<detail::StepOnDevice> step;
      if (steps_on_device(gradients.values().front().parameter().backend()) != nullptr) {
        order.add(on_device_->steps);
        step = {on_device_->steps.mutable_data(), on_device_->rates.data(), options_.schedule};
      }
      order.start();
      apply_updates(backend, updates, scratch_, step);
      order.finish();
      if (detail::HeldMemory* const held = memory_of_graph(backend)) {
        scratch_.share_memory(*held);
        held->push_back(std::make_shared<const std::tuple<Gradients<B>, State, std::optional<OnDevice>>>(
            gradients, state_, on_device_));
      }
    } else {
      apply_updates(backend, updates, scratch_);
    }
  }

  detail::WeightRounding rounding_of(const std::string& path, const TensorRef& weight,
                                     const detail::TableBlocks& blocks) const {
    if (!options_.stochastic_rounding || weight.dtype == DType::float32) return {};
    const auto block = blocks.find(path);
    return {path, steps_ + 1, block != blocks.end() ? block->second : detail::PlaceInTable{0, weight.shape.numel(1)}};
  }

  /// All of a parameter's update but its gradient and rounding. State is made on first use.
  detail::ParameterUpdate prepare(const std::string& path, const Gradient<B>& gradient, detail::QueueOrder<B>& order) {
    const AnyTensor<B>& parameter = gradient.parameter();
    order.add(parameter);
    const LearningRates rates = learning_rates();
    const float factor = options_.schedule.factor(steps_);
    detail::ParameterUpdate update{.name = path,
                                   .rule = gradient.sparse_.empty()
                                               ? detail::with_learning_rate(dense_rule_, rates.dense * factor)
                                               : detail::with_learning_rate(table_rule_, rates.tables * factor),
                                   .step = steps_ + 1,
                                   .weight = detail::ref_of(parameter),
                                   .has_table_rate = !gradient.sparse_.empty()};
    const std::vector<Shape> shapes = detail::state_shapes(update.rule, parameter.shape());
    std::vector<Tensor<float, B>>& state = state_[path];
    for (std::size_t i = 0; i < shapes.size(); ++i) {
      if (i == state.size()) state.push_back(Tensor<float, B>::zeros(shapes[i], detail::on_heap(gradient.backend())));
      if (state[i].shape() != shapes[i]) {
        detail::fail("Optimizer", "expected ", path, " to keep its shape, got ", parameter.type(),
                     "; use one optimizer for each model");
      }
      order.add(state[i]);
      update.state[i] = state[i].mutable_data();
    }
    return update;
  }

  using State = std::map<std::string, std::vector<Tensor<float, B>>>;

  struct OnDevice {
    Tensor<Index, B> steps;
    Tensor<float, B> rates;
  };

  UpdateRule dense_rule_;
  UpdateRule table_rule_;
  OptimizerOptions options_;
  std::optional<LearningRates> set_rates_;  // In place of the rules' own. Unlike those, they are part of a checkpoint.
  State state_;
  Index steps_ = 0;
  std::optional<OnDevice> on_device_;  // Once there is one, `steps_` also counts those that were skipped.
  Scratch scratch_;
  B scratch_backend_;
};

}  // namespace jagrec
