#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <mutex>
#include <thread>
#include <vector>

#include "jagrec/core/dtype.hpp"
#include "jagrec/core/function_ref.hpp"

namespace jagrec::detail {

/// Fork and join, where the caller works too and never waits for a helper that has not started: a busy machine then
/// costs little more than running alone. A job lives on its caller's stack, so running one allocates nothing, which
/// a task queue such as Eigen's ThreadPool cannot offer for helpers that may start after the caller has left.
class ThreadPool {
 public:
  /// `threads` counts the caller.
  explicit ThreadPool(int threads) : shares_(threads) {
    try {
      for (int worker = 1; worker < threads; ++worker) helpers_.emplace_back([this, worker] { help(worker); });
    } catch (...) {
      stop();
      throw;
    }
  }

  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;
  ~ThreadPool() { stop(); }

  /// Calls `body(task, worker)` for each task in [0, tasks), and rethrows the first exception. Calls that overlap in
  /// time have different workers, all below `threads`. While the helpers serve another job, the caller runs alone.
  void run(Index tasks, FunctionRef<void(Index, int)> body) {
    Job job{.tasks = tasks, .body = body};
    if (!offer(job)) {
      for (Index task = 0; task < tasks; ++task) body(task, 0);
      return;
    }
    drain(job, 0);
    withdraw(job);
    if (job.error) std::rethrow_exception(job.error);
  }

 private:
  struct Job {
    Index tasks;
    FunctionRef<void(Index, int)> body;
    std::atomic<int> helpers_at_work{0};
    std::atomic<bool> failed{false};
    std::exception_ptr error{};
  };

  /// The consecutive tasks that one worker starts on. It gets the same part of one op after another, and so finds much
  /// of that in its own cache.
  struct alignas(128) Share {
    std::atomic<Index> next{0};
    Index end = 0;
  };

  /// Its own share first, and then what is left of the others'.
  void drain(Job& job, int worker) noexcept {
    try {
      for (std::size_t i = 0; i < shares_.size(); ++i) {
        Share& share = shares_[(worker + i) % shares_.size()];
        for (Index task = share.next++; task < share.end && !job.failed; task = share.next++) job.body(task, worker);
      }
    } catch (...) {
      if (!job.failed.exchange(true)) job.error = std::current_exception();
    }
  }

  /// About what it costs to wake a sleeping thread. The ops of one step follow each other more closely than this.
  static constexpr std::chrono::microseconds spin_before_sleep{100};

  bool offer(Job& job) {
    // So that callers who will run alone do not queue for the lock.
    if (is_busy_.load(std::memory_order_relaxed)) return false;
    {
      const std::scoped_lock lock(mutex_);
      if (is_busy_.exchange(true)) return false;
      for (Index i = 0, count = std::ssize(shares_); i < count; ++i) {
        shares_[i].next = (job.tasks * i + count - 1) / count;
        shares_[i].end = (job.tasks * (i + 1) + count - 1) / count;
      }
      job_ = &job;
      ++announcements_;
    }
    announced_.notify_all();
    return true;
  }

  void withdraw(const Job& job) {
    {
      const std::scoped_lock lock(mutex_);
      job_ = nullptr;
    }
    while (job.helpers_at_work > 0) std::this_thread::yield();
    is_busy_ = false;
  }

  void help(int worker) {
    for (std::uint64_t seen = 0;;) {
      const auto deadline = std::chrono::steady_clock::now() + spin_before_sleep;
      while (announcements_ == seen && std::chrono::steady_clock::now() < deadline) std::this_thread::yield();

      std::unique_lock lock(mutex_);
      announced_.wait(lock, [&] { return announcements_ != seen; });
      seen = announcements_;
      if (stopping_) return;
      if (Job* job = job_) {
        ++job->helpers_at_work;
        lock.unlock();
        drain(*job, worker);
        --job->helpers_at_work;
      }
    }
  }

  void stop() {
    {
      const std::scoped_lock lock(mutex_);
      stopping_ = true;
      ++announcements_;
    }
    announced_.notify_all();
    for (std::thread& helper : helpers_) helper.join();
  }

  std::vector<Share> shares_;
  std::atomic<bool> is_busy_{false};  // Until the last helper has left the shares.
  std::mutex mutex_;
  std::condition_variable announced_;
  std::atomic<std::uint64_t> announcements_{0};
  Job* job_ = nullptr;
  bool stopping_ = false;
  std::vector<std::thread> helpers_;
};

}  // namespace jagrec::detail
