#include "tests/emulator/src/runtime.hpp"

#include <utility>

namespace emulator::detail {
namespace {

thread_local int selected_device = 0;
thread_local cudaError_t last_error = cudaSuccess;
cudaError_t device_count_status = cudaSuccess;

}  // namespace

Counters totals;

int current_device() { return selected_device; }

cudaError_t failed(cudaError_t error) { return last_error = error; }

}  // namespace emulator::detail

using namespace emulator::detail;

emulator::Counters emulator::counters() {
  const ApiLock lock;
  return totals;
}

void emulator::set_device_count_status(cudaError_t status) {
  const ApiLock lock;
  device_count_status = status;
}

cudaError_t cudaGetDeviceCount(int* count) {
  const ApiLock lock;
  if (device_count_status != cudaSuccess) return failed(device_count_status);
  *count = device_count;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  if (device < 0 || device >= device_count) return failed(cudaErrorInvalidDevice);
  *properties = {"Emulator", 8, 0, 0};
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* device) {
  *device = selected_device;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  if (device < 0 || device >= device_count) return failed(cudaErrorInvalidDevice);
  const ApiLock lock;
  if (device == 0) ++totals.first_device_selections;
  selected_device = device;
  return cudaSuccess;
}

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }

const char* cudaGetErrorString(cudaError_t error) {
  switch (error) {
    case cudaSuccess:
      return "no error";
    case cudaErrorInvalidValue:
      return "invalid argument";
    case cudaErrorMemoryAllocation:
      return "out of memory";
    case cudaErrorCudartUnloading:
      return "driver shutting down";
    case cudaErrorInvalidConfiguration:
      return "invalid configuration argument";
    case cudaErrorInvalidPitchValue:
      return "invalid pitch argument";
    case cudaErrorInsufficientDriver:
      return "CUDA driver version is insufficient for CUDA runtime version";
    case cudaErrorNoDevice:
      return "no CUDA-capable device is detected";
    case cudaErrorInvalidDevice:
      return "invalid device ordinal";
    case cudaErrorInvalidResourceHandle:
      return "invalid resource handle";
    case cudaErrorIllegalState:
      return "the operation cannot be performed in the present state";
    case cudaErrorNotReady:
      return "device not ready";
    case cudaErrorStreamCaptureUnsupported:
      return "operation not permitted when stream is capturing";
    case cudaErrorStreamCaptureInvalidated:
      return "operation failed due to a previous error during capture";
    case cudaErrorStreamCaptureMerge:
      return "operation would result in a merge of separate capture sequences";
    case cudaErrorStreamCaptureUnmatched:
      return "capture was not ended in the same stream as it began";
    case cudaErrorStreamCaptureUnjoined:
      return "capturing stream has unjoined work";
    case cudaErrorStreamCaptureIsolation:
      return "dependency created on uncaptured work in another stream";
    case cudaErrorStreamCaptureImplicit:
      return "operation would make the legacy stream depend on a capturing stream";
    case cudaErrorCapturedEvent:
      return "operation not permitted on an event last recorded in a capturing stream";
    case cudaErrorStreamCaptureWrongThread:
      return "attempt to terminate a thread-local capture from another thread";
  }
  return "unrecognized error code";
}
