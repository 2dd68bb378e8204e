#pragma once

#include <cstddef>

namespace emulator::detail {

/// A stack, and the point at which execution left it. A default one stands for a host thread's own stack.
class Fiber {
 public:
  /// Makes the next switch to this fiber call `entry`, which must not return. Maps a stack the first time.
  void restart(void (*entry)());

  /// Leaves this fiber, which must be running, for `next`. Returns when some fiber switches back.
  void switch_to(Fiber& next);

  const void* stack() const { return stack_; }
  size_t stack_bytes() const { return stack_bytes_; }

 private:
  static void start();
  void arrive();

  const void* stack_ = nullptr;
  size_t stack_bytes_ = 0;
  void** top_ = nullptr;
  void* stack_pointer_ = nullptr;
  void* fake_stack_ = nullptr;  // ASan's.
  void (*entry_)() = nullptr;
};

}  // namespace emulator::detail
