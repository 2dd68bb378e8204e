#include "tests/emulator/src/streams.hpp"

#include <algorithm>
#include <chrono>
#include <utility>

#include "tests/emulator/src/fault.hpp"
#include "tests/emulator/src/memory.hpp"

namespace emulator::detail {
namespace {

/// Each device's null stream, then the created ones.
struct Streams : std::vector<std::shared_ptr<Stream>> {
  Streams() {
    for (int device = 0; device < device_count; ++device) push_back(std::make_shared<Stream>(device, 0));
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

void wait_until(const Condition& is_met) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(30);
  while (!is_met()) {
    if (std::chrono::steady_clock::now() > deadline) fault("the host waits for work that never ends");
    immortal<std::mutex>().unlock();
    std::this_thread::sleep_for(std::chrono::microseconds(100));
    immortal<std::mutex>().lock();
  }
}

void finish_device(int device) {
  std::vector<Condition> ends;
  for (const auto& stream : all_streams()) {
    if (stream->device == device) ends.push_back(stream->progress());
  }
  // Streams have no order among themselves, so do not always give them the same one.
  static bool newest_first = false;
  newest_first = !newest_first;
  if (newest_first) std::ranges::reverse(ends);
  for (const Condition& end : ends) wait_until(end);
}

bool is_null_stream_out_of_use(int device) {
  return std::ranges::any_of(all_streams(), [device](const auto& stream) {
    return stream->device == device && stream->is_blocking() && stream->capture;
  });
}

}  // namespace emulator::detail

using namespace emulator::detail;

cudaError_t CUstream_st::submit(Work work, Condition may_start) {
  if (capture) {
    if (capture->invalidated) return failed(cudaErrorStreamCaptureInvalidated);
    capture->work.push_back(std::move(work));
    ++captured[this];
    return cudaSuccess;
  }
  for (const auto& other : all_streams()) {
    const bool comes_first = is_null_stream() ? other->is_blocking() : is_blocking() && other->is_null_stream();
    if (other->device != device || !comes_first) continue;
    if (other->capture) return other->capture->refuse(cudaErrorStreamCaptureImplicit);
    if (other->queue.empty()) continue;
    if (is_null_stream()) ++totals.null_stream_barriers;
    queue.push_back({[] {}, other->progress()});
    ++submitted;
  }
  queue.push_back({std::move(work), std::move(may_start)});
  ++submitted;
  return cudaSuccess;
}

bool CUstream_st::run_until(int64_t count) {
  if (completed >= count) return true;
  if (std::exchange(is_running, true)) return false;  // It waits for itself.
  const DeviceAccess access;
  for (; completed < count && (!queue.front().may_start || queue.front().may_start()); ++completed) {
    queue.front().work();
    queue.pop_front();
  }
  is_running = false;
  return completed >= count;
}

Condition CUstream_st::progress() {
  return [stream = shared_from_this(), count = submitted] { return stream->run_until(count); };
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  const ApiLock lock;
  if (flags > cudaStreamNonBlocking) return failed(cudaErrorInvalidValue);
  *stream = immortal<Streams>().emplace_back(std::make_shared<Stream>(current_device(), flags)).get();
  return cudaSuccess;
}

cudaError_t cudaStreamGetFlags(cudaStream_t stream, unsigned* flags) {
  const ApiLock lock;
  const Stream* const found = find_stream(stream);
  if (found == nullptr) return failed(cudaErrorInvalidResourceHandle);
  *flags = found->flags;
  return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  const ApiLock lock;
  if (stream == nullptr || find_stream(stream) == nullptr) return failed(cudaErrorInvalidResourceHandle);
  if (stream->capture) stream->capture->invalidated = true;
  stream->run_until(stream->submitted);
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
  wait_until(found->progress());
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
