#pragma once

#include <cublasLt.h>
#include <cublas_v2.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <string_view>

#include "jagrec/cuda/backend.cuh"
#include "jagrec/cuda/elements.cuh"

// The one header that needs cuBLAS.
namespace jagrec::detail::device {

inline void check(cublasStatus_t status, std::string_view action) {
  if (status == CUBLAS_STATUS_SUCCESS) return;
  const ErrorKind kind = status == CUBLAS_STATUS_ALLOC_FAILED ? ErrorKind::out_of_memory : ErrorKind::device;
  fail(kind, "Cuda", "cannot ", action, ": ", cublasGetStatusString(status));
}

// cuBLAS loads cuBLASLt, so weak references reach it without another library on the compiler line. They are null in a
// program that has not loaded it. Unlike weak declarations, they leave the program's own calls to it as they are.
namespace lt {

// NOLINTNEXTLINE(bugprone-macro-parentheses): `name` is being declared.
#define JAGREC_WEAK_REFERENCE(name, function) static decltype(function) name __attribute__((weakref(#function)))
JAGREC_WEAK_REFERENCE(describe_product, cublasLtMatmulDescInit_internal);
JAGREC_WEAK_REFERENCE(set_in_product, cublasLtMatmulDescSetAttribute);
JAGREC_WEAK_REFERENCE(describe_matrix, cublasLtMatrixLayoutInit_internal);
JAGREC_WEAK_REFERENCE(describe_limits, cublasLtMatmulPreferenceInit_internal);
JAGREC_WEAK_REFERENCE(set_in_limits, cublasLtMatmulPreferenceSetAttribute);
JAGREC_WEAK_REFERENCE(choose_algorithm, cublasLtMatmulAlgoGetHeuristic);
JAGREC_WEAK_REFERENCE(multiply, cublasLtMatmul);
#undef JAGREC_WEAK_REFERENCE

inline bool is_loaded() {
  return describe_product != nullptr && set_in_product != nullptr && describe_matrix != nullptr &&
         describe_limits != nullptr && set_in_limits != nullptr && choose_algorithm != nullptr && multiply != nullptr;
}

}  // namespace lt

/// One operand of some products, whose matrices lie `step` floats apart.
struct Factor {
  const float* first;
  bool is_transposed = false;
  Index step = 0;
};

/// `count` products c = a·b. No size may be 0.
struct Products {
  Factor a;
  Factor b;
  float* c;
  Index rows;
  Index columns;
  Index depth;
  Index count = 1;
};

/// y = x·weightᵀ + bias, with a ReLU after it or without.
struct Layer {
  const float* x;
  const float* weight;
  const float* bias;
  float* y;
  Index rows;
  Index width;
  Index depth;
  bool has_relu;
};

/// A queue's use of cuBLAS. It has working memory of its own, or cuBLAS would allocate inside a captured graph. cuBLAS
/// reads our matrices as their transposes, so it is asked for cᵀ = bᵀ·aᵀ.
class Blas {
 public:
  /// Calls `action(blas)`, with the device current and no other thread using it.
  template <class Action>
  static auto with(const Cuda& cuda, const Action& action) {
    Queue& queue = *queue_of(cuda);
    const DeviceScope scope(queue.device);
    const std::scoped_lock lock(queue.blas_mutex);
    if (!queue.blas) queue.blas = std::make_shared<Blas>(queue);
    return action(*static_cast<const Blas*>(queue.blas.get()));
  }

  explicit Blas(Queue& queue)
      : stream_(queue.stream),
        precision_(queue.options.allow_bfloat16_products ? CUBLAS_COMPUTE_32F_FAST_16BF
                   : queue.options.allow_tf32_products   ? CUBLAS_COMPUTE_32F_FAST_TF32
                                                         : CUBLAS_COMPUTE_32F),
        workspace_(queue.memory.allocate(workspace_bytes), Release{&queue.memory}),
        handle_(take_handle(queue.shared), GiveBack{&queue.shared}) {
    check(cublasSetStream(handle_.get(), stream_), "give cuBLAS the stream");
    check(cublasSetWorkspace(handle_.get(), workspace_.get(), workspace_bytes), "give cuBLAS memory");
  }

  void multiply(const Products& products) const {
    const auto& [a, b, c, rows, columns, depth, count] = products;
    const auto operation = [](const Factor& factor) { return factor.is_transposed ? CUBLAS_OP_T : CUBLAS_OP_N; };
    check(cublasGemmStridedBatchedEx_64(handle_.get(), operation(b), operation(a), columns, rows, depth, &one_, b.first,
                                        CUDA_R_32F, b.is_transposed ? depth : columns, b.step, a.first, CUDA_R_32F,
                                        a.is_transposed ? rows : depth, a.step, &zero_, c, CUDA_R_32F, columns,
                                        rows * columns, count, precision_, CUBLAS_GEMM_DEFAULT),
          "multiply matrices");
  }

