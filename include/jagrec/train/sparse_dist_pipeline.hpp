#pragma once

#include <concepts>
#include <deque>
#include <exception>
#include <filesystem>
#include <functional>
#include <future>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "jagrec/core/per_process.hpp"
#include "jagrec/core/worker.hpp"
#include "jagrec/train/pipeline_base.hpp"

namespace jagrec {

struct HoistOptions {
  /// What must not run ahead, nor anything that depends on it: names of ops, and paths of modules or tensors.
  std::vector<std::string> leave_alone{};
};

/// A TrainPipeline that works on three batches at once, with the same results bit for bit:
///
///     a thread and a stream     fetches batch i + 2, and copies it to the model's backend
///     a thread and a stream     runs the input stage of batch i + 1
///     the caller's              runs batch i forward and backward, and updates the weights
///
/// The input stage is input distribution, and every node between the batch and a lookup that no trained parameter
/// reaches. The threads work only during `progress`, so between calls the source and the weights are the caller's.
template <class Model>
class SparseDistPipeline : public detail::PipelineBase<Model> {
  using Base = detail::PipelineBase<Model>;
  using B = detail::BackendOf<Model>;

 public:
  /// Collective, if there is a sharding.
  SparseDistPipeline(Model model, Optimizer<B> optimizer, PipelineOptions<B> options = {}, HoistOptions hoisting = {})
      : Base(std::move(model), std::move(optimizer), std::move(options)),
        hoisting_(std::move(hoisting)),
        input_channel_(this->communicator().duplicate()),
        copy_backend_(beside(this->backend())),
        input_backend_(beside(this->backend())) {
    if constexpr (detail::Queued<B>) {
      // A new thread starts on device 0, and going back there after each call would make a context on that GPU.
      const auto settle = [this] { select_device(this->backend()); };
      fetcher_.get().start(settle).get();
      preparer_.get().start(settle).get();
    }
  }

  /// Runs the next batch, and returns what the model returned for it; at the end of the data, nothing. Each batch runs
  /// once, in the order it was fetched, so after a change of source the old one's last two come first. If the mode
  /// changes with the source, as for an evaluation in mid-epoch, they wait until the mode changes back.
  ///
  /// What `source.next()` or the input stage throws is thrown when that batch's turn comes. Sources are told apart by
  /// their addresses, so `reset` before another takes the place of one that was left early.
  template <BatchSource Source>
  auto progress(Source& source) {
    using Result = typename Base::template ResultOf<detail::BatchOf<Source>>;
    std::optional<Result> result;
    advance(
        &source, [&](Slot& slot) { fetch(source, slot); },
        [&](detail::Stages<B>& stages, const Carried& carried) {
          result.emplace(this->template compute<Result>(stages, carried));
        });
    return result;
  }

  /// Drops the batches that were fetched and have not run. Every rank must call it, if one does.
  void reset() {
    queue_ = Queue();
    waiting_ = Queue();
  }

  /// As TrainPipeline's. Batches that were fetched before a checkpoint is loaded are dropped.
  std::optional<Dict<Index>> load_checkpoint(const std::filesystem::path& folder,
                                             const CheckpointOptions& options = {}) {
    std::optional<Dict<Index>> position = Base::load_checkpoint(folder, options);
    if (position) reset();
    return position;
  }

  /// What moved to the input stage, what stayed, and why. It has no steps until the first batch has been traced.
  Explanation explain() const { return stages_ ? stages_->explanation : Explanation{}; }

 private:
  using Carried = typename Base::Carried;

  /// One batch on its way, or the end of a source.
  struct Slot {
    const void* source = nullptr;
    bool has_batch = false;
    /// Holds the batch, and runs its input stage.
    std::function<void(Slot&)> prepare{};
    bool is_prepared = false;
    std::unique_ptr<Workspace<B>> workspace{};
    /// Null at the end of every rank's data.
    std::shared_ptr<detail::Stages<B>> stages{};
    Carried carried{};
    std::exception_ptr error{};
  };

  struct Queue {
    std::deque<Slot> slots{};
    detail::BatchFeed feed{};
    const void* source = nullptr;
    bool is_training = true;
  };

  using Fetch = detail::FunctionRef<void(Slot&)>;

  static B beside(const B& backend) {
    if constexpr (detail::Queued<B>) {
      return with_own_stream(backend);
    } else {
      return backend;
    }
  }

  static void finish_on([[maybe_unused]] const B& backend) {
    if constexpr (detail::Queued<B>) backend.synchronize();
  }

  /// Runs a stage to its end, even one that throws: what it has queued reads memory that another stream will free, and
  /// may hold an error that is not the next batch's.
  static void run_to_end(const B& backend, detail::FunctionRef<void()> stage) {
    try {
      stage();
    } catch (...) {
      finish_on(backend);
      throw;
    }
    finish_on(backend);
  }

  void advance(const void* source, Fetch fetch_next,
               detail::FunctionRef<void(detail::Stages<B>&, const Carried&)> run) {
    const bool resumes = source == waiting_.source && this->is_training() == waiting_.is_training;
    if (source != queue_.source && (resumes || this->is_training() != queue_.is_training)) std::swap(queue_, waiting_);
    queue_.source = source;
    queue_.is_training = this->is_training();
    std::deque<Slot>& slots = queue_.slots;
    while (true) {
      if (slots.empty() || !slots.front().is_prepared) overlap(fetch_next, /*prepares=*/true, [] {});
      Slot slot = std::move(slots.front());
      slots.pop_front();
      if (slot.error) std::rethrow_exception(slot.error);
      if (slot.stages) {
        // Until a batch has run, each is traced. If this one does, the next must not be.
        overlap(fetch_next, /*prepares=*/this->has_run(), [&] { compute_on(slot, run); });
        return spare_workspaces_.push_back(std::move(slot.workspace));
      }
      if (slot.source != source) continue;
      while (!slots.empty() && slots.front().source == source && !slots.front().has_batch && !slots.front().error)
        slots.pop_front();
      return queue_.feed.restart();
    }
  }

