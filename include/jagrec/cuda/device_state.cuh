#pragma once

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string_view>
#include <thread>
#include <utility>
#include <vector>

#include "jagrec/core/dtype.hpp"
#include "jagrec/cuda/status.cuh"

namespace jagrec::detail::device {

/// Things that no queue has at present. Any number of threads may use it at once.
template <class T>
class Spares {
 public:
  template <class Predicate>
  std::optional<T> take_if(const Predicate& will_do) {
    const std::scoped_lock lock(mutex_);
    const auto found = std::find_if(items_.begin(), items_.end(), will_do);
    if (found == items_.end()) return std::nullopt;
    std::optional<T> item(std::move(*found));
    items_.erase(found);
    return item;
  }

  std::optional<T> take() {
    return take_if([](const T& /*item*/) { return true; });
  }

  void give_back(T item) {
    const std::scoped_lock lock(mutex_);
    items_.push_back(std::move(item));
  }

 private:
  std::mutex mutex_;
  std::vector<T> items_;
};

/// Pinned memory, which is never freed.
inline std::byte* allocate_pinned(Index bytes) {
  const RelaxedCapture relaxed;
  void* memory = nullptr;
  check(cudaMallocHost(&memory, bytes), "allocate pinned memory");
  return static_cast<std::byte*>(memory);
}

struct StagingBlock {
  std::byte* memory;
  Event last_copy;
};

/// Whoever queues work that may never end, since it depends on another rank.
class WaitGuard {
 public:
  virtual ~WaitGuard() = default;

  /// Throws if it has had to cut such work short, which it may do now. The host has waited for `seconds`.
  virtual void check_wait(double seconds) = 0;
};

/// What the queues of one device share. It is never destroyed: freeing pinned memory or a cuBLAS handle waits for the
/// whole device, spoils other threads' captures, and is undefined after `main`.
class DeviceState {
 public:
  static DeviceState& of(int device) {
    static auto* const mutex = new std::mutex;
    static auto* const states = new std::map<int, DeviceState>;
    const std::scoped_lock lock(*mutex);
    return (*states)[device];
  }

  Spares<StagingBlock> staging_blocks;
  Spares<std::byte*> read_buffers;
  Spares<void*> blas_handles;

  /// For as long as it lives. It is the device's, since any stream may be waiting for the one that has its work.
  void add_guard(const std::shared_ptr<WaitGuard>& guard) {
    const std::scoped_lock lock(mutex_);
    guards_.push_back(guard);
  }

  /// Every wait of the host goes through these two. The device must be current.
  void wait(cudaStream_t stream, std::string_view action) {
    if (live_guards().empty()) return check(cudaStreamSynchronize(stream), action);
    const Event event = make_event();
    check(cudaEventRecord(event.get(), stream), "record an event");
    wait(event.get(), action);
  }

  void wait(cudaEvent_t event, std::string_view action) {
    const std::vector<std::shared_ptr<WaitGuard>> guards = live_guards();
    if (guards.empty()) return check(cudaEventSynchronize(event), action);
    constexpr double seconds_between_checks = 1e-3;
    const auto start = std::chrono::steady_clock::now();
    double checked = 0;
    for (bool is_done = false; !is_done; std::this_thread::yield()) {
      is_done = has_happened(event, action);
      const double seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
      if (!is_done && seconds < checked + seconds_between_checks) continue;
      checked = seconds;
      // Also at the end, since work that another thread has cut short ends as if it were done.
      for (const std::shared_ptr<WaitGuard>& guard : guards) guard->check_wait(is_done ? 0 : seconds);
    }
  }

 private:
  std::vector<std::shared_ptr<WaitGuard>> live_guards() {
    const std::scoped_lock lock(mutex_);
    std::erase_if(guards_, [](const std::weak_ptr<WaitGuard>& guard) { return guard.expired(); });
    std::vector<std::shared_ptr<WaitGuard>> live;
    for (const std::weak_ptr<WaitGuard>& guard : guards_) {
      if (std::shared_ptr<WaitGuard> held = guard.lock()) live.push_back(std::move(held));
    }
    return live;
  }

  std::mutex mutex_;
  std::vector<std::weak_ptr<WaitGuard>> guards_;
};

}  // namespace jagrec::detail::device
