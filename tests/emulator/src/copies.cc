#include <cstring>
#include <utility>
#include <vector>

#include "tests/emulator/src/fault.hpp"
#include "tests/emulator/src/memory.hpp"
#include "tests/emulator/src/streams.hpp"

using namespace emulator::detail;

namespace {

bool is_pageable(const void* address) { return !is_device_address(address) && find_allocation(address) == nullptr; }

/// `height` rows of `width` bytes. Neither is zero.
struct Copy {
  char* to;
  size_t to_pitch;
  const char* from;
  size_t from_pitch;
  size_t width, height;

  size_t extent(size_t pitch) const { return (height - 1) * pitch + width; }

  /// Applies `require` to each end that is device or pinned memory.
  void check(decltype(require_live)* require) const {
    if (!is_pageable(to)) require("a copy's destination", to, extent(to_pitch));
    if (!is_pageable(from)) require("a copy's source", from, extent(from_pitch));
  }

  void run() const {
    check(require_live);
    for (size_t row = 0; row < height; ++row) {
      char* const destination = to + row * to_pitch;
      const char* const source = from + row * from_pitch;
      if (destination != source && destination < source + width && source < destination + width) {
        fault("a copy's source and destination overlap");
      }
      std::memmove(destination, source, width);
    }
  }
};

void check_direction(const Copy& copy, cudaMemcpyKind kind) {
  if (kind == cudaMemcpyDefault) return;
  const bool to_device = kind == cudaMemcpyHostToDevice || kind == cudaMemcpyDeviceToDevice;
  const bool from_device = kind == cudaMemcpyDeviceToHost || kind == cudaMemcpyDeviceToDevice;
  if (to_device != is_device_address(copy.to) || from_device != is_device_address(copy.from)) {
    fault("a copy's kind does not match its pointers");
  }
}

/// The same copy, from a snapshot of its source taken now.
Work staged(Copy copy) {
  std::vector<char> snapshot(copy.width * copy.height);
  for (size_t row = 0; row < copy.height; ++row) {
    std::memcpy(&snapshot[row * copy.width], copy.from + row * copy.from_pitch, copy.width);
  }
  return [copy, snapshot = std::move(snapshot)] {
    Copy{copy.to, copy.to_pitch, snapshot.data(), copy.width, copy.width, copy.height}.run();
  };
}

}  // namespace

cudaError_t cudaMemcpy2DAsync(void* to, size_t to_pitch, const void* from, size_t from_pitch, size_t width,
                              size_t height, cudaMemcpyKind kind, cudaStream_t stream) {
  const ApiLock lock;
  Stream* const found = find_stream(stream);
  if (found == nullptr) return failed(cudaErrorInvalidResourceHandle);
  if (width == 0 || height == 0) return cudaSuccess;
  if (width > to_pitch || width > from_pitch) return failed(cudaErrorInvalidPitchValue);
  if (to == nullptr || from == nullptr) return failed(cudaErrorInvalidValue);
  const Copy copy{static_cast<char*>(to), to_pitch, static_cast<const char*>(from), from_pitch, width, height};
  check_direction(copy, kind);
  copy.check(require_allocated);
  // A graph keeps the pointer, whatever memory it is to.
  if (is_pageable(from) && !found->capture) return found->submit(staged(copy));
  const cudaError_t status = found->submit([copy] { copy.run(); });
  if (status == cudaSuccess && is_pageable(to) && !found->capture) {
    ++totals.host_waits;
    wait_until(found->progress());
  }
  return status;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind, cudaStream_t stream) {
  return cudaMemcpy2DAsync(to, bytes, from, bytes, bytes, 1, kind, stream);
}

cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t stream) {
  const ApiLock lock;
  Stream* const found = find_stream(stream);
  if (found == nullptr) return failed(cudaErrorInvalidResourceHandle);
  if (bytes == 0) return cudaSuccess;
  require_allocated("a memset", to, bytes);
  return found->submit([=] {
    require_live("a memset", to, bytes);
    std::memset(to, value, bytes);
  });
}
