#include <set>

#include "tests/emulator/src/fault.hpp"
#include "tests/emulator/src/memory.hpp"
#include "tests/emulator/src/streams.hpp"

using namespace emulator::detail;

/// A pool caches nothing here: it only names a device.
struct CUmemPoolHandle_st {
  int device;
};

namespace {

std::set<cudaMemPool_t>& pools() { return immortal<std::set<cudaMemPool_t>>(); }

/// The allocation that begins at `pointer`, now marked as being freed. Faults on any other pointer, because callers
/// free in destructors, where a status would be dropped.
Allocation& claim_for_freeing(const char* function, const void* pointer, bool pinned) {
  Allocation* const allocation = find_allocation(pointer);
  if (allocation == nullptr || allocation->begin != pointer || allocation->free_queued ||
      (allocation->device == Allocation::pinned) != pinned) {
    fault("%s: %p was freed already, or is not a %s allocation", function, pointer, pinned ? "pinned" : "device");
  }
  allocation->free_queued = true;
  return *allocation;
}

void release_if_live(Allocation& allocation) {
  require_live("a free", allocation.begin, allocation.bytes);
  release(allocation);
}

}  // namespace

cudaError_t cudaMalloc(void** pointer, size_t bytes) {
  const ApiLock lock;
  *pointer = nullptr;
  if (forbidden_by_capture()) return failed(cudaErrorStreamCaptureUnsupported);
  if (bytes == 0) return cudaSuccess;
  Allocation* const allocation = reserve(bytes, current_device());
  if (allocation == nullptr) return failed(cudaErrorMemoryAllocation);
  const DeviceAccess access;
  commit(*allocation);
  ++totals.device_allocations;
  *pointer = allocation->begin;
  return cudaSuccess;
}

cudaError_t cudaFree(void* pointer) {
  const ApiLock lock;
  if (forbidden_by_capture()) return failed(cudaErrorStreamCaptureUnsupported);
  if (pointer == nullptr) return cudaSuccess;
  Allocation& allocation = claim_for_freeing("cudaFree", pointer, /*pinned=*/false);
  ++totals.host_waits;
  finish_device(allocation.device);
  release_if_live(allocation);
  return cudaSuccess;
}

cudaError_t cudaMallocHost(void** pointer, size_t bytes) {
  const ApiLock lock;
  *pointer = nullptr;
  if (forbidden_by_capture()) return failed(cudaErrorStreamCaptureUnsupported);
  if (bytes == 0) return cudaSuccess;
  const Allocation* const allocation = allocate_pinned(bytes);
  if (allocation == nullptr) return failed(cudaErrorMemoryAllocation);
  ++totals.pinned_allocations;
  *pointer = allocation->begin;
  return cudaSuccess;
}

cudaError_t cudaFreeHost(void* pointer) {
  const ApiLock lock;
  if (forbidden_by_capture()) return failed(cudaErrorStreamCaptureUnsupported);
  if (pointer == nullptr) return cudaSuccess;
  Allocation& allocation = claim_for_freeing("cudaFreeHost", pointer, /*pinned=*/true);
  ++totals.host_waits;
  for (int device = 0; device < device_count; ++device) finish_device(device);
  release(allocation);
  return cudaSuccess;
}

cudaError_t cudaMemPoolCreate(cudaMemPool_t* pool, const cudaMemPoolProps* properties) {
  const ApiLock lock;
  const cudaMemLocation location = properties->location;
  if (properties->allocType != cudaMemAllocationTypePinned || location.type != cudaMemLocationTypeDevice ||
      location.id < 0 || location.id >= device_count) {
    return failed(cudaErrorInvalidValue);
  }
  if (forbidden_by_capture()) return failed(cudaErrorStreamCaptureUnsupported);
  *pool = new CUmemPoolHandle_st{location.id};
  pools().insert(*pool);
  return cudaSuccess;
}

cudaError_t cudaMemPoolDestroy(cudaMemPool_t pool) {
  const ApiLock lock;
  if (pools().erase(pool) == 0) return failed(cudaErrorInvalidValue);
  delete pool;
  return cudaSuccess;
}

cudaError_t cudaMemPoolSetAttribute(cudaMemPool_t pool, cudaMemPoolAttr attribute, void* value) {
  const ApiLock lock;
  const bool valid = pools().contains(pool) && attribute == cudaMemPoolAttrReleaseThreshold && value != nullptr;
  return valid ? cudaSuccess : failed(cudaErrorInvalidValue);
}

cudaError_t cudaMallocFromPoolAsync(void** pointer, size_t bytes, cudaMemPool_t pool, cudaStream_t stream) {
  const ApiLock lock;
  *pointer = nullptr;
  Stream* const found = find_stream(stream);
  if (found == nullptr) return failed(cudaErrorInvalidResourceHandle);
  if (!pools().contains(pool)) return failed(cudaErrorInvalidValue);
  if (forbidden_by_capture(found)) return failed(cudaErrorStreamCaptureUnsupported);
  if (bytes == 0) return cudaSuccess;
  Allocation* const allocation = reserve(bytes, pool->device);
  if (allocation == nullptr) return failed(cudaErrorMemoryAllocation);
  ++totals.device_allocations;
  *pointer = allocation->begin;
  return found->submit([allocation] { commit(*allocation); });
}

cudaError_t cudaFreeAsync(void* pointer, cudaStream_t stream) {
  const ApiLock lock;
  Stream* const found = find_stream(stream);
  if (found == nullptr) return failed(cudaErrorInvalidResourceHandle);
  if (forbidden_by_capture(found)) return failed(cudaErrorStreamCaptureUnsupported);
  if (pointer == nullptr) return cudaSuccess;
  Allocation& allocation = claim_for_freeing("cudaFreeAsync", pointer, /*pinned=*/false);
  return found->submit([&allocation] { release_if_live(allocation); });
}
