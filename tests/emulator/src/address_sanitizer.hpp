#pragma once

#include <cstddef>

// Weak, and so null without ASan: one build of the emulator serves both modes.
// NOLINTBEGIN(bugprone-reserved-identifier): these are ASan's names.
extern "C" {
[[gnu::weak]] void __asan_poison_memory_region(const volatile void* begin, size_t bytes);
[[gnu::weak]] void __asan_unpoison_memory_region(const volatile void* begin, size_t bytes);
[[gnu::weak]] void* __asan_get_report_address();
[[gnu::weak]] void __sanitizer_start_switch_fiber(void** fake_stack, const void* stack, size_t stack_bytes);
[[gnu::weak]] void __sanitizer_finish_switch_fiber(void* fake_stack, const void** old_stack, size_t* old_stack_bytes);
}
// NOLINTEND(bugprone-reserved-identifier)

namespace emulator::detail {

inline void poison(const void* begin, size_t bytes) {
  if (__asan_poison_memory_region != nullptr) __asan_poison_memory_region(begin, bytes);
}

inline void unpoison(const void* begin, size_t bytes) {
  if (__asan_unpoison_memory_region != nullptr) __asan_unpoison_memory_region(begin, bytes);
}

}  // namespace emulator::detail
