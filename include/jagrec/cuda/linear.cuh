#pragma once

#include <cublas_v2.h>

#include <algorithm>
#include <memory>
#include <mutex>
#include <string_view>

#include "jagrec/cuda/launch.cuh"
#include "jagrec/ops/linear.hpp"

// The one header that needs cuBLAS.
namespace jagrec::detail {
namespace device {

inline void check(cublasStatus_t status, std::string_view action) {
  if (status != CUBLAS_STATUS_SUCCESS) fail("Cuda", "cannot ", action, ": ", cublasGetStatusString(status));
}

/// A queue's cuBLAS handle. It has working memory of its own, or cuBLAS would allocate inside a captured graph.
class Blas {
 public:
  explicit Blas(Queue& queue) : workspace_(queue.memory.allocate(workspace_bytes), Release{&queue.memory}) {
    cublasHandle_t handle = nullptr;
    check(cublasCreate(&handle), "start cuBLAS");
    handle_.reset(handle);
    check(cublasSetStream(handle, queue.stream), "give cuBLAS the stream");
    check(cublasSetWorkspace(handle, workspace_.get(), workspace_bytes), "give cuBLAS memory");
  }

  cublasHandle_t handle() const { return handle_.get(); }

 private:
  static constexpr Index workspace_bytes = Index{32} << 20;  // What cuBLAS's manual advises for Hopper.

  struct Release {
    MemoryPool* pool;
    void operator()(void* address) const { pool->release(address); }
  };

  std::unique_ptr<void, Release> workspace_;
  Owned<cublasHandle_t, cublasDestroy> handle_;
};

struct Factor {
  const TensorRef& matrix;
  bool is_transposed = false;
};

/// c = a·b, or c += a·b, in full float precision.
inline void multiply(const Cuda& cuda, const Factor& a, const Factor& b, const TensorRef& c, bool adds) {
  const Index depth = a.matrix.shape[a.is_transposed ? 0 : 1];
  if (c.bytes() == 0 || depth == 0) return cuda.fill_zero(c.address, adds ? 0 : c.bytes());
  Queue& queue = *queue_of(cuda);
  const DeviceScope scope(queue.device);
  const std::scoped_lock lock(queue.blas_mutex);
  if (!queue.blas) queue.blas = std::make_shared<Blas>(queue);
  const auto operation = [](const Factor& factor) { return factor.is_transposed ? CUBLAS_OP_T : CUBLAS_OP_N; };
  const float one = 1;
  const float kept = adds ? 1 : 0;
  // cuBLAS reads these matrices as their transposes, and cᵀ = bᵀ·aᵀ.
  check(cublasSgemm_64(static_cast<const Blas*>(queue.blas.get())->handle(), operation(b), operation(a), c.shape[1],
                       c.shape[0], depth, &one, b.matrix.data<const float>(), b.matrix.shape[1],
                       a.matrix.data<const float>(), a.matrix.shape[1], &kept, c.data<float>(), c.shape[1]),
        "multiply matrices");
}

}  // namespace device

inline void kernel(const LinearOp& /*op*/, const Cuda& cuda, const KernelCall& call) {
  const bool has_bias = call.operands[2].present();
  const auto* const bias = call.operands[2].data<const float>();
  auto* const y = call.outputs[0].data<float>();
  const Index width = call.outputs[0].shape[1];
  device::for_each(cuda, has_bias ? call.outputs[0].shape.numel() : 0,
                   [=] __device__(Index i) { y[i] = bias[i % width]; });
  device::multiply(cuda, {call.operands[0]}, {call.operands[1], true}, call.outputs[0], has_bias);
}

inline void kernel(const MatMul& op, const Cuda& cuda, const KernelCall& call) {
  device::multiply(cuda, {call.operands[0], op.transpose_left}, {call.operands[1]}, call.outputs[0], false);
}

}  // namespace jagrec::detail
