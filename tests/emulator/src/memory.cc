// Device addresses come from one mapping: a small arena, which one mprotect opens or closes, then a vast region in
// which each allocation has pages of its own. Both hand out addresses in rotation, so that freed ones stay unused.
#include "tests/emulator/src/memory.hpp"

#include <sys/mman.h>

#include <cstdlib>
#include <cstring>
#include <map>
#include <set>

#include "tests/emulator/src/address_sanitizer.hpp"
#include "tests/emulator/src/fault.hpp"
#include "tests/emulator/src/runtime.hpp"
#include "tests/emulator/src/stray_access.hpp"

namespace emulator::detail {
namespace {

constexpr size_t page_bytes = 4096;
constexpr size_t huge_page_bytes = size_t{2} << 20;
constexpr size_t arena_bytes = size_t{4} << 20;
constexpr size_t address_space_bytes = size_t{512} << 30;
constexpr size_t largest_in_arena = size_t{128} << 10;
constexpr size_t largest_filled = size_t{64} << 20;
constexpr size_t largest_pinned = size_t{4} << 30;
constexpr size_t largest_on_device = size_t{80} << 30;
constexpr int sparse_mapping = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;

using Allocations = std::map<const char*, Allocation>;

constexpr size_t round_up(size_t value, size_t step) { return (value + step - 1) / step * step; }

/// Addresses handed out in multiples of `step`, with at least `step` unused bytes around each allocation.
class Region {
 public:
  Region(char* begin, char* end, size_t step) : begin_(begin + step), end_(end), next_(begin_), step_(step) {}

  /// The next gap in `taken` that fits, or null.
  char* place(size_t bytes, const Allocations& taken) {
    const size_t needed = footprint(bytes);
    if (needed >= smallest_refused_) return nullptr;
    for (char* start : {next_, begin_}) {
      auto above = taken.lower_bound(start);
      while (start + needed <= end_) {
        if (above == taken.end() || above->first >= start + needed) {
          next_ = start + needed;
          return start;
        }
        start = above->second.begin + footprint(above->second.bytes);
        ++above;
      }
    }
    smallest_refused_ = needed;
    return nullptr;
  }

  void note_release() { smallest_refused_ = SIZE_MAX; }

 private:
  size_t footprint(size_t bytes) const { return round_up(bytes, step_) + step_; }

  char *begin_, *end_, *next_;
  size_t step_;
  size_t smallest_refused_ = SIZE_MAX;  // Spares a full region a search for every call.
};

char* map_address_space() {
  void* const mapping = mmap(nullptr, address_space_bytes + huge_page_bytes, PROT_NONE, sparse_mapping, -1, 0);
  if (mapping == MAP_FAILED) fault("cannot reserve addresses for device memory");
  char* const base = static_cast<char*>(mapping) + -reinterpret_cast<uintptr_t>(mapping) % huge_page_bytes;
  // Huge pages leave mprotect two entries to change instead of a thousand.
  madvise(base, arena_bytes, MADV_HUGEPAGE);
  poison(base, arena_bytes);
  return base;
}

struct Memory {
  char* base = map_address_space();
  Region arena{base, base + arena_bytes, allocation_alignment};
  Region paged{base + arena_bytes, base + address_space_bytes, huge_page_bytes};
  Allocations allocations;
  std::set<const Allocation*> live_paged;
  int accesses = 0;

