#pragma once

#include <cuda_runtime.h>

#include <memory>
#include <string_view>
#include <type_traits>

#include "jagrec/core/error.hpp"

#if defined(__CUDACC__) && !(defined(__CUDACC_EXTENDED_LAMBDA__) && defined(__CUDACC_RELAXED_CONSTEXPR__))
#error "jagrec's CUDA headers need nvcc -std=c++20 --extended-lambda --expt-relaxed-constexpr"
#endif

namespace jagrec::detail::device {

/// Throws unless `status` is success. `action` completes "cannot ...".
inline void check(cudaError_t status, std::string_view action) {
  if (status == cudaSuccess) return;
  static_cast<void>(cudaGetLastError());  // Or the program would find it again.
  const ErrorKind kind = status == cudaErrorMemoryAllocation ? ErrorKind::out_of_memory : ErrorKind::device;
  fail(kind, "Cuda", "cannot ", action, ": ", cudaGetErrorString(status));
}

/// Throws unless this machine has that GPU, and a driver for it.
inline void expect_device(int device) {
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  if (status == cudaErrorInsufficientDriver) {
    fail(ErrorKind::device, "Cuda",
         "this machine has no NVIDIA driver, or one too old for this program; use the Cpu backend");
  }
  if (status == cudaErrorNoDevice)
    fail(ErrorKind::device, "Cuda", "this machine has no usable NVIDIA GPU; use the Cpu backend");
  check(status, "count the GPUs");
  if (device < 0 || device >= count)
    fail(ErrorKind::device, "Cuda", "expected a device from 0 to ", count - 1, ", got ", device);
}

/// Makes a device the calling thread's current one while it lives.
class DeviceScope {
 public:
  explicit DeviceScope(int device) : device_(device) {
    check(cudaGetDevice(&previous_), "find the current device");
    if (previous_ != device_) check(cudaSetDevice(device_), "select the device");
  }

  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;

  ~DeviceScope() {
    // It fails if the previous device cannot be used, and then nothing is lost by staying here.
    if (previous_ != device_ && cudaSetDevice(previous_) != cudaSuccess) static_cast<void>(cudaGetLastError());
  }

 private:
  int device_;
  int previous_ = 0;
};

/// Destroying a handle fails only once the device or the process is lost, and then nobody is left to tell.
template <auto Destroy>
struct Destroyer {
  void operator()(auto* handle) const { static_cast<void>(Destroy(handle)); }
};

/// Owns a handle of one of CUDA's libraries.
template <class Handle, auto Destroy>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, Destroyer<Destroy>>;

using Event = Owned<cudaEvent_t, cudaEventDestroy>;
using SharedEvent = std::shared_ptr<Event::element_type>;

/// An event of the current device.
inline Event make_event() {
  cudaEvent_t event = nullptr;
  check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "create an event");
  return Event(event);
}

/// While it lives, this thread may allocate, free and query without spoiling a capture of another stream.
class RelaxedCapture {
 public:
  RelaxedCapture() { check(cudaThreadExchangeStreamCaptureMode(&mode_), "relax the capture mode"); }
  RelaxedCapture(const RelaxedCapture&) = delete;
  RelaxedCapture& operator=(const RelaxedCapture&) = delete;
  ~RelaxedCapture() { static_cast<void>(cudaThreadExchangeStreamCaptureMode(&mode_)); }

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

/// It does not wait.
inline bool has_happened(cudaEvent_t event, std::string_view action) {
  const RelaxedCapture relaxed;
  const cudaError_t status = cudaEventQuery(event);
  if (status != cudaErrorNotReady) check(status, action);
  return status == cudaSuccess;
}

inline bool is_capturing(cudaStream_t stream) {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  const cudaError_t result = cudaStreamIsCapturing(stream, &status);
  // The default stream is out of use while a stream that it would block is being captured.
  if (result == cudaErrorStreamCaptureImplicit) {
    static_cast<void>(cudaGetLastError());
    return true;
  }
  check(result, "query the stream");
  return status != cudaStreamCaptureStatusNone;
}

/// Throws, and leaves the capture valid, if the stream is being captured. `action` completes "cannot ...".
inline void expect_no_capture(cudaStream_t stream, std::string_view action) {
  if (!is_capturing(stream)) return;
  fail("Cuda", "cannot ", action, " while the stream is being captured: capture a Program that has already run with ",
       "this workspace on inputs of these sizes, and whose sizes do not depend on its data");
}

}  // namespace jagrec::detail::device
