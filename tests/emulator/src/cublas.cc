#include <algorithm>
#include <atomic>
#include <bit>
#include <cstring>
#include <vector>

#include "tests/emulator/include/cublasLt.h"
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

std::atomic<bool> refuses_epilogues = false;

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

float rounded(float number, cublasComputeType_t precision) {
  if (precision == CUBLAS_COMPUTE_32F) return number;
  const int dropped = precision == CUBLAS_COMPUTE_32F_FAST_TF32 ? 13 : 16;
  return std::bit_cast<float>((std::bit_cast<uint32_t>(number) + (1U << (dropped - 1))) >> dropped << dropped);
}

/// c = alpha a b + beta c, and then the epilogue.
struct Product {
  float alpha, beta;
  Matrix a, b, c;
  cublasLtMatmulDescOpaque_t kind;

  void run() const {
    std::vector<float> sums(a.rows);
    for (int64_t column = 0; column < b.columns; ++column) {
      std::ranges::fill(sums, 0.0F);
      for (int64_t inner = 0; inner < a.columns; ++inner) {
        const float* const a_column = a.data + inner * a.column_stride();
        const float factor = rounded(b.data[inner * b.row_stride() + column * b.column_stride()], kind.precision);
        for (int64_t row = 0; row < a.rows; ++row)
          sums[row] += rounded(a_column[row * a.row_stride()], kind.precision) * factor;
      }
      float* const out = const_cast<float*>(c.data) + column * c.leading;
      for (int64_t row = 0; row < a.rows; ++row) {
        out[row] = alpha * sums[row] + (beta == 0 ? 0 : beta * out[row]);
        if (kind.epilogue != CUBLASLT_EPILOGUE_DEFAULT) out[row] += kind.bias[row];
        if (kind.epilogue == CUBLASLT_EPILOGUE_RELU_BIAS && out[row] < 0) out[row] = 0;
      }
    }
  }

  cublasStatus_t queue(const cublasContext& on) const {
    if (!a.valid() || !b.valid() || !c.valid() || a.columns != b.rows || a.rows != c.rows || b.columns != c.columns) {
      return CUBLAS_STATUS_INVALID_VALUE;
    }
    if (on.device != current_device()) return CUBLAS_STATUS_EXECUTION_FAILED;
    const ApiLock lock;
    const size_t bias_bytes = kind.epilogue != CUBLASLT_EPILOGUE_DEFAULT ? c.rows * sizeof(float) : 0;
    const cudaError_t status = queue_library_call(on.stream,
                                                  {a.operand("a product's A"),
                                                   b.operand("a product's B"),
                                                   c.operand("a product's C"),
                                                   {"a product's bias", kind.bias, bias_bytes},
                                                   {"cuBLAS's workspace", on.workspace, on.workspace_bytes}},
                                                  [*this] { run(); });
    return status == cudaSuccess ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_EXECUTION_FAILED;
  }
};

template <class T>
cublasStatus_t set(T& attribute, const void* value, size_t bytes) {
  if (bytes != sizeof attribute) return CUBLAS_STATUS_INVALID_VALUE;
  std::memcpy(static_cast<void*>(&attribute), value, bytes);
  return CUBLAS_STATUS_SUCCESS;
}

Matrix matrix_of(const void* data, const cublasLtMatrixLayoutOpaque_t& layout,
                 cublasOperation_t operation = CUBLAS_OP_N) {
  if (reinterpret_cast<uintptr_t>(data) % 256 != 0) fault("a matrix is less aligned than cuBLASLt was told");
  Matrix matrix{static_cast<const float*>(data), static_cast<int64_t>(layout.rows),
                static_cast<int64_t>(layout.columns), layout.leading, operation};
  if (operation == CUBLAS_OP_T) std::swap(matrix.rows, matrix.columns);
  return matrix;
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
  if (handle->device != current_device()) fault("cublasDestroy: another device is current");
  if (cudaDeviceSynchronize() != cudaSuccess) return CUBLAS_STATUS_EXECUTION_FAILED;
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
    case CUBLAS_STATUS_NOT_SUPPORTED:
      return "the requested functionality is not supported";
  }
  return "unknown status";
}

