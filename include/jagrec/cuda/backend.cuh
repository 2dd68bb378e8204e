#pragma once

#include <atomic>
#include <cstddef>
#include <cstring>
#include <memory>
#include <mutex>
#include <optional>
#include <string_view>
#include <utility>

#include "jagrec/core/backend.hpp"
#include "jagrec/cuda/faults.cuh"
#include "jagrec/cuda/memory_pool.cuh"
#include "jagrec/cuda/staging.cuh"

namespace jagrec {

struct CudaOptions {
  int device = 0;
  /// A stream of that device, which must outlive the backend, its copies and their tensors. Null is the legacy default
  /// stream. The per-thread one will not do, since tensors pass between threads.
  cudaStream_t stream = nullptr;
  /// Whether matrix products may round their factors to TF32's 10 bits, to run on tensor cores. Sums stay in float.
  bool allow_tf32_products = false;
  /// Likewise, to bfloat16's 7 bits. It takes precedence.
  bool allow_bfloat16_products = false;
};

namespace detail {
namespace device {

inline unsigned flags_of(cudaStream_t stream) {
  unsigned flags = 0;
  check(cudaStreamGetFlags(stream, &flags), "query the stream");
  return flags;
}

/// What the copies of a Cuda value share.
struct Queue {
  explicit Queue(const CudaOptions& given)
      : options(given),
        device(given.device),
        stream(given.stream != nullptr ? given.stream : cudaStreamLegacy),
        is_blocking(stream != cudaStreamLegacy && flags_of(stream) != cudaStreamNonBlocking),
        shared(DeviceState::of(device)),
        memory(device, stream),
        staging(shared, stream),
        fault(static_cast<FaultRecord*>(memory.allocate(sizeof(FaultRecord)))) {
    clear_fault();
  }

  Queue(const Queue&) = delete;
  Queue& operator=(const Queue&) = delete;

  ~Queue() {
    blas.reset();
    memory.release(fault);
  }

  void clear_fault() const { check(cudaMemsetAsync(fault, 0, sizeof(FaultRecord), stream), "clear memory"); }

  /// Whether CUDA by itself orders the work of the two as it is queued.
  bool is_ordered_with(const Queue& other) const {
    return stream == other.stream || (is_blocking && other.stream == cudaStreamLegacy) ||
           (other.is_blocking && stream == cudaStreamLegacy);
  }

  /// Waits for the stream, with `bytes` copied to the host, and returns the fault record as it was then. The device
  /// must be current.
  FaultRecord read(void* to, const void* from, Index bytes) const {
    // A copy to pageable memory is a wait of its own, and one that cannot be interrupted.
    constexpr Index most_pinned_bytes = 64 << 10;
    constexpr std::string_view waiting = "finish the stream's work";
    const bool is_small = bytes <= most_pinned_bytes;
    if (!is_small) shared.wait(stream, waiting);
    // If anything throws, the buffer is not given back, since a copy into it may still be queued.
    const std::optional<std::byte*> spare = shared.read_buffers.take();
    std::byte* const buffer = spare ? *spare : allocate_pinned(most_pinned_bytes + Index{sizeof(FaultRecord)});
    const auto copy = [&](void* into, const void* source, std::size_t count) {
      check(cudaMemcpyAsync(into, source, count, cudaMemcpyDefault, stream), "copy from the device");
    };
    if (bytes > 0) copy(is_small ? buffer : to, from, bytes);
    copy(buffer + most_pinned_bytes, fault, sizeof(FaultRecord));
    shared.wait(stream, waiting);
    if (bytes > 0 && is_small) std::memcpy(to, buffer, bytes);
    FaultRecord record{};
    std::memcpy(&record, buffer + most_pinned_bytes, sizeof record);
    shared.read_buffers.give_back(buffer);
    return record;
  }

