#pragma once

#include <condition_variable>
#include <future>
#include <mutex>
#include <thread>
#include <utility>

namespace jagrec::detail {

/// A thread that runs one task at a time. Unlike a ThreadPool's helper it is sure to take its task, and it sleeps while
/// it waits, so a task may block on a file or on other processes.
class Worker {
 public:
  Worker() : thread_([this] { serve(); }) {}
  Worker(const Worker&) = delete;
  Worker& operator=(const Worker&) = delete;

  ~Worker() {
    {
      const std::scoped_lock lock(mutex_);
      is_stopping_ = true;
    }
    wake_.notify_one();
    thread_.join();
  }

  /// The last task must be done.
  template <class Task>
  std::future<void> start(Task task) {
    std::packaged_task<void()> packaged(std::move(task));
    std::future<void> done = packaged.get_future();
    {
      const std::scoped_lock lock(mutex_);
      task_ = std::move(packaged);
    }
    wake_.notify_one();
    return done;
  }

 private:
  void serve() {
    while (true) {
      std::unique_lock lock(mutex_);
      wake_.wait(lock, [this] { return is_stopping_ || task_.valid(); });
      if (!task_.valid()) return;
      std::packaged_task<void()> task = std::exchange(task_, {});
      lock.unlock();
      task();
    }
  }

  std::mutex mutex_;
  std::condition_variable wake_;
  std::packaged_task<void()> task_;
  bool is_stopping_ = false;
  std::thread thread_;  // Last, so that it starts when the rest is ready.
};

}  // namespace jagrec::detail
