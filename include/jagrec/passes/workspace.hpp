#pragma once

#include <algorithm>
#include <concepts>
#include <memory>
#include <utility>
#include <vector>

#include "jagrec/graph/kernel_call.hpp"
#include "jagrec/pytree/layout_cache.hpp"

namespace jagrec {

template <Eager B>
class Program;

/// The memory that a program's runs reuse. One thread uses it at a time. It allocates that memory itself, and keeps
/// nothing of a request once the run has returned or thrown.
template <Eager B = Cpu>
class Workspace {
 public:
  Workspace() = default;
  /// A copy would share the memory.
  Workspace(Workspace&&) noexcept = default;
  Workspace& operator=(Workspace&&) noexcept = default;

  /// For a program that `Sharding::apply` made. Runs that overlap in time need duplicates of the communicator.
  template <std::same_as<Communicator> Ranks>
  explicit Workspace(const Ranks& communicator) : communicator_(std::make_shared<const Ranks>(communicator)) {}

  /// The memory that it holds, which grows to fit the largest request.
  Index bytes() const {
    Index total = scratch_.bytes();
    for (const Slot& slot : slots_) total += slot.bytes;
    return total;
  }

  /// Gives that memory back, as after an unusually large request. The last result stays valid, and keeps its own part.
  void release() {
    slots_.clear();
    scratch_ = {};
  }

 private:
  friend Program<B>;

  struct Slot {
    std::shared_ptr<void> memory;
    Index bytes = 0;
  };

  /// Lets go of a run's arguments and results at the end of its scope.
  struct RunScope {
    Workspace& workspace;

    ~RunScope() {
      workspace.inputs_.clear();
      workspace.results_.clear();
    }
  };

  /// Memory that grows by half again when it must, so that batches of varying size soon stop allocating.
  void* reserve(Index slot, Index bytes, const B& backend) {
    Slot& entry = slots_[slot];
    if (!entry.memory || entry.bytes < bytes) {
      const Index capacity = entry.memory ? bytes + bytes / 2 : bytes;
      entry = {};
      entry = {backend.allocate(capacity), capacity};
    }
    return entry.memory.get();
  }

  /// Lets go of any slot that holds an input, as when one run's result is the next run's argument.
  void release_slots_of_inputs() {
    input_owners_.clear();
    for (const AnyTensor<B>& input : inputs_) input_owners_.push_back(detail::state_of(input).owner.get());
    std::ranges::sort(input_owners_);
    for (Slot& slot : slots_) {
      if (std::ranges::binary_search(input_owners_, slot.memory.get())) slot = {};
    }
  }

  /// Memory is used and freed in one queue's order, so another queue starts afresh.
  void use_with(const B& backend) {
    if constexpr (detail::Queued<B>) {
      if (backend == backend_) return;
      backend_ = backend;
      release();
    }
  }

  std::shared_ptr<const Communicator> communicator_;
  bool outlives_request_ = true;
  B backend_;
  std::vector<Slot> slots_;
  std::vector<AnyTensor<B>> inputs_;
  std::vector<const void*> input_owners_;
  std::vector<AnyTensor<B>> results_;
  std::vector<TensorRef> values_;
  std::vector<TensorRef> operands_;
  std::vector<TensorRef> outputs_;
  Scratch scratch_;
  detail::LayoutCache layouts_;
};

}  // namespace jagrec
