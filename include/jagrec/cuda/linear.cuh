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
  if (status == CUBLAS_STATUS_SUCCESS) return;
  const ErrorKind kind = status == CUBLAS_STATUS_ALLOC_FAILED ? ErrorKind::out_of_memory : ErrorKind::device;
  fail(kind, "Cuda", "cannot ", action, ": ", cublasGetStatusString(status));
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

/// One operand of some products, whose matrices lie `step` floats apart.
struct Factor {
  const float* first;
  bool is_transposed = false;
  Index step = 0;
};

/// `count` products c = a·b, or c += a·b, in full float precision. No size may be 0.
struct Products {
  Factor a;
  Factor b;
  float* c;
  Index rows;
  Index columns;
  Index depth;
  Index count = 1;
  bool adds = false;
};

inline void multiply(const Cuda& cuda, const Products& products) {
  const auto& [a, b, c, rows, columns, depth, count, adds] = products;
  Queue& queue = *queue_of(cuda);
  const DeviceScope scope(queue.device);
  const std::scoped_lock lock(queue.blas_mutex);
  if (!queue.blas) queue.blas = std::make_shared<Blas>(queue);
  const auto operation = [](const Factor& factor) { return factor.is_transposed ? CUBLAS_OP_T : CUBLAS_OP_N; };
  const float one = 1;
  const float kept = adds ? 1 : 0;
  // cuBLAS reads these matrices as their transposes, and cᵀ = bᵀ·aᵀ.
  check(cublasSgemmStridedBatched_64(static_cast<const Blas*>(queue.blas.get())->handle(), operation(b), operation(a),
                                     columns, rows, depth, &one, b.first, b.is_transposed ? depth : columns, b.step,
                                     a.first, a.is_transposed ? rows : depth, a.step, &kept, c, columns, rows * columns,
                                     count),
        "multiply matrices");
}

}  // namespace device

inline void kernel(const LinearOp& /*op*/, const Cuda& cuda, const KernelCall& call) {
  const TensorRef& output = call.outputs[0];
  if (output.bytes() == 0) return;
  const bool has_bias = call.operands[2].present();
  const auto* const bias = call.operands[2].data<const float>();
  auto* const y = output.data<float>();
  const Index width = call.operands[1].shape[0];
  const Index depth = call.operands[1].shape[1];
  device::for_each(cuda, has_bias ? output.shape.numel() : 0, [=] __device__(Index i) { y[i] = bias[i % width]; });
  if (depth == 0) return cuda.fill_zero(y, has_bias ? 0 : output.bytes());
  device::multiply(cuda, {{call.operands[0].data<const float>()},
                          {call.operands[1].data<const float>(), true},
                          y,
                          output.shape.numel() / width,
                          width,
                          depth,
                          1,
                          has_bias});
}

inline void kernel(const MatMul& op, const Cuda& cuda, const KernelCall& call) {
  const TensorRef& output = call.outputs[0];
  if (output.bytes() == 0) return;
  const auto [rows, columns, depth, count, left, right] = MatMulLayout(op, call);
  if (depth == 0) return cuda.fill_zero(output.address, output.bytes());
  // cuBLAS takes the products whose matrices lie evenly apart in both operands.
  const Index run = std::min({count, left.run_length(), right.run_length()});
  for (Index i = 0; i < count; i += run) {
    const device::Factor a{call.operands[0].data<const float>() + left(i) * rows * depth, op.transpose_left,
                           left.run_step() * rows * depth};
    const device::Factor b{call.operands[1].data<const float>() + right(i) * depth * columns, op.transpose_right,
                           right.run_step() * depth * columns};
    device::multiply(cuda, {a, b, output.data<float>() + i * rows * columns, rows, columns, depth, run});
  }
}

}  // namespace jagrec::detail
