#pragma once

#include <mutex>

#include "tests/emulator/include/cuda_runtime_api.h"
#include "tests/emulator/include/emulator.hpp"

namespace emulator::detail {

inline constexpr int device_count = 2;

/// The one `T`. It is never destroyed, since static destructors may still call the API.
template <class T>
T& immortal() {
  static T& instance = *new T;
  return instance;
}

/// Held by every API call that uses shared state, and so while any stream work runs.
class ApiLock {
  std::lock_guard<std::mutex> guard_{immortal<std::mutex>()};
};

/// Guarded by ApiLock.
extern Counters totals;

/// The calling thread's device.
int current_device();

/// Returns `error`, and keeps it for cudaGetLastError.
cudaError_t failed(cudaError_t error);

}  // namespace emulator::detail
