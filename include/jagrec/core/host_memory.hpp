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

inline constexpr Index cache_line_bytes = 64;
inline constexpr std::size_t huge_page_bytes = std::size_t{2} << 20U;

inline constexpr Index floats_per_line = cache_line_bytes / sizeof(float);

/// `floats`, rounded up to whole cache lines.
constexpr Index whole_lines(Index floats) { return (floats + floats_per_line - 1) / floats_per_line * floats_per_line; }

/// `bytes`, rounded up to whole cache lines.
constexpr Index in_whole_lines(Index bytes) { return bytes + (-bytes & (cache_line_bytes - 1)); }

/// Uninitialised memory, aligned to a cache line and never null. It comes from `resource` if there is one, as does its
/// count of references. Otherwise large blocks ask for huge pages, since random reads of a table are bound by TLB
/// misses without them.
[[gnu::noinline]] inline std::shared_ptr<void> allocate_host(Index bytes, std::pmr::memory_resource* resource) {
  const bool huge = resource == nullptr && static_cast<std::size_t>(bytes) >= huge_page_bytes;
  // Aligned here and not by the heap, which would map and fault in such a block anew on every call.
  const std::size_t size = std::max<std::size_t>(bytes, 1) + (huge ? huge_page_bytes : 0);
  if (resource == nullptr) resource = std::pmr::new_delete_resource();
  try {
    std::shared_ptr<void> block(
        resource->allocate(size, cache_line_bytes),
        [=](void* address) { resource->deallocate(address, size, cache_line_bytes); },
        std::pmr::polymorphic_allocator<>(resource));
    if (!huge) return block;
    void* start = block.get();
    std::size_t room = size;
    std::align(huge_page_bytes, bytes, start, room);
#ifdef MADV_HUGEPAGE
    ::madvise(start, bytes, MADV_HUGEPAGE);  // Only advice: ordinary pages work too.
#endif
    return {block, start};
  } catch (const std::bad_alloc&) {
    fail(ErrorKind::out_of_memory, "Cpu", "cannot allocate ", bytes, " bytes");
  }
}

}  // namespace jagrec::detail