  bool in_arena(const Allocation& allocation) const { return allocation.begin < base + arena_bytes; }
};

Memory& memory() { return immortal<Memory>(); }

void protect(char* begin, size_t bytes, int protection) {
  if (mprotect(begin, round_up(bytes, page_bytes), protection) != 0) fault("cannot protect device memory");
}

void protect_all(int protection) {
  protect(memory().base, arena_bytes, protection);
  for (const Allocation* allocation : memory().live_paged) protect(allocation->begin, allocation->bytes, protection);
}

size_t slack_in_last_page(const Allocation& allocation) { return -allocation.bytes % page_bytes; }

Allocation* record(const Allocation& allocation) {
  return &memory().allocations.emplace(allocation.begin, allocation).first->second;
}

}  // namespace

Allocation* reserve(size_t bytes, int device) {
  if (bytes > largest_on_device) return nullptr;
  catch_stray_accesses();
  char* begin = bytes <= largest_in_arena ? memory().arena.place(bytes, memory().allocations) : nullptr;
  if (begin == nullptr) begin = memory().paged.place(bytes, memory().allocations);
  return begin == nullptr ? nullptr : record({.begin = begin, .bytes = bytes, .device = device});
}

void commit(Allocation& allocation) {
  allocation.live = true;
  if (memory().in_arena(allocation)) {
    unpoison(allocation.begin, allocation.bytes);
  } else {
    memory().live_paged.insert(&allocation);
    // Every wait changes the protection of every page that was filled, such as those of cuBLAS's workspace.
    if (allocation.bytes <= largest_filled) madvise(allocation.begin, allocation.bytes, MADV_HUGEPAGE);
    protect(allocation.begin, allocation.bytes, PROT_READ | PROT_WRITE);
    poison(allocation.begin + allocation.bytes, slack_in_last_page(allocation));
  }
  // As a float this is NaN, and as an index -1.
  if (allocation.bytes <= largest_filled) std::memset(allocation.begin, 0xFF, allocation.bytes);
}

Allocation* allocate_pinned(size_t bytes) {
  void* begin = nullptr;
  if (bytes > largest_pinned || posix_memalign(&begin, allocation_alignment, bytes) != 0) return nullptr;
  if (bytes <= largest_filled) std::memset(begin, 0xFF, bytes);
  return record({.begin = static_cast<char*>(begin), .bytes = bytes, .live = true});
}

void release(Allocation& allocation) {
  const Allocation released = allocation;
  memory().live_paged.erase(&allocation);
  memory().allocations.erase(released.begin);
  if (released.device == Allocation::pinned) {
    std::free(released.begin);
  } else if (memory().in_arena(released)) {
    poison(released.begin, round_up(released.bytes, allocation_alignment));
    memory().arena.note_release();
  } else {
    unpoison(released.begin + released.bytes, slack_in_last_page(released));
    if (mmap(released.begin, released.bytes, PROT_NONE, sparse_mapping | MAP_FIXED, -1, 0) == MAP_FAILED) {
      fault("cannot release device memory");
    }
    memory().paged.note_release();
  }
}

Allocation* find_allocation(const void* address) {
  auto found = memory().allocations.upper_bound(static_cast<const char*>(address));
  if (found == memory().allocations.begin()) return nullptr;
  --found;
  return found->second.holds(address, 1) ? &found->second : nullptr;
}

bool is_device_address(const void* address) {
  return reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(memory().base) < address_space_bytes;
}

void require_allocated(const char* what, const void* begin, size_t bytes) {
  if (bytes == 0) return;
  const Allocation* const allocation = find_allocation(begin);
  if (allocation == nullptr) {
    fault("%s at %p is %s", what, begin, is_device_address(begin) ? "out of bounds or freed" : "in host memory");
  }
  if (!allocation->holds(begin, bytes)) {
    fault("%s is out of bounds: %zu bytes at offset %td of %zu", what, bytes,
          static_cast<const char*>(begin) - allocation->begin, allocation->bytes);
  }
}

void require_live(const char* what, const void* begin, size_t bytes) {
  require_allocated(what, begin, bytes);
  if (bytes != 0 && !find_allocation(begin)->live) {
    fault("%s at %p comes before its allocation, which is queued on another stream", what, begin);
  }
}

DeviceAccess::DeviceAccess() {
  if (memory().accesses++ > 0) return;
  catch_stray_accesses();
  protect_all(PROT_READ | PROT_WRITE);
}

DeviceAccess::~DeviceAccess() {
  if (--memory().accesses == 0) protect_all(PROT_NONE);
}

}  // namespace emulator::detail