  Owned<cudaStream_t, cudaStreamDestroy> own_stream;  // If `stream` is the library's. First, so that it goes last.
  const CudaOptions options;
  const int device;
  cudaStream_t stream;
  const bool is_blocking;
  DeviceState& shared;
  MemoryPool memory;
  Staging staging;
  FaultRecord* const fault;
  FaultSites fault_sites;
  std::atomic<HeldMemory*> memory_of_graph{nullptr};  // While a CudaGraph is capturing.
  std::atomic<Index> waits{0};
  std::mutex blas_mutex;
  std::shared_ptr<void> blas;  // Made by cuda/blas.cuh, the one header that knows cuBLAS.
};

}  // namespace device

/// As Cuda's base, it also lets calls in earlier layers find this namespace's overloads for Cuda.
class CudaQueueHandle {
 public:
  /// Throws if there is no GPU.
  friend const std::shared_ptr<device::Queue>& queue_of(const CudaQueueHandle& cuda) {
    if (cuda.queue_) return cuda.queue_;
    // The default stream is the process's, and so is its queue. It is never destroyed, since CUDA may go first.
    static const auto* const default_queue = new std::shared_ptr<device::Queue>(make_queue({}));
    return *default_queue;
  }

  friend device::DeviceScope device_scope(const CudaQueueHandle& cuda) {
    return device::DeviceScope(queue_of(cuda)->device);
  }

  /// Makes the backend's device the calling thread's current one for good.
  friend void select_device(const CudaQueueHandle& cuda) {
    device::check(cudaSetDevice(queue_of(cuda)->device), "select the device");
  }

  /// Null unless a CudaGraph is capturing here. Whoever reuses memory from call to call adds it, and may then let go of
  /// it.
  friend HeldMemory* memory_of_graph(const CudaQueueHandle& cuda) { return queue_of(cuda)->memory_of_graph; }

  /// How often the host has waited for this backend.
  friend Index wait_count(const CudaQueueHandle& cuda) { return queue_of(cuda)->waits; }

  friend bool is_being_captured(const CudaQueueHandle& cuda) {
    const auto scope = device_scope(cuda);
    return device::is_capturing(queue_of(cuda)->stream);
  }

 protected:
  static std::shared_ptr<device::Queue> make_queue(const CudaOptions& options) {
    device::expect_device(options.device);
    if (options.stream == cudaStreamPerThread)
      fail("Cuda", "expected a stream that all threads share, got cudaStreamPerThread");
    const device::DeviceScope scope(options.device);
    return std::make_shared<device::Queue>(options);
  }

  std::shared_ptr<device::Queue> queue_;
};

/// Calls `call(stream)` with the backend's device current, and checks its status. `action` completes "cannot ...".
template <class Call>
void on_stream(const CudaQueueHandle& cuda, std::string_view action, const Call& call) {
  const device::Queue& queue = *queue_of(cuda);
  const device::DeviceScope scope(queue.device);
  device::check(call(queue.stream), action);
}

}  // namespace detail

/// The CUDA backend: a stream of one GPU, with a memory pool. Ops are queued there and return at once. `Cuda{}` is
/// device 0's default stream. Make a value once and copy it; any number of threads may use it.
///
/// What a kernel finds wrong with a batch, such as a bad id, is thrown by the next call that waits on this value or a
/// copy: `synchronize`, or a read such as `to_vector`. Threads that must each get their own errors need a value each.
class Cuda : public detail::CudaQueueHandle {
 public:
  using EagerBackend = Cuda;

  /// It touches the GPU only when it is first used.
  Cuda() = default;

  /// Throws if there is no driver or no such device.
  explicit Cuda(const CudaOptions& options) { queue_ = make_queue(options); }

  int device() const { return queue_ ? queue_->device : 0; }
  cudaStream_t stream() const { return queue_ ? queue_->stream : cudaStreamLegacy; }

  /// Waits for the work queued so far, and throws the first error that it found. The backend stays usable.
  void synchronize() const { copy_to_host(nullptr, nullptr, 0); }

