// A stand-in for the CUDA runtime, so that tests run unmodified CUDA sources on the CPU. See ../README.md.
#pragma once

#include <cstddef>
#include <type_traits>
#include <typeinfo>
#include <utility>

#include "cuda_runtime_api.h"
#include "device_functions.h"

// NOLINTBEGIN(bugprone-reserved-identifier): these are CUDA's names.
#define __global__
#define __device__
#define __host__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)
// Blocks run one at a time, so one copy serves them all. The checker knows shared memory by its being thread-local.
#define __shared__ thread_local
// NOLINTEND(bugprone-reserved-identifier)

namespace emulator::detail {

inline constexpr size_t max_parameter_bytes = 32764;

template <class... Parameters>
consteval size_t parameter_bytes() {
  size_t end = 0;
  ((end = (end + alignof(Parameters) - 1) / alignof(Parameters) * alignof(Parameters) + sizeof(Parameters)), ...);
  return end;
}

/// A kernel with its arguments. `run(closure)` is the life of one thread, and `closure` may be copied as bytes.
struct KernelCall {
  void (*run)(const void* closure);
  const void* closure;
  size_t closure_bytes;
  const char* mangled_type;
};

cudaError_t launch(const cudaLaunchConfig_t& config, const KernelCall& call);

// Every thread copies the parameters, which is not worth checking.
#define JAGREC_UNCHECKED __attribute__((no_sanitize("address", "thread", "undefined")))

template <class Closure>
JAGREC_UNCHECKED void run_closure(const void* closure) {
  (*static_cast<const Closure*>(closure))();
}

template <class... Parameters>
cudaError_t launch(const cudaLaunchConfig_t& config, void (*kernel)(Parameters...),
                   const std::type_identity_t<Parameters>&... parameters) {
  const auto closure = [=]() JAGREC_UNCHECKED { kernel(parameters...); };
  return launch(config, {run_closure<decltype(closure)>, &closure, sizeof closure, typeid(kernel).name()});
}

#undef JAGREC_UNCHECKED

}  // namespace emulator::detail

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               Arguments&&... arguments) {
  static_assert(emulator::detail::parameter_bytes<Parameters...>() <= emulator::detail::max_parameter_bytes,
                "A kernel's parameters take at most 32,764 bytes: pass the rest in device memory.");
  static_assert((std::is_trivially_copy_constructible_v<Parameters> && ...),
                "A kernel's parameters are copied as bytes: pass or capture pointers, not their owners.");
  return emulator::detail::launch<Parameters...>(*config, kernel, std::forward<Arguments>(arguments)...);
}

template <class T>
cudaError_t cudaMalloc(T** pointer, size_t bytes) {
  return cudaMalloc(reinterpret_cast<void**>(pointer), bytes);
}

template <class T>
cudaError_t cudaMallocHost(T** pointer, size_t bytes) {
  return cudaMallocHost(reinterpret_cast<void**>(pointer), bytes);
}

template <class T>
cudaError_t cudaMallocFromPoolAsync(T** pointer, size_t bytes, cudaMemPool_t pool, cudaStream_t stream) {
  return cudaMallocFromPoolAsync(reinterpret_cast<void**>(pointer), bytes, pool, stream);
}
