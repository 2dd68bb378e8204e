// Every test of the Cuda backend, in one file since nvcc takes a minute over each. It runs on a GPU, and on the
// emulator.

#define DOCTEST_CONFIG_IMPLEMENT
#include <doctest/doctest.h>

#include <iostream>
#include <jagrec/jagrec.cuh>

namespace test {
using Tested = jagrec::Cuda;
}

#include "tests/cuda/capture_cases.cuh"
#include "tests/cuda/dense_cases.cuh"
#include "tests/cuda/fault_cases.cuh"
#include "tests/cuda/imported_cases.cuh"
#include "tests/cuda/jagged_cases.cuh"
#include "tests/cuda/lookup_cases.cuh"
#include "tests/cuda/pipeline_cases.cuh"
#include "tests/cuda/raw_id_cases.cuh"
#include "tests/cuda/runtime_cases.cuh"
#include "tests/cuda/sequence_cases.cuh"
#include "tests/cuda/update_cases.cuh"
#include "tests/examples/model_cases.hpp"
#include "tests/ops/op_cases.hpp"
#include "tests/torchrec/replay_cases.hpp"

TEST_CASE("every op gives PyTorch's answers and gradients, and does through a file") {
  test::ops::check_every_op(jagrec::Cuda{});
}

TEST_CASE("the example models answer and train as in PyTorch") {
  test::models::check_multi_task<jagrec::Cuda>();
  test::models::check_target_attention<jagrec::Cuda>();
  test::models::check_transformer<jagrec::Cuda>();
}

int main(int argc, char** argv) {
  constexpr int skipped = 77;  // As for Automake and CTest.
  try {
    jagrec::detail::device::expect_device(0);
  } catch (const jagrec::Error& error) {
    std::cout << "SKIPPED, and no test ran. " << error.what() << '\n';
    return skipped;
  }
  return doctest::Context(argc, argv).run();
}