  /// Orders the work queued here from now on after that queued on `other` so far. The host does not wait. Ops call this
  /// for their operands. It does nothing during a capture, and throws if the devices differ.
  void wait_for(const Cuda& other) const {
    if (other.device() != device()) {
      detail::fail("Cuda", "expected tensors on one device, got devices ", device(), " and ", other.device(),
                   "; move them with to(tree, backend)");
    }
    if (queue_of(*this)->is_ordered_with(*queue_of(other))) return;
    const auto scope = device_scope(*this);
    if (detail::device::is_capturing(stream()) || detail::device::is_capturing(other.stream())) return;
    const detail::device::Event event = detail::device::make_event();
    detail::device::check(cudaEventRecord(event.get(), other.stream()), "record an event");
    // If another thread has just begun to capture there, waiting would draw this stream into its capture.
    if (detail::device::is_capturing(other.stream())) return;
    detail::device::check(cudaStreamWaitEvent(stream(), event.get(), 0), "order two streams");
  }

  /// Uninitialised device memory, aligned to 256 bytes, which is allocated and freed in the stream's order.
  std::shared_ptr<void> allocate(Index bytes) const {
    const std::shared_ptr<detail::device::Queue>& queue = queue_of(*this);
    const auto scope = device_scope(*this);
    return {queue->memory.allocate(bytes), [queue](void* address) { queue->memory.release(address); }};
  }

  void fill_zero(void* to, Index bytes) const {
    if (bytes == 0) return;
    detail::on_stream(*this, "clear memory", [&](cudaStream_t on) { return cudaMemsetAsync(to, 0, bytes, on); });
  }

  /// Packs `rows` runs of `row_bytes`, which lie `from_pitch` bytes apart on the device, one after another.
  void copy_rows(void* to, const void* from, Index rows, Index row_bytes, Index from_pitch) const {
    if (rows == 0 || row_bytes == 0) return;
    detail::on_stream(*this, "copy memory", [&](cudaStream_t on) {
      return rows == 1 ? cudaMemcpyAsync(to, from, row_bytes, cudaMemcpyDefault, on)
                       : cudaMemcpy2DAsync(to, row_bytes, from, from_pitch, row_bytes, rows, cudaMemcpyDefault, on);
    });
  }

  /// Queues a copy through pinned memory. `from` may change as soon as this returns.
  void copy_from_host(void* to, const void* from, Index bytes) const {
    detail::device::Queue& queue = *queue_of(*this);
    const auto scope = device_scope(*this);
    detail::device::expect_no_capture(stream(), "copy from the host");
    queue.staging.copy(static_cast<std::byte*>(to), static_cast<const std::byte*>(from), bytes);
  }

  /// Copies and then synchronises.
  void copy_to_host(void* to, const void* from, Index bytes) const {
    detail::device::Queue& queue = *queue_of(*this);
    const auto scope = device_scope(*this);
    detail::device::expect_no_capture(stream(), "wait for the device");
    ++queue.waits;
    if (const detail::device::FaultRecord fault = queue.read(to, from, bytes); fault.ticket != 0) {
      queue.clear_fault();
      queue.fault_sites.throw_for(fault);
    }
    queue.memory.rethrow_failure();
  }

  /// Whether one is a copy of the other, or both are `Cuda{}`.
  friend bool operator==(const Cuda& a, const Cuda& b) { return a.queue_ == b.queue_; }
};

static_assert(detail::Queued<Cuda>);

/// A backend with the device and the options of `cuda`, on a new stream that waits for no other. The stream lasts as
/// long as the backend, its copies and their tensors. Give one to each thread that serves, or captures.
inline Cuda with_own_stream(const Cuda& cuda) {
  const auto scope = device_scope(cuda);
  CudaOptions options = queue_of(cuda)->options;
  detail::device::check(cudaStreamCreateWithFlags(&options.stream, cudaStreamNonBlocking), "create a stream");
  detail::device::Owned<cudaStream_t, cudaStreamDestroy> owned(options.stream);
  Cuda other(options);
  queue_of(other)->own_stream = std::move(owned);
  return other;
}

}  // namespace jagrec
