#include <algorithm>
#include <limits>
#include <memory>
#include <set>
#include <utility>

#include "tests/emulator/src/streams.hpp"

using namespace emulator::detail;

/// The point in a stream, or in a capture, at which the event was last recorded.
struct CUevent_st {
  int device = 0;
  std::shared_ptr<Stream> stream = {};
  int64_t position = 0;
  int polls = 0;
  bool in_capture = false;
  std::weak_ptr<Capture> capture = {};
  CapturedProgress captured = {};

  bool complete() const { return !stream || stream->completed >= position; }

  Condition progress() const {
    return [other = stream, until = position] { return other->run_until(until); };
  }
};

namespace {

constexpr int polls_before_progress = 100;

thread_local std::function<void()> before_record;

std::set<cudaEvent_t>& events() { return immortal<std::set<cudaEvent_t>>(); }

/// Whether the host may ask about `event` now.
cudaError_t check_observable(cudaEvent_t event) {
  if (!events().contains(event)) return failed(cudaErrorInvalidResourceHandle);
  if (const auto capture = event->capture.lock()) return capture->refuse(cudaErrorCapturedEvent);
  if (event->in_capture) return failed(cudaErrorInvalidValue);
  return forbidden_by_capture() ? failed(cudaErrorStreamCaptureUnsupported) : cudaSuccess;
}

/// Waiting for a captured event draws a stream into that capture.
cudaError_t join_capture(Stream& stream, const CUevent_st& event) {
  const auto capture = event.capture.lock();
  if (!capture) return failed(cudaErrorInvalidValue);
  if (stream.is_null_stream()) return capture->refuse(cudaErrorStreamCaptureImplicit);
  if (stream.capture && stream.capture != capture) return stream.capture->refuse(cudaErrorStreamCaptureMerge);
  stream.capture = capture;
  for (const auto& [other, count] : event.captured) stream.captured[other] = std::max(stream.captured[other], count);
  return cudaSuccess;
}

}  // namespace

void emulator::before_next_event_record(std::function<void()> action) { before_record = std::move(action); }

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  const ApiLock lock;
  if (flags > (cudaEventBlockingSync | cudaEventDisableTiming)) return failed(cudaErrorInvalidValue);
  *event = new CUevent_st{.device = current_device()};
  events().insert(*event);
  return cudaSuccess;
}

cudaError_t cudaEventCreate(cudaEvent_t* event) { return cudaEventCreateWithFlags(event, 0); }

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  const ApiLock lock;
  if (!events().contains(start) || !events().contains(end)) return failed(cudaErrorInvalidResourceHandle);
  if (!start->complete() || !end->complete()) return cudaErrorNotReady;
  *milliseconds = std::numeric_limits<float>::quiet_NaN();
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  const ApiLock lock;
  if (events().erase(event) == 0) return failed(cudaErrorInvalidResourceHandle);
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  if (before_record) std::exchange(before_record, {})();
  const ApiLock lock;
  Stream* const found = find_stream(stream);
  if (found == nullptr || !events().contains(event) || event->device != found->device) {
    return failed(cudaErrorInvalidResourceHandle);
  }
  if (found->capture) {
    *event = {.device = found->device, .in_capture = true, .capture = found->capture, .captured = found->captured};
  } else {
    // For the order among the null stream and the blocking ones, a record is work like any other.
    if (const cudaError_t status = found->submit([] {}); status != cudaSuccess) return status;
    *event = {.device = found->device, .stream = found->shared_from_this(), .position = found->submitted};
  }
  return cudaSuccess;
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  const ApiLock lock;
  if (const cudaError_t status = check_observable(event); status != cudaSuccess) return status;
  if (event->complete()) return cudaSuccess;
  if (++event->polls < polls_before_progress) return cudaErrorNotReady;
  if (event->polls == polls_before_progress) ++totals.host_waits;
  return event->stream->run_until(event->position) ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  const ApiLock lock;
  if (const cudaError_t status = check_observable(event); status != cudaSuccess) return status;
  ++totals.host_waits;
  if (!event->complete()) wait_until(event->progress());
  return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
  const ApiLock lock;
  Stream* const found = find_stream(stream);
  if (found == nullptr || !events().contains(event)) return failed(cudaErrorInvalidResourceHandle);
  if (flags != 0) return failed(cudaErrorInvalidValue);
  if (event->in_capture) return join_capture(*found, *event);
  if (found->capture && event->stream) return found->capture->refuse(cudaErrorStreamCaptureIsolation);
  if (event->complete()) return cudaSuccess;
  return found->submit([] {}, event->progress());
}
