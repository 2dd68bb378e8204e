#pragma once

#include <cstddef>
#include <cstdint>

#include "tests/emulator/src/fault.hpp"

/// Checks each access that a kernel makes for bounds, alignment and races.
namespace emulator::detail::checker {

struct Range {
  const void* begin = nullptr;
  size_t bytes = 0;

  bool contains(const void* address) const {
    return reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(begin) < bytes;
  }
};

/// The device thread that is running. The scheduler keeps it up to date.
struct Running {
  int thread = 0;
  Range stack;
};
extern Running running;

/// True while this host thread runs a kernel's own code.
[[gnu::tls_model("initial-exec")]] extern constinit thread_local bool watching;

/// Whether plain loads and stores are reported. Atomics always are.
extern bool instrumented;

/// Stops watching while the emulator works for a kernel, since the linker may have given it instrumented copies of
/// standard templates.
class Pause {
 public:
  explicit Pause(const char* operation) {
    if (!watching) fault("host code called %s", operation);
    watching = false;
  }
  ~Pause() { watching = true; }
  Pause(const Pause&) = delete;
  Pause& operator=(const Pause&) = delete;
};

enum class Use : uint8_t { read, write, atomic };

void begin_launch(int device, Range parameters);
void begin_block();
void pass_barrier();
void pass_fence();

/// Faults unless the running thread may make this access. Needs a Pause.
void check(const void* address, size_t bytes, Use use, size_t alignment);

}  // namespace emulator::detail::checker
