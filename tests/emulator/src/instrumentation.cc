// The functions that -fsanitize=thread makes the compiler call, in place of libtsan's.
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "tests/emulator/include/device_functions.h"
#include "tests/emulator/src/checker.hpp"

namespace {

namespace checker = emulator::detail::checker;
using checker::Use;

[[gnu::noinline]] void pause_and_check(const void* address, size_t bytes, Use use, size_t alignment) {
  const checker::Pause pause("the checker");
  checker::check(address, bytes, use, alignment);
}

[[gnu::always_inline]] inline void observe(const void* address, size_t bytes, Use use, size_t alignment = 1) {
  constexpr checker::Range indices{&emulator::detail::position, sizeof emulator::detail::position};
  if (!checker::watching || indices.contains(address) || checker::running.stack.contains(address)) return;
  pause_and_check(address, bytes, use, alignment);
}

}  // namespace

// NOLINTBEGIN(bugprone-reserved-identifier, bugprone-macro-parentheses): the compiler chooses these names.

#define JAGREC_ACCESS_HOOKS(bytes)                                                         \
  void __tsan_read##bytes(void* address) { observe(address, bytes, Use::read, bytes); }    \
  void __tsan_write##bytes(void* address) { observe(address, bytes, Use::write, bytes); }  \
  void __tsan_unaligned_read##bytes(void* address) { observe(address, bytes, Use::read); } \
  void __tsan_unaligned_write##bytes(void* address) { observe(address, bytes, Use::write); }

// Only host code uses C++ atomics. They need only work, and the strongest order serves for any.
#define JAGREC_UPDATE_HOOK(bits, name, builtin)                                                         \
  uint##bits##_t __tsan_atomic##bits##_##name(volatile uint##bits##_t* at, uint##bits##_t value, int) { \
    return builtin(at, value, __ATOMIC_SEQ_CST);                                                        \
  }

#define JAGREC_COMPARE_HOOK(bits, name)                                                                          \
  bool __tsan_atomic##bits##_##name(volatile uint##bits##_t* at, uint##bits##_t* old, uint##bits##_t value, int, \
                                    int) {                                                                       \
    return __atomic_compare_exchange_n(at, old, value, false, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST);               \
  }

#define JAGREC_ATOMIC_HOOKS(bits)                                                                            \
  uint##bits##_t __tsan_atomic##bits##_load(const volatile uint##bits##_t* at, int) {                        \
    return __atomic_load_n(at, __ATOMIC_SEQ_CST);                                                            \
  }                                                                                                          \
  void __tsan_atomic##bits##_store(volatile uint##bits##_t* at, uint##bits##_t value, int) {                 \
    __atomic_store_n(at, value, __ATOMIC_SEQ_CST);                                                           \
  }                                                                                                          \
  uint##bits##_t __tsan_atomic##bits##_compare_exchange_val(volatile uint##bits##_t* at, uint##bits##_t old, \
                                                            uint##bits##_t value, int, int) {                \
    return __sync_val_compare_and_swap(at, old, value);                                                      \
  }                                                                                                          \
  JAGREC_COMPARE_HOOK(bits, compare_exchange_strong)                                                         \
  JAGREC_COMPARE_HOOK(bits, compare_exchange_weak)                                                           \
  JAGREC_UPDATE_HOOK(bits, exchange, __atomic_exchange_n)                                                    \
  JAGREC_UPDATE_HOOK(bits, fetch_add, __atomic_fetch_add)                                                    \
  JAGREC_UPDATE_HOOK(bits, fetch_sub, __atomic_fetch_sub)                                                    \
  JAGREC_UPDATE_HOOK(bits, fetch_and, __atomic_fetch_and)                                                    \
  JAGREC_UPDATE_HOOK(bits, fetch_or, __atomic_fetch_or)                                                      \
  JAGREC_UPDATE_HOOK(bits, fetch_xor, __atomic_fetch_xor)

extern "C" {

JAGREC_ACCESS_HOOKS(1)
JAGREC_ACCESS_HOOKS(2)
JAGREC_ACCESS_HOOKS(4)
JAGREC_ACCESS_HOOKS(8)
JAGREC_ACCESS_HOOKS(16)

JAGREC_ATOMIC_HOOKS(8)
JAGREC_ATOMIC_HOOKS(16)
JAGREC_ATOMIC_HOOKS(32)
JAGREC_ATOMIC_HOOKS(64)

void __tsan_init() { checker::instrumented = true; }
void __tsan_read_range(void* address, size_t bytes) { observe(address, bytes, Use::read); }
void __tsan_write_range(void* address, size_t bytes) { observe(address, bytes, Use::write); }
void __tsan_atomic_thread_fence(int) { __atomic_thread_fence(__ATOMIC_SEQ_CST); }
void __tsan_atomic_signal_fence(int) {}
void __tsan_vptr_update(void**, void*) {}
void __tsan_vptr_read(void**) {}
void __tsan_func_entry(void*) {}
void __tsan_func_exit() {}

// Clang copies and clears structs through these.
void* __tsan_memmove(void* to, const void* from, size_t bytes) {
  observe(from, bytes, Use::read);
  observe(to, bytes, Use::write);
  return std::memmove(to, from, bytes);
}

void* __tsan_memcpy(void* to, const void* from, size_t bytes) { return __tsan_memmove(to, from, bytes); }

void* __tsan_memset(void* to, int value, size_t bytes) {
  observe(to, bytes, Use::write);
  return std::memset(to, value, bytes);
}

}  // extern "C"

// NOLINTEND(bugprone-reserved-identifier, bugprone-macro-parentheses)
