#pragma once

#include <cmath>
#include <concepts>
#include <optional>
#include <type_traits>
#include <utility>

#include "jagrec/graph/trace.hpp"
#include "jagrec/pytree/flatten.hpp"
#include "jagrec/pytree/map.hpp"
#include "jagrec/train/gradients.hpp"
#include "jagrec/train/optimizer.hpp"

namespace jagrec {

/// Anything whose `next()` gives a std::optional batch, which is empty at the end of the data.
template <class T>
concept BatchSource = detail::is_instance<decltype(std::declval<T&>().next()), std::optional>;

/// Trains a model a batch at a time: forward, backward, update. The model takes a batch and returns its loss, alone or
/// as the first tensor of a pytree. The pipeline shares the model's weights, so the caller's model is the one trained.
///
///     TrainPipeline pipeline(model, Adagrad{.learning_rate = 0.02F});
///     while (const auto loss = pipeline.progress(reader)) std::cout << loss->item() << '\n';
template <class Model>
class TrainPipeline {
  using B = detail::BackendOf<Model>;

 public:
  TrainPipeline(Model model, Optimizer<B> optimizer, GradientRules<B> rules = builtin_gradient_rules<B>())
      : model_(std::move(model)), optimizer_(std::move(optimizer)), rules_(std::move(rules)) {
    if constexpr (detail::Queued<B>) {
      if (const auto weights = state_dict(model_); weights.size() > 0) backend_ = weights.values().front().backend();
    }
  }

  /// Trains on one batch, and returns what the model returned for it before the update. The first batch is traced, and
  /// later ones must have its structure. If the batch is bad, or its loss or a gradient is not finite, this throws and
  /// leaves the weights as they were; training can go on with the next. A batch on another backend than the model's,
  /// such as a reader's, is moved there first.
  template <class... Batch>
  auto step(const Batch&... batch) {
    if constexpr ((std::same_as<detail::Rebound<Batch, B>, Batch> && ...)) {
      return step_here(batch...);
    } else {
      return step_here(to(batch, backend_)...);
    }
  }

  /// Trains on the source's next batch. At the end of the data it returns nothing, and may then be given more.
  template <BatchSource Source>
  auto progress(Source& source) {
    const auto batch = source.next();
    return batch ? std::optional(step(*batch)) : std::nullopt;
  }

  const Model& model() const { return model_; }
  const Optimizer<B>& optimizer() const { return optimizer_; }

 private:
  template <class... Batch>
  auto step_here(const Batch&... batch) {
    using Result = std::remove_cvref_t<std::invoke_result_t<const Model&, const Batch&...>>;
    // Until a step has succeeded, a bad batch must not fix the structure of the rest.
    if (optimizer_.steps() == 0 || !program_) program_.emplace(trace(model_, batch...), rules_);
    const ResultAndGradients<Result, B> outcome = program_->template run<Result>(workspace_, batch...);
    if (const float loss = pytree::flatten(outcome.result).leaves.front().template as<float>().item();
        !std::isfinite(loss)) {
      detail::fail("TrainPipeline", "expected a finite loss, got ", loss);
    }
    Result result = clone(outcome.result);
    optimizer_.step(outcome.gradients);
    return result;
  }

  Model model_;
  B backend_;
  Optimizer<B> optimizer_;
  GradientRules<B> rules_;
  std::optional<Differentiated<B>> program_;
  Workspace<B> workspace_;
};

}  // namespace jagrec
