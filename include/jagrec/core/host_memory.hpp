#pragma once

#include <sys/mman.h>

#include <algorithm>
#include <cstddef>
#include <memory>
#include <memory_resource>
#include <new>

#include "jagrec/core/dtype.hpp"
#include "jagrec/core/error.hpp"

namespace jagrec::detail {

inline constexpr std::size_t cache_line_bytes = 64;
inline constexpr std::size_t huge_page_bytes = std::size_t{2} << 20U;

/// Uninitialised memory, aligned to a cache line and never null. It comes from `resource` if there is one. Otherwise
/// large blocks ask for huge pages, since random reads of a table are bound by TLB misses without them.
[[gnu::noinline]] inline std::shared_ptr<void> allocate_host(Index bytes, std::pmr::memory_resource* resource) {
  const auto size = std::max<std::size_t>(bytes, 1);
  const bool huge = resource == nullptr && size >= huge_page_bytes;
  const std::size_t alignment = huge ? huge_page_bytes : cache_line_bytes;
  if (resource == nullptr) resource = std::pmr::new_delete_resource();
  try {
    std::shared_ptr<void> block(resource->allocate(size, alignment),
                                [=](void* address) { resource->deallocate(address, size, alignment); });
#ifdef MADV_HUGEPAGE
    if (huge) ::madvise(block.get(), size, MADV_HUGEPAGE);  // Only advice: ordinary pages work too.
#endif
    return block;
  } catch (const std::bad_alloc&) {
    fail("Cpu", "cannot allocate ", bytes, " bytes");
  }
}

}  // namespace jagrec::detail