cublasStatus_t cublasGemmStridedBatchedEx_64(cublasHandle_t handle, cublasOperation_t a_operation,
                                             cublasOperation_t b_operation, int64_t m, int64_t n, int64_t k,
                                             const void* alpha, const void* a, cudaDataType_t /*a_type*/, int64_t lda,
                                             long long a_stride, const void* b, cudaDataType_t /*b_type*/, int64_t ldb,
                                             long long b_stride, const void* beta, void* c, cudaDataType_t /*c_type*/,
                                             int64_t ldc, long long c_stride, int64_t count,
                                             cublasComputeType_t precision, cublasGemmAlgo_t /*algorithm*/) {
  if (handle == nullptr) return CUBLAS_STATUS_NOT_INITIALIZED;
  if (count < 0 || alpha == nullptr || beta == nullptr) return CUBLAS_STATUS_INVALID_VALUE;
  const auto floats = [](const void* data) { return static_cast<const float*>(data); };
  cublasStatus_t status = CUBLAS_STATUS_SUCCESS;
  for (int64_t i = 0; i < count && status == CUBLAS_STATUS_SUCCESS; ++i) {
    const Product product{*floats(alpha),
                          *floats(beta),
                          {floats(a) + i * a_stride, m, k, lda, a_operation},
                          {floats(b) + i * b_stride, k, n, ldb, b_operation},
                          {floats(c) + i * c_stride, m, n, ldc},
                          {precision, a_operation, CUBLASLT_EPILOGUE_DEFAULT, nullptr}};
    status = product.queue(*handle);
  }
  return status;
}

void emulator::refuse_epilogues(bool refuses) { refuses_epilogues = refuses; }

cublasStatus_t cublasLtMatmulDescInit_internal(cublasLtMatmulDesc_t product, size_t /*size*/,
                                               cublasComputeType_t precision, cudaDataType_t /*scale_type*/) {
  *product = {precision, CUBLAS_OP_N, CUBLASLT_EPILOGUE_DEFAULT, nullptr};
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t product, cublasLtMatmulDescAttributes_t attribute,
                                              const void* value, size_t bytes) {
  if (attribute == CUBLASLT_MATMUL_DESC_TRANSA) return set(product->a_operation, value, bytes);
  return attribute == CUBLASLT_MATMUL_DESC_EPILOGUE ? set(product->epilogue, value, bytes)
                                                    : set(product->bias, value, bytes);
}

cublasStatus_t cublasLtMatrixLayoutInit_internal(cublasLtMatrixLayout_t layout, size_t /*size*/,
                                                 cudaDataType_t /*type*/, uint64_t rows, uint64_t columns,
                                                 int64_t leading) {
  *layout = {rows, columns, leading};
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulPreferenceInit_internal(cublasLtMatmulPreference_t preference, size_t /*size*/) {
  *preference = {};
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t preference,
                                                    cublasLtMatmulPreferenceAttributes_t /*attribute*/,
                                                    const void* value, size_t bytes) {
  return set(preference->workspace_bytes, value, bytes);
}

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t /*handle*/, cublasLtMatmulDesc_t /*product*/,
                                              cublasLtMatrixLayout_t /*a*/, cublasLtMatrixLayout_t /*b*/,
                                              cublasLtMatrixLayout_t /*c*/, cublasLtMatrixLayout_t /*d*/,
                                              cublasLtMatmulPreference_t preference, int /*wanted*/,
                                              cublasLtMatmulHeuristicResult_t* results, int* found) {
  *found = refuses_epilogues ? 0 : 1;
  results->algo = {preference->workspace_bytes};
  return refuses_epilogues ? CUBLAS_STATUS_NOT_SUPPORTED : CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t handle, cublasLtMatmulDesc_t product, const void* alpha, const void* a,
                              cublasLtMatrixLayout_t a_layout, const void* b, cublasLtMatrixLayout_t b_layout,
                              const void* beta, const void* c, cublasLtMatrixLayout_t /*c_layout*/, void* d,
                              cublasLtMatrixLayout_t d_layout, const cublasLtMatmulAlgo_t* algorithm, void* workspace,
                              size_t workspace_bytes, cudaStream_t stream) {
  if (c != d || workspace_bytes < algorithm->workspace_bytes) return CUBLAS_STATUS_INVALID_VALUE;
  const Product whole{*static_cast<const float*>(alpha),
                      *static_cast<const float*>(beta),
                      matrix_of(a, *a_layout, product->a_operation),
                      matrix_of(b, *b_layout),
                      matrix_of(d, *d_layout),
                      *product};
  return whole.queue({reinterpret_cast<cublasHandle_t>(handle)->device, stream, workspace, workspace_bytes});
}
