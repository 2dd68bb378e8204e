#include "tests/support/allocations.hpp"

#include <atomic>
#include <cerrno>
#include <cstddef>

#ifndef __has_feature
#define __has_feature(name) 0
#endif

namespace {

std::atomic<long> allocation_count{0};
std::atomic<bool> refuses_aligned{false};

void count_allocation() { allocation_count.fetch_add(1, std::memory_order_relaxed); }

}  // namespace

// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming,
// readability-inconsistent-declaration-parameter-name): the names are the runtime's.
extern "C" {
#if __has_feature(address_sanitizer) || __has_feature(thread_sanitizer) || defined(__SANITIZE_ADDRESS__) || \
    defined(__SANITIZE_THREAD__)
#define JAGREC_SANITIZED
void __sanitizer_malloc_hook(const volatile void* /*address*/, std::size_t /*bytes*/) { count_allocation(); }
#else
void* __libc_malloc(std::size_t bytes);
void* __libc_calloc(std::size_t count, std::size_t bytes);
void* __libc_realloc(void* old, std::size_t bytes);
void* __libc_memalign(std::size_t alignment, std::size_t bytes);

void* malloc(std::size_t bytes) noexcept { return count_allocation(), __libc_malloc(bytes); }
void* calloc(std::size_t count, std::size_t bytes) noexcept { return count_allocation(), __libc_calloc(count, bytes); }
void* realloc(void* old, std::size_t bytes) noexcept { return count_allocation(), __libc_realloc(old, bytes); }
void* aligned_alloc(std::size_t alignment, std::size_t bytes) noexcept {
  return count_allocation(), refuses_aligned ? nullptr : __libc_memalign(alignment, bytes);
}
int posix_memalign(void** block, std::size_t alignment, std::size_t bytes) noexcept {
  return (*block = aligned_alloc(alignment, bytes)) != nullptr ? 0 : ENOMEM;
}
#endif
}
// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming,
// readability-inconsistent-declaration-parameter-name)

long test::count_allocations(const std::function<void()>& action) {
  const long before = allocation_count;
  action();
  return allocation_count - before;
}

void test::without_tensor_memory([[maybe_unused]] const std::function<void()>& action) {
  refuses_aligned = true;
#ifndef JAGREC_SANITIZED
  action();
#endif
  refuses_aligned = false;
}
