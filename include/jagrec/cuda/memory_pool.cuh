#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "jagrec/core/dtype.hpp"
#include "jagrec/cuda/status.cuh"

namespace jagrec::detail::device {

/// Device memory that is allocated and freed in one stream's order. Any number of threads may use it at once.
class MemoryPool {
 public:
  MemoryPool(int device, cudaStream_t stream) : device_(device), stream_(stream) {
    cudaMemPoolProps properties{};
    properties.allocType = cudaMemAllocationTypePinned;
    properties.location.type = cudaMemLocationTypeDevice;
    properties.location.id = device;
    cudaMemPool_t pool = nullptr;
    check(cudaMemPoolCreate(&pool, &properties), "create a memory pool");
    pool_.reset(pool);
    // By default a pool gives its free memory back at every synchronisation, and must map it again.
    std::uint64_t kept_bytes = std::numeric_limits<std::uint64_t>::max();
    check(cudaMemPoolSetAttribute(pool, cudaMemPoolAttrReleaseThreshold, &kept_bytes), "configure a memory pool");
  }

  MemoryPool(const MemoryPool&) = delete;
  MemoryPool& operator=(const MemoryPool&) = delete;
  ~MemoryPool() { release(nullptr); }

  /// Never null. The device must be current.
  void* allocate(Index bytes) {
    expect_no_capture(stream_, "allocate");
    void* address = nullptr;
    const cudaError_t status = cudaMallocFromPoolAsync(&address, std::max<Index>(bytes, 1), pool_.get(), stream_);
    if (status != cudaSuccess) check(status, text("allocate ", bytes, " bytes"));
    return address;
  }

  /// Frees `address`, if it is not null, after the work queued so far. A capture cannot hold that, so during one it is
  /// left for a later call.
  void release(void* address) noexcept {
    const std::scoped_lock lock(mutex_);
    try {
      if (address != nullptr) unfreed_.push_back(address);
      const DeviceScope scope(device_);
      if (unfreed_.empty() || is_capturing(stream_)) return;
      const RelaxedCapture relaxed;
      for (; !readers_.empty(); readers_.pop_back())
        check(cudaStreamWaitEvent(stream_, readers_.back().get(), 0), "order two streams");
      cudaError_t status = cudaSuccess;
      for (; !unfreed_.empty() && status == cudaSuccess; unfreed_.pop_back())
        status = cudaFreeAsync(unfreed_.back(), stream_);
      check(status, "free memory");
    } catch (const Error& error) {
      failure_ = error.what();
    }
  }

  /// Nothing is freed from now on until the work of another stream, up to this event, has read it.
  void free_only_after(SharedEvent event) noexcept {
    const std::scoped_lock lock(mutex_);
    readers_.push_back(std::move(event));
  }

  /// Throws what `release` could not.
  void rethrow_failure() {
    const std::scoped_lock lock(mutex_);
    if (!failure_.empty()) throw Error(ErrorKind::device, "", std::exchange(failure_, {}));
  }

 private:
  int device_;
  cudaStream_t stream_;
  Owned<cudaMemPool_t, cudaMemPoolDestroy> pool_;
  std::mutex mutex_;
  std::vector<void*> unfreed_;
  std::vector<SharedEvent> readers_;
  std::string failure_;
};

}  // namespace jagrec::detail::device
