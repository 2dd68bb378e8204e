#pragma once

#include <algorithm>
#include <exception>
#include <vector>

#include "jagrec/core/any_tensor.hpp"

namespace jagrec::detail {

/// Orders one call's work among the other queues that its tensors belong to. Without queues it does nothing.
template <Eager B>
class QueueOrder {
 public:
  /// `backend` does the call's work, and must outlive this.
  explicit QueueOrder(const B& backend) : backend_(backend) {}
  QueueOrder(const QueueOrder&) = delete;
  QueueOrder& operator=(const QueueOrder&) = delete;

  /// A call that throws may have queued some of its work.
  ~QueueOrder() {
    if constexpr (Queued<B>) {
      try {
        if (std::uncaught_exceptions() > 0) finish();
      } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the first error is the one to tell.
      }
    }
  }

  /// Names a tensor that the work will use.
  void add(const AnyTensor<B>& tensor) {
    if constexpr (Queued<B>) {
      const B& other = tensor.backend();
      if (state_of(tensor).address == nullptr || other == backend_) return;
      if (std::find(others_.begin(), others_.end(), other) == others_.end()) others_.push_back(other);
    }
  }

  /// The work starts after all that those tensors' backends have been given. Throws if one is on another device.
  void start() const {
    if constexpr (Queued<B>) {
      for (const B& other : others_) backend_.wait_for(other);
    }
  }

  /// Holds those backends until the work is done, so that they may then read, change or free the tensors.
  void finish() const {
    if constexpr (Queued<B>) {
      for (const B& other : others_) other.wait_for(backend_);
    }
  }

 private:
  const B& backend_;
  std::vector<B> others_;
};

}  // namespace jagrec::detail
