#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <thread>
#include <vector>

#include "tests/emulator/src/runtime.hpp"

namespace emulator::detail {

using Work = std::function<void()>;
using Stream = CUstream_st;
/// It may run other streams' work.
using Condition = std::function<bool()>;

/// A graph being recorded. The order in which work was added respects all its dependencies.
struct Capture {
  Stream* origin = nullptr;
  cudaStreamCaptureMode mode = cudaStreamCaptureModeGlobal;
  std::thread::id thread = std::this_thread::get_id();
  std::vector<Work> work = {};
  bool invalidated = false;

  /// Invalidates the capture, and fails with `error`.
  cudaError_t refuse(cudaError_t error) {
    invalidated = true;
    return failed(error);
  }
};

/// Within a capture, how much of each stream's work comes before some point.
using CapturedProgress = std::map<const Stream*, int64_t>;

/// The stream behind a handle, or null if there is none. The null handle is the current device's own stream.
Stream* find_stream(cudaStream_t handle);

const std::vector<std::shared_ptr<Stream>>& all_streams();

/// Whether a capture forbids this thread to wait, allocate or free, on `stream` if there is one. If so, that capture
/// is invalidated.
bool forbidden_by_capture(const Stream* stream = nullptr);

/// Blocks the host, with the ApiLock given up meanwhile, until other threads have made `is_met`. Faults if they do not.
void wait_until(const Condition& is_met);

/// Waits for everything queued on `device`.
void finish_device(int device);

/// Whether a stream that the null stream of this device would block is being captured.
bool is_null_stream_out_of_use(int device);

}  // namespace emulator::detail

/// A queue of work, none of which runs until something waits for it.
struct CUstream_st : std::enable_shared_from_this<CUstream_st> {
  struct Piece {
    emulator::detail::Work work;
    emulator::detail::Condition may_start;  // Empty if it always may.
  };

  CUstream_st(int device_index, unsigned creation_flags) : device(device_index), flags(creation_flags) {}

  /// Queues `work`, or adds it to the capture. The null stream and the blocking ones wait for each other.
  cudaError_t submit(emulator::detail::Work work, emulator::detail::Condition may_start = {});

  /// Runs work until the first `count` pieces ever submitted are complete. False if one of them cannot start yet.
  bool run_until(int64_t count);

  /// What holds once the work submitted so far is complete.
  emulator::detail::Condition progress();

  bool is_null_stream() const { return this == emulator::detail::all_streams()[device].get(); }
  bool is_blocking() const { return flags != cudaStreamNonBlocking && !is_null_stream(); }

  const int device;
  const unsigned flags;
  int64_t submitted = 0;
  int64_t completed = 0;
  bool is_running = false;
  std::deque<Piece> queue;
  std::shared_ptr<emulator::detail::Capture> capture;
  emulator::detail::CapturedProgress captured;
};
