#pragma once

#include <concepts>
#include <memory>
#include <optional>
#include <utility>

#include "jagrec/train/pipeline_base.hpp"

namespace jagrec {

/// Trains a model a batch at a time: forward, backward, update. The model takes a batch and returns its loss, alone or
/// as the first tensor of a pytree. The pipeline shares the model's weights, so the caller's model is the one trained.
///
///     TrainPipeline pipeline(model, Adagrad{.learning_rate = 0.02F});
///     while (const auto loss = pipeline.progress(reader)) std::cout << loss->item() << '\n';
///
/// With a Sharding, every call is collective, and an error on any rank ends the job: each rank's call throws it.
template <class Model>
class TrainPipeline : public detail::PipelineBase<Model> {
  using Base = detail::PipelineBase<Model>;
  using B = detail::BackendOf<Model>;

 public:
  TrainPipeline(Model model, Optimizer<B> optimizer, PipelineOptions<B> options = {})
      : Base(std::move(model), std::move(optimizer), std::move(options)) {}

  /// Trains on one batch, and returns what the model returned for it before the update. The first batch is traced, and
  /// later ones must have its structure. If the batch is bad, or its loss or a gradient is not finite, this throws and
  /// leaves the weights as they were; in one process, training can go on with the next. A batch on another type of
  /// backend than the model's, such as a reader's beside a GPU, is moved there first. Otherwise the step runs on the
  /// backend of the batch's first tensor, with its threads and options.
  template <class... Batch>
  auto step(const Batch&... batch) {
    return detail::or_abort(this->communicator(), [&] { return step_here(moved_here(batch)...); });
  }

  /// Trains on the source's next batch. At the end of the data it returns nothing, and may then be given more. A rank
  /// whose data ends before another's goes on with batches of no samples.
  template <BatchSource Source>
  auto progress(Source& source) {
    return detail::or_abort(this->communicator(), [&] {
      const auto own = feed_.next(source);
      const auto batch = detail::keep_in_step(this->communicator(),
                                              own ? std::optional(moved_here(*own)) : std::nullopt, this->backend());
      if (!batch) feed_.restart();
      return batch ? std::optional(step_here(*batch)) : std::nullopt;
    });
  }

 private:
  template <class Batch>
  decltype(auto) moved_here(const Batch& batch) const {
    if constexpr (std::same_as<detail::Rebound<Batch, B>, Batch>) {
      return batch;
    } else {
      return to(batch, this->backend());
    }
  }

  template <class... Batch>
  auto step_here(const Batch&... batch) {
    if (!this->has_run())
      stages_ = this->make_stages(trace(this->model(), batch...), this->communicator(), this->backend());
    const auto carried = stages_->input.template run<typename Base::Carried>(input_workspace_, batch...);
    return this->template compute<typename Base::template ResultOf<Batch...>>(*stages_, carried);
  }

  detail::BatchFeed feed_;
  std::shared_ptr<detail::Stages<B>> stages_;
  Workspace<B> input_workspace_;
};

}  // namespace jagrec
