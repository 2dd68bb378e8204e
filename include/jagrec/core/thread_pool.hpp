#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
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
  explicit ThreadPool(int threads) {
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

  int threads() const { return static_cast<int>(helpers_.size()) + 1; }

  /// Calls `body(task, worker)` for each task in [0, tasks), and rethrows the first exception. Calls that overlap in
  /// time have different workers, all below `threads()`. While the helpers serve another job, the caller runs alone.
  void run(Index tasks, FunctionRef<void(Index, int)> body) {
    Job job{.tasks = tasks, .body = body};
    const bool shared = offer(job);
    job.drain(0);
    if (shared) withdraw(job);
    if (job.error) std::rethrow_exception(job.error);
  }

 private:
  struct Job {
    Index tasks;
    FunctionRef<void(Index, int)> body;
    std::atomic<Index> next_task{0};
    std::atomic<int> helpers_at_work{0};
    std::atomic<bool> failed{false};
    std::exception_ptr error{};

    void drain(int worker) noexcept {
      try {
        for (Index task = next_task++; task < tasks; task = next_task++) body(task, worker);
      } catch (...) {
        next_task = tasks;
        if (!failed.exchange(true)) error = std::current_exception();
      }
    }
  };

  /// About what it costs to wake a sleeping thread. The ops of one step follow each other more closely than this.
  static constexpr std::chrono::microseconds spin_before_sleep{100};

  bool offer(Job& job) {
    {
      const std::scoped_lock lock(mutex_);
      if (job_ != nullptr) return false;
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
        job->drain(worker);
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

  std::mutex mutex_;
  std::condition_variable announced_;
  std::atomic<std::uint64_t> announcements_{0};
  Job* job_ = nullptr;
  bool stopping_ = false;
  std::vector<std::thread> helpers_;
};

}  // namespace jagrec::detail
