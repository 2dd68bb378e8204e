#pragma once

#include <unistd.h>

#include <atomic>
#include <memory>

namespace jagrec::detail {

/// Holds a `T` that has threads of its own. `fork` copies the object but not its threads, and may copy a mutex while it
/// is locked, so a child process can neither use nor destroy that copy. It leaks it, and makes another on first use.
template <class T>
class PerProcess {
 public:
  PerProcess() = default;
  PerProcess(const PerProcess&) = delete;
  PerProcess& operator=(const PerProcess&) = delete;

  ~PerProcess() {
    const Instance* const instance = current_;
    if (is_of_this_process(instance)) delete instance;
  }

  /// This process's `T`, made from `arguments` if it has none yet. Any number of threads may call this at once.
  template <class... Arguments>
  T& get(const Arguments&... arguments) {
    Instance* instance = current_;
    if (is_of_this_process(instance)) return instance->object;
    auto made = std::make_unique<Instance>(arguments...);
    if (current_.compare_exchange_strong(instance, made.get())) instance = made.release();
    return instance->object;
  }

 private:
  struct Instance {
    template <class... Arguments>
    explicit Instance(const Arguments&... arguments) : object(arguments...) {}

    T object;
    pid_t process = ::getpid();
  };

  static bool is_of_this_process(const Instance* instance) {
    return instance != nullptr && instance->process == ::getpid();
  }

  std::atomic<Instance*> current_{nullptr};
};

}  // namespace jagrec::detail
