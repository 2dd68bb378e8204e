#pragma once

#include <cstddef>
#include <cstdint>

namespace emulator::detail {

/// Of every allocation, device or pinned.
inline constexpr size_t allocation_alignment = 256;

/// A device allocation has its address from the call, but is live only between two points in stream order.
struct Allocation {
  static constexpr int pinned = -1;

  char* begin = nullptr;
  size_t bytes = 0;
  int device = pinned;
  bool live = false;
  bool free_queued = false;

  bool holds(const void* address, size_t count) const {
    const size_t offset = reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(begin);
    return offset <= bytes && count <= bytes - offset;
  }
};

/// Sets addresses aside on `device`. Null if there is no room.
Allocation* reserve(size_t bytes, int device);

/// Makes a reserved allocation live, and fills it with 0xFF unless it is huge. Needs a DeviceAccess.
void commit(Allocation& allocation);

/// Live at once. Null if there is no room.
Allocation* allocate_pinned(size_t bytes);

void release(Allocation& allocation);

/// The device or pinned allocation that holds the byte at `address`, live or not, or null.
Allocation* find_allocation(const void* address);

/// Whether `address` is in the range kept for device memory, allocated or not.
bool is_device_address(const void* address);

/// Faults unless the range is empty or within one allocation. `what` names the range in the message.
void require_allocated(const char* what, const void* begin, size_t bytes);

/// The same, for work that is running: the allocation must also be live.
void require_live(const char* what, const void* begin, size_t bytes);

/// Device memory is mapped only while one of these exists. They nest.
class DeviceAccess {
 public:
  DeviceAccess();
  ~DeviceAccess();
  DeviceAccess(const DeviceAccess&) = delete;
  DeviceAccess& operator=(const DeviceAccess&) = delete;
};

}  // namespace emulator::detail
