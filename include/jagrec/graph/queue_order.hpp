#pragma once

#include <algorithm>
#include <vector>

#include "jagrec/core/any_tensor.hpp"

namespace jagrec::detail {

/// Orders one call's work among the other queues that its tensors belong to. Without queues it does nothing.
template <Eager B>
class QueueOrder {
 public:
  /// `backend` does the call's work, and must outlive this.
  explicit QueueOrder(const B& backend) : backend_(backend) {}

  /// The work starts after all that `tensor`'s backend has been given. Throws if that is on another device.
  void start_after(const AnyTensor<B>& tensor) {
    if constexpr (Queued<B>) {
      const B& other = tensor.backend();
      if (state_of(tensor).address == nullptr || other == backend_) return;
      if (std::find(others_.begin(), others_.end(), other) != others_.end()) return;
      backend_.wait_for(other);
      others_.push_back(other);
    }
  }

  /// Holds those backends until the work is done, so that they may then read, change or free the tensors.
  void finish_before_others() const {
    if constexpr (Queued<B>) {
      for (const B& other : others_) other.wait_for(backend_);
    }
  }

 private:
  const B& backend_;
  std::vector<B> others_;
};

}  // namespace jagrec::detail