  /// In one call of cuBLASLt, with an epilogue. False, with nothing queued, if that cannot do it.
  bool try_layer(const Layer& layer) const {
    const auto& [x, weight, bias, y, rows, width, depth, has_relu] = layer;
    constexpr Index alignment = 256;  // What its choice of an algorithm assumes.
    if (!lt::is_loaded() || bias == nullptr || rows > INT32_MAX) return false;
    if (!is_aligned(x, alignment) || !is_aligned(weight, alignment) || !is_aligned(y, alignment) || !is_aligned(bias))
      return false;
    cublasLtMatmulDescOpaque_t product{};
    const auto set = [&](cublasLtMatmulDescAttributes_t attribute, const auto& value) {
      check(lt::set_in_product(&product, attribute, static_cast<const void*>(&value), sizeof value),
            "describe a layer");
    };
    check(lt::describe_product(&product, sizeof product, precision_, CUDA_R_32F), "describe a layer");
    set(CUBLASLT_MATMUL_DESC_TRANSA, CUBLAS_OP_T);
    set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, bias);
    // The algorithm is chosen as for a ReLU in any case, so that fusing one does not change the order of the sums.
    set(CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_RELU_BIAS);
    cublasLtMatrixLayoutOpaque_t a = matrix(depth, width);
    cublasLtMatrixLayoutOpaque_t b = matrix(depth, rows);
    cublasLtMatrixLayoutOpaque_t c = matrix(width, rows);
    cublasLtMatmulPreferenceOpaque_t limits = limits_of_workspace();

    auto* const handle = reinterpret_cast<cublasLtHandle_t>(handle_.get());  // As cuBLAS's manual allows.
    cublasLtMatmulHeuristicResult_t choice{};
    int found = 0;
    cublasStatus_t status = lt::choose_algorithm(handle, &product, &a, &b, &c, &c, &limits, 1, &choice, &found);
    if (status == CUBLAS_STATUS_SUCCESS && found > 0) {
      if (!has_relu) set(CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS);
      status = lt::multiply(handle, &product, &one_, weight, &a, x, &b, &zero_, y, &c, y, &c, &choice.algo,
                            workspace_.get(), workspace_bytes, stream_);
    }
    // The second is for an algorithm that does not go with the other epilogue.
    if (status == CUBLAS_STATUS_NOT_SUPPORTED || status == CUBLAS_STATUS_INVALID_VALUE) return false;
    check(status, "multiply matrices");
    return found > 0;
  }

 private:
  static constexpr Index workspace_bytes = Index{32} << 20;  // What cuBLAS's manual advises for Hopper.

  struct Release {
    MemoryPool* pool;
    void operator()(void* address) const { pool->release(address); }
  };

  struct GiveBack {
    DeviceState* shared;
    void operator()(cublasHandle_t handle) const { shared->blas_handles.give_back(handle); }
  };

  static cublasHandle_t take_handle(DeviceState& shared) {
    if (const std::optional<void*> spare = shared.blas_handles.take()) return static_cast<cublasHandle_t>(*spare);
    cublasHandle_t handle = nullptr;
    check(cublasCreate(&handle), "start cuBLAS");
    return handle;
  }

  /// Column-major, and contiguous.
  static cublasLtMatrixLayoutOpaque_t matrix(Index rows, Index columns) {
    cublasLtMatrixLayoutOpaque_t layout{};
    check(lt::describe_matrix(&layout, sizeof layout, CUDA_R_32F, rows, columns, rows), "describe a matrix");
    return layout;
  }

  static cublasLtMatmulPreferenceOpaque_t limits_of_workspace() {
    cublasLtMatmulPreferenceOpaque_t limits{};
    const std::uint64_t bytes = workspace_bytes;
    check(lt::describe_limits(&limits, sizeof limits), "describe a layer");
    check(lt::set_in_limits(&limits, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, &bytes, sizeof bytes),
          "describe a layer");
    return limits;
  }

  const float one_ = 1;
  const float zero_ = 0;
  cudaStream_t stream_;
  cublasComputeType_t precision_;
  std::unique_ptr<void, Release> workspace_;
  std::unique_ptr<cublasContext, GiveBack> handle_;
};

}  // namespace jagrec::detail::device
