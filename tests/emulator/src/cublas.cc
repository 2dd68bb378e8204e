#include <algorithm>
#include <vector>

#include "tests/emulator/include/cublas_v2.h"
#include "tests/emulator/src/library_call.hpp"

using namespace emulator::detail;

struct cublasContext {
  int device = current_device();
  cudaStream_t stream = nullptr;
  void* workspace = nullptr;
  size_t workspace_bytes = 0;
};

namespace {

constexpr size_t workspace_alignment = 256;

/// A column-major matrix that has `rows` and `columns` once `operation` is applied.
struct Matrix {
  const float* data;
  int64_t rows, columns, leading;
  cublasOperation_t operation = CUBLAS_OP_N;

  int64_t stored_rows() const { return operation == CUBLAS_OP_N ? rows : columns; }
  int64_t stored_columns() const { return operation == CUBLAS_OP_N ? columns : rows; }
  int64_t row_stride() const { return operation == CUBLAS_OP_N ? 1 : leading; }
  int64_t column_stride() const { return operation == CUBLAS_OP_N ? leading : 1; }

  bool valid() const { return rows >= 0 && columns >= 0 && leading >= std::max<int64_t>(1, stored_rows()); }

  Operand operand(const char* name) const {
    const int64_t extent = rows == 0 || columns == 0 ? 0 : (stored_columns() - 1) * leading + stored_rows();
    return {name, data, extent * sizeof(float)};
  }
};

void multiply(float alpha, const Matrix& a, const Matrix& b, float beta, float* c, int64_t ldc) {
  std::vector<float> sums(a.rows);
  for (int64_t column = 0; column < b.columns; ++column) {
    std::ranges::fill(sums, 0.0F);
    for (int64_t inner = 0; inner < a.columns; ++inner) {
      const float* const a_column = a.data + inner * a.column_stride();
      const float factor = b.data[inner * b.row_stride() + column * b.column_stride()];
      for (int64_t row = 0; row < a.rows; ++row) sums[row] += a_column[row * a.row_stride()] * factor;
    }
    float* const out = c + column * ldc;
    for (int64_t row = 0; row < a.rows; ++row) out[row] = alpha * sums[row] + (beta == 0 ? 0 : beta * out[row]);
  }
}

}  // namespace

cublasStatus_t cublasCreate(cublasHandle_t* handle) {
  const ApiLock lock;
  if (forbidden_by_capture()) return CUBLAS_STATUS_NOT_INITIALIZED;
  *handle = new cublasContext;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasDestroy(cublasHandle_t handle) {
  if (handle == nullptr) return CUBLAS_STATUS_NOT_INITIALIZED;
  delete handle;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetStream(cublasHandle_t handle, cudaStream_t stream) {
  if (handle == nullptr) return CUBLAS_STATUS_NOT_INITIALIZED;
  *handle = {.device = handle->device, .stream = stream};
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetWorkspace(cublasHandle_t handle, void* workspace, size_t bytes) {
  if (handle == nullptr) return CUBLAS_STATUS_NOT_INITIALIZED;
  if (reinterpret_cast<uintptr_t>(workspace) % workspace_alignment != 0) return CUBLAS_STATUS_INVALID_VALUE;
  handle->workspace = workspace;
  handle->workspace_bytes = workspace == nullptr ? 0 : bytes;
  return CUBLAS_STATUS_SUCCESS;
}

const char* cublasGetStatusString(cublasStatus_t status) {
  switch (status) {
    case CUBLAS_STATUS_SUCCESS:
      return "success";
    case CUBLAS_STATUS_NOT_INITIALIZED:
      return "the library was not initialized";
    case CUBLAS_STATUS_ALLOC_FAILED:
      return "the resource allocation failed";
    case CUBLAS_STATUS_INVALID_VALUE:
      return "an unsupported value or parameter was passed to the function";
    case CUBLAS_STATUS_EXECUTION_FAILED:
      return "the function failed to launch on the GPU";
  }
  return "unknown status";
}

cublasStatus_t cublasSgemmStridedBatched_64(cublasHandle_t handle, cublasOperation_t a_operation,
                                            cublasOperation_t b_operation, int64_t m, int64_t n, int64_t k,
                                            const float* alpha, const float* a, int64_t lda, long long a_stride,
                                            const float* b, int64_t ldb, long long b_stride, const float* beta,
                                            float* c, int64_t ldc, long long c_stride, int64_t count) {
  if (handle == nullptr) return CUBLAS_STATUS_NOT_INITIALIZED;
  const Matrix first_left{a, m, k, lda, a_operation}, first_right{b, k, n, ldb, b_operation},
      first_result{c, m, n, ldc};
  if (!first_left.valid() || !first_right.valid() || !first_result.valid() || count < 0)
    return CUBLAS_STATUS_INVALID_VALUE;
  if (m == 0 || n == 0) return CUBLAS_STATUS_SUCCESS;
  if (alpha == nullptr || beta == nullptr) return CUBLAS_STATUS_INVALID_VALUE;
  if (handle->device != current_device()) return CUBLAS_STATUS_EXECUTION_FAILED;

  const ApiLock lock;
  cudaError_t status = cudaSuccess;
  for (int64_t i = 0; i < count && status == cudaSuccess; ++i) {
    Matrix left = first_left, right = first_right, result = first_result;
    left.data += i * a_stride;
    right.data += i * b_stride;
    result.data += i * c_stride;
    status = queue_library_call(
        handle->stream,
        {left.operand("a product's A"), right.operand("a product's B"), result.operand("a product's C"),
         Operand{"cuBLAS's workspace", handle->workspace, handle->workspace_bytes}},
        [left, right, own = c + i * c_stride, ldc, scale = *alpha, kept = *beta] {
          multiply(scale, left, right, kept, own, ldc);
        });
  }
  return status == cudaSuccess ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_EXECUTION_FAILED;
}
