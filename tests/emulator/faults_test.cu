// Each program runs twice: correct, when it must pass, and with one fault planted, when it must be caught.
#include <cuda_runtime.h>
#include <doctest/doctest.h>

#include <cstdint>
#include <emulator.hpp>
#include <functional>
#include <string>
#include <vector>

#include "tests/emulator/child_process.hpp"
#include "tests/emulator/fixtures.cuh"

namespace {

using namespace fixtures;
using Program = std::function<bool(bool faulty)>;

void check_correct_twin(const Program& program) {
  const Outcome outcome = run_in_child([&] { return program(false); });
  CHECK_MESSAGE(outcome.passed, outcome.errors);
}

void check_caught(const std::string& message, const Program& program) {
  check_correct_twin(program);
  const Outcome outcome = run_in_child([&] { return program(true); });
  CHECK_FALSE(outcome.passed);
  CHECK_MESSAGE(outcome.errors.find(message) != std::string::npos, outcome.errors);
}

void check_caught_by_race_checker(const std::string& message, const Program& program) {
  if (emulator::checks_races()) return check_caught(message, program);
  check_correct_twin(program);
}

bool finish() { return cudaDeviceSynchronize() == cudaSuccess; }

TEST_CASE("a write past the end is caught") {
  for (const int count : {100, 128, 100'000, 1 << 16}) {
    check_caught("out of bounds", [=](bool faulty) {
      int* const out = allocate<int>(count);
      launch(1, 1, [=] __device__(int) { out[faulty ? count : count - 1] = 1; });
      return finish();
    });
  }
}

TEST_CASE("a misaligned float4 is caught") {
  check_caught("misaligned", [](bool faulty) {
    float* const out = allocate<float>(8) + (faulty ? 2 : 4);
    launch(1, 1, [=] __device__(int) { __stwb(reinterpret_cast<float4*>(out), make_float4(1, 2, 3, 4)); });
    return finish();
  });
}

TEST_CASE("a missing barrier is caught") {
  const std::string message = emulator::checks_races() ? "shared memory" : "wrong result";
  check_caught(message, [](bool faulty) {
    int* const out = allocate<int>(64);
    launch(1, 64, [=] __device__(int i) {
      __shared__ int values[64];
      values[i] = i + 1;
      if (!faulty) __syncthreads();
      out[i] = values[63 - i];
    });
    const std::vector<int> reversed = download(out, 64);
    for (int i = 0; i < 64; ++i) {
      if (reversed[i] != 64 - i) return false;
    }
    return true;
  });
}

TEST_CASE("a missing barrier before shared memory is reused is caught") {
  check_caught_by_race_checker("race on shared memory", [](bool faulty) {
    int* const out = allocate<int>(64);
    launch(1, 64, [=] __device__(int i) {
      __shared__ int values[64];
      for (int round = 0; round < 2; ++round) {
        values[i] = round;
        __syncthreads();
        out[i] = values[63 - i];
        if (!faulty) __syncthreads();
      }
    });
    return finish();
  });
}

TEST_CASE("a read of shared memory that only another block wrote is caught") {
  check_caught_by_race_checker("unwritten shared memory", [](bool faulty) {
    int* const out = allocate<int>(2);
    launch(2, 1, [=] __device__(int i) {
      __shared__ int value;
      if (!faulty || i == 0) value = 1;
      __syncthreads();
      out[i] = value;
    });
    return finish();
  });
}

TEST_CASE("a dropped atomic is caught") {
  check_caught_by_race_checker("race on global memory", [](bool faulty) {
    float* const sum = upload<float>({0});
    launch(3, 64, [=] __device__(int) { faulty ? * sum += 1 : atomicAdd(sum, 1.0F); });
    return download(sum, 1)[0] == 192;
  });
}

TEST_CASE("two writers of one byte race, and writers of neighbouring bytes do not") {
  check_caught_by_race_checker("race on global memory", [](bool faulty) {
    uint8_t* const bytes = allocate<uint8_t>(64);
    uint16_t* const halves = allocate<uint16_t>(64);
    launch(2, 32, [=] __device__(int i) { halves[i] = bytes[faulty && i == 6 ? 5 : i] = 1; });
    return finish();
  });
}

TEST_CASE("a missing fence before the last block reads the others' results is caught") {
  check_caught_by_race_checker("race on global memory", [](bool faulty) {
    unsigned* const parts = allocate<unsigned>(3);
    unsigned* const arrivals = upload<unsigned>({0});
    unsigned* const total = allocate<unsigned>(1);
    launch(3, 1, [=] __device__(int i) {
      parts[i] = i + 1;
      if (!faulty) __threadfence();
      if (atomicAdd(arrivals, 1U) == 2) *total = parts[0] + parts[1] + parts[2];
    });
    return download(total, 1)[0] == 6;
  });
}

TEST_CASE("a host pointer inside a struct is caught") {
  struct Span {
    const int* data;
  };
  check_caught_by_race_checker("is in host memory", [](bool faulty) {
    const std::vector<int> host{7};
    const Span span{faulty ? host.data() : upload(host)};
    int* const out = allocate<int>(1);
    launch(1, 1, [=] __device__(int) { *out = span.data[0]; });
    return download(out, 1) == host;
  });
}

TEST_CASE("a kernel that uses another device's memory is caught") {
  check_caught_by_race_checker("memory of device 0", [](bool faulty) {
    int* const out = allocate<int>(1);
    check(cudaSetDevice(faulty ? 1 : 0));
    launch(1, 1, [=] __device__(int) { *out = 1; });
    return finish();
  });
}

TEST_CASE("a wrong shuffle mask is caught") {
  const auto half_a_warp_shuffles = [](unsigned wrong_mask) {
    return [=](bool faulty) {
      int* const out = allocate<int>(16);
      launch(1, 32, [=] __device__(int i) {
        if (i < 16) out[i] = __shfl_xor_sync(faulty ? wrong_mask : 0xFFFF, i, 1);
        __syncthreads();
      });
      return download(out, 2) == std::vector{1, 0};
    };
  };
  check_caught("names a lane that never makes the same call", half_a_warp_shuffles(all_lanes));
  check_caught("leaves out the calling lane", half_a_warp_shuffles(0xFF));
}

TEST_CASE("a shuffle from a lane that has returned is caught") {
  check_caught("which has returned", [](bool faulty) {
    launch(1, 32, [=] __device__(int i) {
      if (i < 16) __shfl_xor_sync(all_lanes, i, faulty ? 16 : 8);
    });
    return finish();
  });
}

TEST_CASE("a host read of device memory is caught") {
  for (const int count : {1, 100'000}) {
    check_caught("emulator: host code touched device memory", [=](bool faulty) {
      const int* const values = upload(std::vector(count, 7));
      return (faulty ? values[0] : download(values, 1)[0]) == 7;
    });
  }
}

TEST_CASE("a missing synchronise is caught") {
  check_caught("wrong result", [](bool faulty) {
    int& value = pinned_zero();
    check(cudaMemcpyAsync(&value, upload<int>({7}), sizeof value, cudaMemcpyDeviceToHost));
    if (!faulty) check(cudaStreamSynchronize(nullptr));
    return value == 7;
  });
}

TEST_CASE("a wait on the wrong stream is caught") {
  check_caught("wrong result", [](bool faulty) {
    const auto producer = new_stream(), consumer = new_stream(), bystander = new_stream();
    int* const out = allocate<int>(1);
    launch(1, 1, [=] __device__(int) { *out = 7; }, producer);
    order_after(consumer, faulty ? bystander : producer);
    return download(out, 1, consumer)[0] == 7;
  });
}

TEST_CASE("a use after cudaFreeAsync is caught") {
  for (const size_t bytes : {4, 1 << 20}) {
    check_caught("freed", [=](bool faulty) {
      int* out = nullptr;
      check(cudaMallocFromPoolAsync(&out, bytes, new_pool(), nullptr));
      if (faulty) check(cudaFreeAsync(out, nullptr));
      launch(1, 1, [=] __device__(int) { *out = 1; });
      if (!faulty) check(cudaFreeAsync(out, nullptr));
      return finish();
    });
  }
}

TEST_CASE("a use on one stream of memory allocated on another is caught") {
  check_caught("comes before its allocation", [](bool faulty) {
    const auto other = new_stream();
    int* out = nullptr;
    check(cudaMallocFromPoolAsync(&out, sizeof(int), new_pool(), nullptr));
    if (!faulty) order_after(other, nullptr);
    check(cudaMemsetAsync(out, 0, sizeof(int), other));
    return download(out, 1, other)[0] == 0;
  });
}

TEST_CASE("a wait during capture is caught") {
  check_caught("not permitted when stream is capturing", [](bool faulty) {
    const auto stream = new_stream();
    check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    launch(1, 1, [] __device__(int) {}, stream);
    if (faulty) check(cudaStreamSynchronize(stream));
    cudaGraph_t graph = nullptr;
    return cudaStreamEndCapture(stream, &graph) == cudaSuccess;
  });
}

}  // namespace