  /// Runs `work` while the second slot is fetched and, if it `prepares`, the first prepared.
  void overlap(Fetch fetch_next, bool prepares, detail::FunctionRef<void()> work) {
    std::deque<Slot>& slots = queue_.slots;
    const auto fetch_into = [this, fetch_next](Slot& slot) { attempt(slot, fetch_next); };
    if (slots.empty()) fetch_into(slots.emplace_back(Slot{queue_.source}));
    Slot& next = slots.front();
    if (!next.workspace) next.workspace = take_workspace();
    must_trace_ = !this->has_run();  // A copy, since the compute stage writes that.
    // The input stage reads frozen weights, which the caller may have written since the last call.
    if constexpr (detail::Queued<B>) input_backend_.wait_for(this->backend());

    detail::Worker& fetcher = fetcher_.get();
    detail::Worker& preparer = preparer_.get();
    std::future<void> fetched;
    if (slots.size() == 1)
      fetched = fetcher.start([&, &last = slots.emplace_back(Slot{queue_.source})] { fetch_into(last); });
    std::future<void> prepared = preparer.start([&] {
      if (prepares && !std::exchange(next.is_prepared, true) && !next.error) attempt(next, next.prepare);
    });
    std::exception_ptr error;
    try {
      detail::or_abort(this->communicator(), work);
    } catch (...) {
      error = std::current_exception();
    }
    prepared.wait();
    if (fetched.valid()) fetched.wait();
    hand_back_memory();
    if (error) std::rethrow_exception(error);
  }

  void attempt(Slot& slot, Fetch stage) const noexcept {
    try {
      detail::or_abort(this->communicator(), [&] { stage(slot); });
    } catch (...) {
      slot.error = std::current_exception();
    }
  }

  std::unique_ptr<Workspace<B>> take_workspace() {
    if (spare_workspaces_.empty()) return std::make_unique<Workspace<B>>(input_channel_);
    std::unique_ptr<Workspace<B>> workspace = std::move(spare_workspaces_.back());
    spare_workspaces_.pop_back();
    return workspace;
  }

  template <BatchSource Source>
  void fetch(Source& source, Slot& slot) {
    const auto own = queue_.feed.next(source);
    slot.has_batch = own.has_value();
    std::optional<detail::Rebound<detail::BatchOf<Source>, B>> batch;
    if (own) run_to_end(copy_backend_, [&] { batch.emplace(copy(*own)); });
    slot.prepare = [batch, this](Slot& self) {
      std::shared_ptr<detail::Stages<B>> stages;
      run_to_end(input_backend_, [&] { stages = prepare(batch, self); });
      self.stages = std::move(stages);
    };
  }

  /// Even on the CPU, since a source may reuse or free the memory of its last batch when it makes the next.
  template <class Batch>
  detail::Rebound<Batch, B> copy(const Batch& batch) const {
    if constexpr (std::same_as<detail::Rebound<Batch, B>, Batch>) {
      return pytree::map(batch, [&](const AnyTensor<B>& leaf) {
        if constexpr (detail::Queued<B>) {
          copy_backend_.wait_for(leaf.backend());
          return detail::lent_to(copy_backend_, leaf).clone();
        } else {
          return detail::transfer(leaf, detail::on_heap(leaf.backend())).clone();
        }
      });
    } else {
      return to(batch, copy_backend_);
    }
  }

  /// Runs the input stage, and returns the stages that it was of. Null if no rank has a batch.
  template <class Batch>
  std::shared_ptr<detail::Stages<B>> prepare(std::optional<Batch> batch, Slot& slot) {
    if constexpr (detail::Queued<B>) {
      batch = pytree::map(batch, [&](const AnyTensor<B>& leaf) { return detail::lent_to(input_backend_, leaf); });
    }
    batch = detail::keep_in_step(input_channel_, std::move(batch), input_backend_);
    if (!batch) return nullptr;
    if (must_trace_)
      stages_ = this->make_stages(trace(this->model(), *batch), input_channel_, input_backend_, &hoisting_.leave_alone);
    slot.carried = stages_->input.template run<Carried>(*slot.workspace, *batch);
    return stages_;
  }

  void compute_on(const Slot& slot, detail::FunctionRef<void(detail::Stages<B>&, const Carried&)> run) const {
    Carried carried;
    for (const AnyTensor<B>& tensor : slot.carried) carried.push_back(detail::lent_to(this->backend(), tensor));
    run(*slot.stages, carried);
    if (!this->is_capturable()) finish_on(this->backend());
  }

  /// A slot's memory is of other streams, and is theirs again after this. It comes when the threads are idle, or they
  /// would wait for this step.
  void hand_back_memory() const {
    if constexpr (detail::Queued<B>) {
      copy_backend_.wait_for(this->backend());
      input_backend_.wait_for(this->backend());
    }
  }

  HoistOptions hoisting_;
  Communicator input_channel_;
  B copy_backend_;
  B input_backend_;
  Queue queue_;
  Queue waiting_;  // That of the other mode.
  std::vector<std::unique_ptr<Workspace<B>>> spare_workspaces_;
  std::shared_ptr<detail::Stages<B>> stages_;
  bool must_trace_ = true;
  detail::PerProcess<detail::Worker> fetcher_;
  detail::PerProcess<detail::Worker> preparer_;
};

}  // namespace jagrec
