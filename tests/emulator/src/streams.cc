#include "tests/emulator/src/streams.hpp"

#include <algorithm>
#include <utility>

#include "tests/emulator/src/memory.hpp"

namespace emulator::detail {
namespace {

/// Each device's null stream, then the created ones.
struct Streams : std::vector<std::shared_ptr<Stream>> {
  Streams() {
    for (int device = 0; device < device_count; ++device) push_back(std::make_shared<Stream>(device));
  }
};

thread_local cudaStreamCaptureMode thread_mode = cudaStreamCaptureModeGlobal;

bool forbids_this_thread(const Capture& capture) {
  if (thread_mode == cudaStreamCaptureModeRelaxed) return false;
  return capture.mode == cudaStreamCaptureModeGlobal ||
         (capture.mode == cudaStreamCaptureModeThreadLocal && capture.thread == std::this_thread::get_id());
}

}  // namespace

const std::vector<std::shared_ptr<Stream>>& all_streams() { return immortal<Streams>(); }

Stream* find_stream(cudaStream_t handle) {
  if (handle == nullptr || handle == cudaStreamLegacy) return all_streams()[current_device()].get();
  const bool exists = std::ranges::any_of(all_streams(), [&](const auto& stream) { return stream.get() == handle; });
  return exists ? handle : nullptr;
}

bool forbidden_by_capture(const Stream* stream) {
  bool forbidden = false;
  for (const auto& other : all_streams()) {
    if (other->capture && (other.get() == stream || forbids_this_thread(*other->capture))) {
      other->capture->invalidated = forbidden = true;
    }
  }
  return forbidden;
}

void finish_device(int device) {
  // Streams have no order among themselves, so do not always give them the same one.
  static bool newest_first = false;
  newest_first = !newest_first;
  const auto& streams = all_streams();
  for (size_t i = 0; i < streams.size(); ++i) {
    Stream& stream = *streams[newest_first ? streams.size() - 1 - i : i];
    if (stream.device == device) stream.finish();
  }
}

}  // namespace emulator::detail

using namespace emulator::detail;

cudaError_t CUstream_st::submit(Work work) {
  if (!capture) {
    queue.push_back(std::move(work));
    ++submitted;
    return cudaSuccess;
  }
  if (capture->invalidated) return failed(cudaErrorStreamCaptureInvalidated);
  capture->work.push_back(std::move(work));
  ++captured[this];
  return cudaSuccess;
}

void CUstream_st::run_until(int64_t count) {
  if (completed >= count) return;
  const DeviceAccess access;
  for (; completed < count; ++completed) {
    queue.front()();
    queue.pop_front();
  }
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  const ApiLock lock;
  if (flags > cudaStreamNonBlocking) return failed(cudaErrorInvalidValue);
  *stream = immortal<Streams>().emplace_back(std::make_shared<Stream>(current_device())).get();
  return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  const ApiLock lock;
  if (stream == nullptr || find_stream(stream) == nullptr) return failed(cudaErrorInvalidResourceHandle);
  if (stream->capture) stream->capture->invalidated = true;
  stream->finish();
  std::erase(immortal<Streams>(), stream->shared_from_this());
  return cudaSuccess;
}

cudaError_t cudaStreamGetDevice(cudaStream_t stream, int* device) {
  const ApiLock lock;
  const Stream* const found = find_stream(stream);
  if (found == nullptr) return failed(cudaErrorInvalidResourceHandle);
  *device = found->device;
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  const ApiLock lock;
  Stream* const found = find_stream(stream);
  if (found == nullptr) return failed(cudaErrorInvalidResourceHandle);
  if (forbidden_by_capture(found)) return failed(cudaErrorStreamCaptureUnsupported);
  ++totals.host_waits;
  found->finish();
  return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize() {
  const ApiLock lock;
  for (const auto& stream : all_streams()) {
    if (stream->device == current_device() && forbidden_by_capture(stream.get())) {
      return failed(cudaErrorStreamCaptureUnsupported);
    }
  }
  ++totals.host_waits;
  finish_device(current_device());
  return cudaSuccess;
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  std::swap(*mode, thread_mode);
  return cudaSuccess;
}
