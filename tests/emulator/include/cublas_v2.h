#pragma once

#include <cstddef>
#include <cstdint>

#include "driver_types.h"

// NOLINTBEGIN(performance-enum-size): these are cuBLAS's types.

enum cublasStatus_t {
  CUBLAS_STATUS_SUCCESS = 0,
  CUBLAS_STATUS_NOT_INITIALIZED = 1,
  CUBLAS_STATUS_ALLOC_FAILED = 3,
  CUBLAS_STATUS_INVALID_VALUE = 7,
  CUBLAS_STATUS_EXECUTION_FAILED = 13,
  CUBLAS_STATUS_NOT_SUPPORTED = 15,
};

enum cublasOperation_t { CUBLAS_OP_N, CUBLAS_OP_T };
enum cudaDataType_t { CUDA_R_32F };
enum cublasGemmAlgo_t { CUBLAS_GEMM_DEFAULT = -1 };
/// The fast ones round both factors, which the real ones only may.
enum cublasComputeType_t {
  CUBLAS_COMPUTE_32F = 68,
  CUBLAS_COMPUTE_32F_FAST_16BF = 75,
  CUBLAS_COMPUTE_32F_FAST_TF32 = 77
};

// NOLINTEND(performance-enum-size)

using cublasHandle_t = struct cublasContext*;

extern "C" {

/// The handle belongs to the current device. Fails during a capture, since the real one allocates.
cublasStatus_t cublasCreate(cublasHandle_t* handle);
/// Waits for the device, which must be the current one, and so spoils any capture there.
cublasStatus_t cublasDestroy(cublasHandle_t handle);
/// Forgets the workspace, as the real one does.
cublasStatus_t cublasSetStream(cublasHandle_t handle, cudaStream_t stream);
cublasStatus_t cublasSetWorkspace(cublasHandle_t handle, void* workspace, size_t bytes);
const char* cublasGetStatusString(cublasStatus_t status);

/// Queues c = alpha op(a) op(b) + beta c, for column-major matrices. `alpha` and `beta` are on the host.
cublasStatus_t cublasGemmStridedBatchedEx_64(cublasHandle_t handle, cublasOperation_t a_operation,
                                             cublasOperation_t b_operation, int64_t m, int64_t n, int64_t k,
                                             const void* alpha, const void* a, cudaDataType_t a_type, int64_t lda,
                                             long long a_stride, const void* b, cudaDataType_t b_type, int64_t ldb,
                                             long long b_stride, const void* beta, void* c, cudaDataType_t c_type,
                                             int64_t ldc, long long c_stride, int64_t count,
                                             cublasComputeType_t precision, cublasGemmAlgo_t algorithm);

}  // extern "C"
