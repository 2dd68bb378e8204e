#pragma once

#include <algorithm>
#include <functional>
#include <memory>
#include <optional>
#include <type_traits>
#include <utility>
#include <vector>

#include "jagrec/train/pipeline_base.hpp"

namespace jagrec {

struct CompileSchedule {
  /// How many batches run before the one that is compiled. Each of those is traced for itself alone, and pins nothing.
  Index compile_on_iter = 3;
  /// Called at each compilation: with the traced graph, and then with the one that will run.
  std::function<void(const Graph&)> pre_compile{};
  std::function<void(const Graph&)> post_compile{};
};

/// TorchRec's TrainPipelinePT2. Each step moves the batch to the backend of the weights, then calls `transform` on it,
/// and traces and runs what that returns, so the hints that it sets are the ones that count. A batch that breaks the
/// compiled graph's hints or structure is compiled for in turn. In all else it is a TrainPipeline.
///
///     CompiledPipeline pipeline(model, Adagrad{}, {}, [](Batch<Cuda> batch) {
///       batch.dense = mark_static(batch.dense, 0);
///       return batch;
///     });
template <class Model, class Transform = std::identity>
class CompiledPipeline : public detail::PipelineBase<Model> {
  using Base = detail::PipelineBase<Model>;
  using B = detail::BackendOf<Model>;

 public:
  CompiledPipeline(Model model, Optimizer<B> optimizer, PipelineOptions<B> options = {}, Transform transform = {},
                   CompileSchedule schedule = {})
      : Base(std::move(model), std::move(optimizer), std::move(options)),
        transform_(std::move(transform)),
        schedule_(std::move(schedule)) {
    if (schedule_.compile_on_iter < 0) {
      detail::fail("CompiledPipeline", "expected a compile_on_iter of 0 or more, got ", schedule_.compile_on_iter);
    }
  }

  /// As TrainPipeline's. It also throws for a batch that breaks its own hints.
  template <class Batch>
  auto step(const Batch& batch) {
    return detail::or_abort(this->communicator(), [&] { return step_here(to(batch, this->backend())); });
  }

  /// As TrainPipeline's.
  template <BatchSource Source>
  auto progress(Source& source) {
    return detail::or_abort(this->communicator(), [&] {
      const auto own = feed_.next(source);
      auto batch = detail::keep_in_step(this->communicator(),
                                        own ? std::optional(to(*own, this->backend())) : std::nullopt, this->backend());
      if (!batch) feed_.restart();
      return batch ? std::optional(step_here(std::move(*batch))) : std::nullopt;
    });
  }

  /// How many times it has compiled.
  Index compilations() const { return compilations_; }

 private:
  using Carried = typename Base::Carried;

  template <class Batch>
  auto step_here(Batch moved) {
    const auto batch = std::invoke(transform_, std::move(moved));
    std::optional<Carried> carried = accept(batch);
    // Tracing is collective, so all ranks compile if one must.
    if (std::ranges::count(this->communicator().all_gather(static_cast<char>(carried.has_value())), 0) > 0) {
      compile_for(trace(this->model(), batch));
      carried = stages_->input.template run<Carried>(input_workspace_, batch);
    }
    auto result = this->template compute<typename Base::template ResultOf<std::remove_const_t<decltype(batch)>>>(
        *stages_, *carried);
    ++iteration_;
    return result;
  }

  /// Nothing unless there is a compiled graph that this batch fits.
  template <class Batch>
  std::optional<Carried> accept(const Batch& batch) {
    if (compilations_ == 0) return std::nullopt;
    try {
      return stages_->input.template run<Carried>(input_workspace_, batch);
    } catch (const Error&) {
      return std::nullopt;
    }
  }

  void compile_for(const Exported<B>& traced) {
    const bool is_kept = iteration_ >= schedule_.compile_on_iter;
    if (is_kept && schedule_.pre_compile) schedule_.pre_compile(traced.graph());
    const auto stages = this->make_stages(traced, this->communicator(), this->backend());
    const Graph& compiled = this->prepare_compute(*stages);
    stages_ = stages;
    if (!is_kept) return;
    ++compilations_;
    if (schedule_.post_compile) schedule_.post_compile(compiled);
  }

  Transform transform_;
  CompileSchedule schedule_;
  detail::BatchFeed feed_;
  std::shared_ptr<detail::Stages<B>> stages_;
  Workspace<B> input_workspace_;
  Index iteration_ = 0;
  Index compilations_ = 0;
};

}  // namespace jagrec
