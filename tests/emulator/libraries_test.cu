#include <cublas_v2.h>
#include <cuda_runtime.h>
#include <doctest/doctest.h>

#include <cstdint>
#include <cub/device/device_radix_sort.cuh>
#include <cub/device/device_scan.cuh>
#include <set>
#include <vector>

#include "tests/emulator/fixtures.cuh"

namespace {

using namespace fixtures;

TEST_CASE("a scan works in place, with as much scratch as it asked for") {
  int64_t* const values = upload<int64_t>({3, 1, 4, 1});
  size_t bytes = 0;
  check(cub::DeviceScan::ExclusiveSum(nullptr, bytes, values, values, 4));
  char* const scratch = allocate<char>(bytes);
  size_t too_few = bytes - 1;
  CHECK(cub::DeviceScan::ExclusiveSum(scratch, too_few, values, values, 4) == cudaErrorInvalidValue);
  // That error is returned again, since nothing has read it.
  CHECK(cub::DeviceScan::ExclusiveSum(scratch, bytes, values, values, 4) == cudaErrorInvalidValue);
  check(cub::DeviceScan::ExclusiveSum(scratch, bytes, values, values, 4));
  CHECK(download(values, 4) == std::vector<int64_t>{0, 3, 4, 8});
}

TEST_CASE("a sort is stable, looks only at its bits, and ends in either buffer") {
  std::set<int> selectors;
  for (int repeat = 0; repeat < 3; ++repeat) {
    cub::DoubleBuffer<uint32_t> keys(upload<uint32_t>({0x021, 0x912, 0x020, 0x111}), allocate<uint32_t>(4));
    cub::DoubleBuffer<int64_t> values(upload<int64_t>({0, 1, 2, 3}), allocate<int64_t>(4));
    size_t bytes = 0;
    check(cub::DeviceRadixSort::SortPairs(nullptr, bytes, keys, values, 4, 4, 8));
    check(cub::DeviceRadixSort::SortPairs(allocate<char>(bytes), bytes, keys, values, 4, 4, 8));
    CHECK(download(keys.Current(), 4) == std::vector<uint32_t>{0x912, 0x111, 0x021, 0x020});
    CHECK(download(values.Current(), 4) == std::vector<int64_t>{1, 3, 0, 2});
    selectors.insert(keys.selector);
  }
  CHECK(selectors.size() == 2);
}

TEST_CASE("a matrix product is column-major, and reads C only if beta is not zero") {
  cublasHandle_t handle = nullptr;
  REQUIRE(cublasCreate(&handle) == CUBLAS_STATUS_SUCCESS);
  // [[1, 2, 3], [4, 5, 6]] times [[1, 0], [0, 1], [2, 3]], each stored plain and then transposed.
  const float* const a[] = {upload<float>({1, 4, 2, 5, 3, 6}), upload<float>({1, 2, 3, 4, 5, 6})};
  const float* const b[] = {upload<float>({1, 0, 2, 0, 1, 3}), upload<float>({1, 0, 0, 1, 2, 3})};
  const float one = 1;
  for (const auto a_op : {CUBLAS_OP_N, CUBLAS_OP_T}) {
    for (const auto b_op : {CUBLAS_OP_N, CUBLAS_OP_T}) {
      const int64_t lda = a_op == CUBLAS_OP_N ? 2 : 3, ldb = b_op == CUBLAS_OP_N ? 3 : 2;
      float* const c = allocate<float>(4);
      const auto multiply = [&](float beta, int64_t a_leading) {
        return cublasGemmStridedBatchedEx_64(handle, a_op, b_op, 2, 2, 3, &one, a[a_op], CUDA_R_32F, a_leading, 0,
                                             b[b_op], CUDA_R_32F, ldb, 0, &beta, c, CUDA_R_32F, 2, 0, 1,
                                             CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT);
      };
      CHECK(multiply(0, lda - 1) == CUBLAS_STATUS_INVALID_VALUE);
      CHECK(multiply(0, lda) == CUBLAS_STATUS_SUCCESS);
      CHECK(multiply(2, lda) == CUBLAS_STATUS_SUCCESS);
      CHECK(download(c, 4) == std::vector<float>{21, 48, 33, 69});
    }
  }
  CHECK(cublasDestroy(handle) == CUBLAS_STATUS_SUCCESS);
}

}  // namespace
