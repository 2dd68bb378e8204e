#pragma once

#include <cstdint>
#include <functional>

#include "driver_types.h"

namespace emulator {

/// Calls accepted since the process began, on all devices. Subtract two readings to measure the code between them.
struct Counters {
  int64_t kernel_launches = 0;  ///< Captured ones count once, when captured.
  int64_t library_calls = 0;    ///< Scans, sorts and matrix products.
  int64_t graph_launches = 0;
  int64_t device_allocations = 0;
  int64_t pinned_allocations = 0;
  int64_t host_waits = 0;               ///< Calls that wait for a stream or a device, whether or not work was queued.
  int64_t collectives = 0;              ///< NCCL's, once for all ranks.
  int64_t first_device_selections = 0;  ///< cudaSetDevice(0), which on a GPU makes a context there.
  int64_t null_stream_barriers = 0;     ///< Times that the null stream had to wait for a blocking one.

  friend Counters operator-(const Counters& after, const Counters& before) {
    return {after.kernel_launches - before.kernel_launches,
            after.library_calls - before.library_calls,
            after.graph_launches - before.graph_launches,
            after.device_allocations - before.device_allocations,
            after.pinned_allocations - before.pinned_allocations,
            after.host_waits - before.host_waits,
            after.collectives - before.collectives,
            after.first_device_selections - before.first_device_selections,
            after.null_stream_barriers - before.null_stream_barriers};
  }
};

Counters counters();

/// Makes cudaGetDeviceCount return `status` and leave the count unwritten. cudaSuccess restores it.
void set_device_count_status(cudaError_t status);

/// Runs `action` inside this thread's next cudaEventRecord, before that takes effect, as another thread might.
void before_next_event_record(std::function<void()> action);

/// From now on, no collective of the NCCL communicators that exist ends. `is_noticed` gives them an asynchronous error.
void cut_nccl_links(bool is_noticed);

/// Makes cuBLASLt find no algorithm, or find them again.
void refuse_epilogues(bool refuses);

/// Whether the program was compiled for the race checker.
bool checks_races();

}  // namespace emulator
