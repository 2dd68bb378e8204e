#pragma once

#include <concepts>
#include <memory>
#include <vector>

#include "jagrec/pytree/layout_cache.hpp"
#include "jagrec/runtime/any_value.hpp"
#include "jagrec/runtime/batch_copies.hpp"
#include "jagrec/runtime/executor.hpp"
#include "jagrec/runtime/serving_plans.hpp"

namespace jagrec {

template <Eager B>
class Program;

namespace detail {

struct WorkspaceAccess {
  static Executor& executor(auto& workspace) { return workspace.executor_; }
};

}  // namespace detail

/// The memory that a program's runs reuse. One thread uses it at a time. It allocates that memory itself, and keeps
/// nothing of a request once the run has returned or thrown.
template <Eager B = Cpu>
class Workspace {
 public:
  Workspace() = default;
  /// A copy would share the memory.
  [[gnu::noinline]] Workspace(Workspace&&) noexcept = default;
  [[gnu::noinline]] Workspace& operator=(Workspace&&) noexcept = default;
  [[gnu::noinline]] ~Workspace() = default;

  /// For a program that `Sharding::apply` made. Runs that overlap in time need duplicates of the communicator.
  template <std::same_as<Communicator> Ranks>
  explicit Workspace(const Ranks& communicator)
      : executor_(std::make_shared<const Ranks>(communicator)), has_other_ranks_(communicator.size() > 1) {}

  /// The number of the training step that the next runs are, by which dropout is keyed. Only a differentiated model
  /// with dropout reads it, and throws without it. A pipeline sets it itself.
  void set_step(Index step) { executor_.set_training_step(step); }

  /// The memory that it holds, which grows to fit the largest request.
  Index bytes() const {
    Index total = executor_.bytes();
    for (const detail::BatchCopies& copies : batch_copies_) total += copies.bytes();
    return total;
  }

  /// Gives that memory back, as after an unusually large request. The last result stays valid, and keeps its own part.
  void release() {
    executor_.release();
    batch_copies_.clear();
    users_ = {};
  }

 private:
  friend Program<B>;
  friend detail::WorkspaceAccess;

  /// Lets go of a run's arguments and results at the end of its scope.
  struct RunScope {
    Workspace& workspace;

    [[gnu::noinline]] ~RunScope() {
      workspace.arguments_.clear();
      workspace.results_.clear();
      workspace.unkept_plan_.reset();
    }
  };

  /// Memory is used and freed in one queue's order, so another queue starts afresh.
  void use_with([[maybe_unused]] const B& backend) {
    if constexpr (detail::Queued<B>) {
      if (backend == backend_) return;
      backend_ = backend;
      release();
    }
  }

  detail::Executor executor_;
  bool has_other_ranks_ = false;
  bool outlives_request_ = true;
  B backend_;
  std::vector<AnyValue<B>> arguments_;             // One for each input port.
  std::vector<detail::PortTensors> given_;         // Likewise.
  std::vector<detail::BatchCopies> batch_copies_;  // Likewise.
  detail::Users users_;
  std::shared_ptr<const detail::SharedPlan> unkept_plan_;
  std::vector<const void*> input_owners_;
  std::vector<TensorRef> hinted_;      // The graph's inputs, as the model sees them.
  std::vector<AnyTensor<B>> results_;  // One for each of the graph's outputs.
  detail::LayoutCache layouts_;
};

}  // namespace jagrec
