#include <cuda_fp16.h>
#include <cuda_runtime.h>
#include <doctest/doctest.h>

#include <cstdint>
#include <emulator.hpp>
#include <set>
#include <thread>
#include <vector>

#include "tests/emulator/fixtures.cuh"

namespace {

using namespace fixtures;

TEST_CASE("every thread runs once, in an order that changes") {
  std::set<std::vector<unsigned>> orders;
  for (int repeat = 0; repeat < 3; ++repeat) {
    unsigned* const tickets = upload<unsigned>({0});
    unsigned* const turns = allocate<unsigned>(12 * 70);
    launch({2, 3, 2}, {7, 5, 2}, [=] __device__(int) {
      const unsigned block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
      turns[block * 70 + (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x] = atomicAdd(tickets, 1U);
    });
    const std::vector<unsigned> order = download(turns, 12 * 70);
    const std::set<unsigned> distinct(order.begin(), order.end());
    CHECK(distinct.size() == order.size());
    CHECK(*distinct.rbegin() == order.size() - 1);
    orders.insert(order);
  }
  CHECK(orders.size() == 3);
}

TEST_CASE("shuffles and barriers reduce a full block") {
  for (int repeat = 0; repeat < 3; ++repeat) {
    double* const total = upload<double>({0});
    launch(3, 1024, [=] __device__(int i) {
      __shared__ double warp_sums[32];
      const auto warp_sum = [](double sum) {
        for (int step = 16; step > 0; step /= 2) sum += __shfl_xor_sync(all_lanes, sum, step);
        return sum;
      };
      const double mine = warp_sum(i);
      if (threadIdx.x % 32 == 0) warp_sums[threadIdx.x / 32] = mine;
      __syncthreads();
      if (threadIdx.x >= 32) return;
      const double block_sum = warp_sum(warp_sums[threadIdx.x]);
      if (threadIdx.x == 0) atomicAdd(total, block_sum);
    });
    CHECK(download(total, 1)[0] == 3071 * 3072 / 2);
  }
}

TEST_CASE("groups within a warp shuffle independently") {
  int64_t* const out = allocate<int64_t>(40);
  launch(1, 40, [=] __device__(int i) {
    int64_t value = -i;
    for (int round = 0; round < i / 8; ++round) value = __shfl_sync(0xFFU << i % 32 / 8 * 8, value, i + 1, 8);
    out[i] = value;
  });
  const std::vector<int64_t> values = download(out, 40);
  for (int i = 0; i < 40; ++i) CHECK(values[i] == -(i / 8 * 8 + (i + i / 8) % 8));
}

TEST_CASE("a kernel reads the largest parameters, and constants") {
  struct Large {
    int values[8188];
  } large{};
  large.values[8187] = 5;
  static constexpr int factors[] = {2, 3};
  int* const out = allocate<int>(2);
  launch(1, 2, [=] __device__(int i) { out[i] = large.values[8186 + i] * factors[i]; });
  CHECK(download(out, 2) == std::vector{0, 15});
}

TEST_CASE("halves convert exactly") {
  const auto convert = [](unsigned short bits) { return __half2float(__ushort_as_half(bits)); };
  CHECK(convert(0xC100) == -2.5F);
  CHECK(convert(0x0001) == 0x1p-24F);
  CHECK(convert(0x7BFF) == 65504);
  CHECK(convert(0xFC00) == -INFINITY);
  CHECK(isnan(convert(0x7E00)));
}

TEST_CASE("a pageable source is read at the call, and a pinned one when the copy runs") {
  int pageable = 1, *pinned = nullptr, *const out = allocate<int>(3);
  check(cudaMallocHost(&pinned, sizeof(int)));
  *pinned = 1;
  check(cudaMemcpyAsync(out, &pageable, sizeof(int), cudaMemcpyDefault));
  check(cudaMemcpyAsync(out + 1, pinned, sizeof(int), cudaMemcpyHostToDevice));
  pageable = *pinned = 2;
  CHECK(download(out, 3) == std::vector{1, 2, -1});
  check(cudaFreeHost(pinned));
  check(cudaFree(out));
}

TEST_CASE("a 2D copy follows both pitches") {
  const int rows[] = {1, 2, 0, 0, 3, 4};
  int* const out = allocate<int>(5);
  check(cudaMemcpy2DAsync(out, 12, rows, 16, 8, 2, cudaMemcpyHostToDevice));
  CHECK(download(out, 5) == std::vector{1, 2, -1, 3, 4});
  CHECK(cudaMemcpy2DAsync(out, 4, rows, 16, 8, 2, cudaMemcpyHostToDevice) == cudaErrorInvalidPitchValue);
}

TEST_CASE("a 17 GB table is usable, and an absurd size is refused") {
  const size_t count = (size_t{1} << 32) + 8;
  float* const table = allocate<float>(count);
  launch(1, 1, [=] __device__(int) { table[count - 1] = 3; });
  CHECK(download(table + count - 1, 1)[0] == 3);
  check(cudaFree(table));
  void* pointer = nullptr;
  CHECK(cudaMallocFromPoolAsync(&pointer, SIZE_MAX, new_pool(), nullptr) == cudaErrorMemoryAllocation);
  CHECK(cudaGetLastError() == cudaErrorMemoryAllocation);
  CHECK(cudaGetLastError() == cudaSuccess);
}

TEST_CASE("allocations stay apart when there are more than the arena holds") {
  const auto pool = new_pool();
  for (int repeat = 0; repeat < 3; ++repeat) {
    std::vector<uint8_t*> blocks(100);
    for (size_t i = 0; i < blocks.size(); ++i) {
      check(cudaMallocFromPoolAsync(&blocks[i], 60'001, pool, nullptr));
      check(cudaMemsetAsync(blocks[i], static_cast<int>(i), 60'001));
    }
    for (size_t i = 0; i < blocks.size(); ++i) {
      CHECK(download(blocks[i], 60'001) == std::vector(60'001, static_cast<uint8_t>(i)));
      if (i % 10 != 0) check(cudaFreeAsync(blocks[i], nullptr));
    }
  }
  check(cudaMemPoolDestroy(pool));
}

TEST_CASE("a blocking stream and the null stream wait for each other, and a non-blocking one does not") {
  for (const unsigned flags : {cudaStreamDefault, cudaStreamNonBlocking}) {
    cudaStream_t stream = nullptr;
    check(cudaStreamCreateWithFlags(&stream, flags));
    int* const number = upload<int>({0});
    check(cudaDeviceSynchronize());
    launch(1, 1, [=] __device__(int) { *number = 7; }, stream);
    CHECK(download(number, 1)[0] == (flags == cudaStreamDefault ? 7 : 0));

    cudaStreamCaptureStatus status{};
    cudaGraph_t graph = nullptr;
    check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed));
    CHECK(cudaStreamIsCapturing(nullptr, &status) ==
          (flags == cudaStreamDefault ? cudaErrorStreamCaptureImplicit : cudaSuccess));
    cudaGetLastError();
    check(cudaStreamEndCapture(stream, &graph));
    check(cudaGraphDestroy(graph));
    check(cudaStreamDestroy(stream));
  }
}

TEST_CASE("an event covers only the work before it, and polling it ends") {
  const auto event = new_event();
  const int* const source = upload<int>({7});
  int& before = pinned_zero();
  int& after = pinned_zero();
  check(cudaMemcpyAsync(&before, source, sizeof(int), cudaMemcpyDeviceToHost));
  check(cudaEventRecord(event));
  check(cudaMemcpyAsync(&after, source, sizeof(int), cudaMemcpyDeviceToHost));
  CHECK(cudaEventQuery(event) == cudaErrorNotReady);
  SUBCASE("waited for") { check(cudaEventSynchronize(event)); }
  SUBCASE("polled") {
    while (cudaEventQuery(event) == cudaErrorNotReady) std::this_thread::yield();
  }
  CHECK(before == 7);
  CHECK(after == 0);
  check(cudaDeviceSynchronize());
}

TEST_CASE("a graph replays work captured from forked streams, which must be joined") {
  const auto origin = new_stream(), fork = new_stream();
  int* const value = upload<int>({1});
  cudaGraph_t graph = nullptr;
  check(cudaStreamBeginCapture(origin, cudaStreamCaptureModeThreadLocal));
  launch(1, 1, [=] __device__(int) { *value += 1; }, origin);
  order_after(fork, origin);
  launch(1, 1, [=] __device__(int) { *value *= 10; }, fork);

  SUBCASE("joined") {
    order_after(origin, fork);
    check(cudaStreamEndCapture(origin, &graph));
    cudaGraphExec_t executable = nullptr;
    check(cudaGraphInstantiate(&executable, graph));
    check(cudaGraphDestroy(graph));
    for (int replay = 0; replay < 2; ++replay) check(cudaGraphLaunch(executable, origin));
    check(cudaGraphExecDestroy(executable));
    CHECK(download(value, 1, origin)[0] == 210);
  }
  SUBCASE("not joined") { CHECK(cudaStreamEndCapture(origin, &graph) == cudaErrorStreamCaptureUnjoined); }
  SUBCASE("with a free") {
    CHECK(cudaFreeAsync(value, origin) == cudaErrorStreamCaptureUnsupported);
    CHECK(cudaStreamEndCapture(origin, &graph) == cudaErrorStreamCaptureInvalidated);
  }
  check(cudaStreamDestroy(fork));
  check(cudaStreamDestroy(origin));
}

TEST_CASE("a launch needs a possible shape and a stream of the current device") {
  const auto nothing = [] __device__(int) {};
  CHECK_THROWS_WITH(launch(0, 1, nothing), "invalid configuration argument");
  CHECK_THROWS_WITH(launch({1, 65536}, 1, nothing), "invalid configuration argument");
  CHECK_THROWS_WITH(launch(1, {64, 32}, nothing), "invalid configuration argument");
  const auto stream = new_stream();
  check(cudaSetDevice(1));
  CHECK_THROWS_WITH(launch(1, 1, nothing, stream), "invalid resource handle");
  check(cudaSetDevice(0));
}

TEST_CASE("host threads share the emulator, each with its own device") {
  int results[4] = {};
  std::vector<std::jthread> threads;
  threads.reserve(4);
  for (int t = 0; t < 4; ++t) {
    threads.emplace_back([t, &results] {
      check(cudaSetDevice(t % 2));
      int* const count = upload<int>({0});
      for (int repeat = 0; repeat < 50; ++repeat) {
        launch(1, 64, [=] __device__(int i) {
          __shared__ int previous;
          if (i == 0) previous = *count;
          __syncthreads();
          if (i == 63) *count = previous + 1;
        });
        results[t] = download(count, 1)[0];
      }
    });
  }
  threads.clear();
  for (const int result : results) CHECK(result == 50);
}

TEST_CASE("tests can count calls and hide the devices") {
  const emulator::Counters before = emulator::counters();
  upload<int>({1});
  launch(1, 1, [] __device__(int) {});
  const emulator::Counters used = emulator::counters() - before;
  CHECK(used.kernel_launches == 1);
  CHECK(used.device_allocations == 1);
  CHECK(used.host_waits == 1);

  int count = -1;
  emulator::set_device_count_status(cudaErrorInsufficientDriver);
  CHECK(cudaGetDeviceCount(&count) == cudaErrorInsufficientDriver);
  CHECK(count == -1);
  emulator::set_device_count_status(cudaSuccess);
  check(cudaGetDeviceCount(&count));
  CHECK(count == 2);
}

}  // namespace
