#pragma once

#include <memory>
#include <mutex>
#include <utility>

namespace jagrec::detail {

/// Remembers the plan that a module made for its last batch. Any number of threads may use it at once.
template <class Plan>
class PlanCache {
 public:
  PlanCache() = default;
  PlanCache(const PlanCache& other) noexcept : plan_(other.load()) {}

  PlanCache& operator=(const PlanCache& other) noexcept {
    if (this != &other) store(other.load());
    return *this;
  }

  /// The remembered plan if it `fits` this batch, otherwise a new one from `make`.
  template <class Fits, class Make>
  std::shared_ptr<const Plan> get(const Fits& fits, const Make& make) const {
    std::shared_ptr<const Plan> plan = load();
    if (!plan || !fits(*plan)) {
      plan = std::make_shared<const Plan>(make());
      store(plan);
    }
    return plan;
  }

  /// For a plan that never changes. It is valid until this is assigned to.
  template <class Make>
  const Plan& get_once(const Make& make) const {
    const std::scoped_lock lock(mutex_);
    if (!plan_) plan_ = std::make_shared<const Plan>(make());
    return *plan_;
  }

 private:
  std::shared_ptr<const Plan> load() const {
    const std::scoped_lock lock(mutex_);
    return plan_;
  }

  void store(std::shared_ptr<const Plan> plan) const {
    const std::scoped_lock lock(mutex_);
    plan_.swap(plan);
  }

  mutable std::mutex mutex_;
  mutable std::shared_ptr<const Plan> plan_;
};

}  // namespace jagrec::detail
