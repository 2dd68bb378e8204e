#pragma once

#include <cuda_runtime.h>

#include <cstddef>
#include <stdexcept>
#include <vector>

/// What the emulator's own tests share.
namespace fixtures {

inline constexpr unsigned all_lanes = 0xFFFFFFFF;

inline void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

template <class Body>
__global__ void run_body(const __grid_constant__ Body body) {
  body(static_cast<int>(blockIdx.x * blockDim.x + threadIdx.x));
}

/// Queues `body(index)` for each thread.
template <class Body>
void launch(dim3 blocks, dim3 threads, const Body& body, cudaStream_t stream = nullptr) {
  const cudaLaunchConfig_t config{blocks, threads, 0, stream, nullptr, 0};
  check(cudaLaunchKernelEx(&config, run_body<Body>, body));
}

inline cudaStream_t new_stream() {
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  return stream;
}

inline cudaEvent_t new_event() {
  cudaEvent_t event = nullptr;
  check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
  return event;
}

/// Makes later work on `waiter` follow the work now on `awaited`.
inline void order_after(cudaStream_t waiter, cudaStream_t awaited) {
  const auto event = new_event();
  check(cudaEventRecord(event, awaited));
  check(cudaStreamWaitEvent(waiter, event));
  check(cudaEventDestroy(event));
}

inline cudaMemPool_t new_pool() {
  cudaMemPoolProps properties{};
  properties.allocType = cudaMemAllocationTypePinned;
  properties.location = {cudaMemLocationTypeDevice, 0};
  cudaMemPool_t pool = nullptr;
  check(cudaMemPoolCreate(&pool, &properties));
  return pool;
}

/// Uninitialised, and never freed.
template <class T>
T* allocate(size_t count) {
  T* pointer = nullptr;
  check(cudaMalloc(&pointer, count * sizeof(T)));
  return pointer;
}

template <class T>
T* upload(const std::vector<T>& values) {
  T* const pointer = allocate<T>(values.size());
  check(cudaMemcpyAsync(pointer, values.data(), values.size() * sizeof(T), cudaMemcpyHostToDevice));
  check(cudaStreamSynchronize(nullptr));
  return pointer;
}

/// A copy to it does not wait, as one to ordinary memory does.
inline int& pinned_zero() {
  int* number = nullptr;
  check(cudaMallocHost(&number, sizeof(int)));
  return *number = 0;
}

template <class T>
std::vector<T> download(const T* pointer, size_t count, cudaStream_t stream = nullptr) {
  std::vector<T> values(count);
  check(cudaMemcpyAsync(values.data(), pointer, count * sizeof(T), cudaMemcpyDeviceToHost, stream));
  check(cudaStreamSynchronize(stream));
  return values;
}

}  // namespace fixtures
