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

/// Runs everything queued on `device`.
void finish_device(int device);

}  // namespace emulator::detail

/// A queue of work, none of which runs until something waits for it.
struct CUstream_st : std::enable_shared_from_this<CUstream_st> {
  explicit CUstream_st(int device_index) : device(device_index) {}

  /// Queues `work`, or adds it to the capture.
  cudaError_t submit(emulator::detail::Work work);

  /// Runs work until the first `count` pieces ever submitted are complete.
  void run_until(int64_t count);

  void finish() { run_until(submitted); }

  const int device;
  int64_t submitted = 0;
  int64_t completed = 0;
  std::deque<emulator::detail::Work> queue;
  std::shared_ptr<emulator::detail::Capture> capture;
  emulator::detail::CapturedProgress captured;
};
