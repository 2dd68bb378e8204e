#pragma once

// Cuda against Cpu, whose kernels the other suites compare with naive references.

#include <jagrec/jagrec.cuh>

#include "tests/support/batches.hpp"
#include "tests/support/probe.hpp"

namespace test {

using jagrec::Cpu;
using jagrec::Cuda;
using jagrec::Index;

/// Sums of a few hundred terms near 1, taken in another order or with fused multiply-adds, differ by less than this.
inline constexpr double reordering = 1e-5;

/// A stream of the test's own, and the backend on it.
class Stream {
 public:
  Stream() : Stream(cudaStreamNonBlocking) {}
  explicit Stream(unsigned flags) : stream_(create(flags)), cuda_({.stream = stream_.get()}) {}
  const Cuda& cuda() const { return cuda_; }

 private:
  static cudaStream_t create(unsigned flags) {
    cudaStream_t stream = nullptr;
    REQUIRE(cudaStreamCreateWithFlags(&stream, flags) == cudaSuccess);
    return stream;
  }

  jagrec::detail::device::Owned<cudaStream_t, cudaStreamDestroy> stream_;
  Cuda cuda_;
};

/// Floats may differ by `tolerance`, relative to the expected value where that is above 1. All else must be equal.
inline void check_same(const jagrec::pytree::Flattened<Cuda>& actual, const jagrec::pytree::Flattened<Cpu>& expected,
                       double tolerance) {
  REQUIRE(actual.spec == expected.spec);
  for (std::size_t leaf = 0; leaf < expected.leaves.size(); ++leaf) {
    CAPTURE(leaf);
    const jagrec::AnyTensor<> found = jagrec::to(actual.leaves[leaf], Cpu{});
    const jagrec::AnyTensor<>& wanted = expected.leaves[leaf];
    REQUIRE(found.type() == wanted.type());
    if (tolerance == 0 || !jagrec::detail::is_floating(wanted.dtype())) {
      CHECK(found == wanted);
      continue;
    }
    const auto floats = [](const jagrec::AnyTensor<>& x) {
      return jagrec::call(jagrec::detail::Cast{}, x).front().as<float>().to_vector();
    };
    CHECK(distance(floats(found), floats(wanted)) <= tolerance);
  }
}

template <class OnCuda, class OnCpu>
void check_same(const OnCuda& actual, const OnCpu& expected, double tolerance = 0) {
  check_same(jagrec::pytree::flatten(actual), jagrec::pytree::flatten(expected), tolerance);
}

/// `function(arguments...)` gives the same on both backends.
template <class Function, class... Arguments>
void check_agrees(double tolerance, const Function& function, const Arguments&... arguments) {
  check_same(function(jagrec::to(arguments, Cuda{})...), function(arguments...), tolerance);
}

/// A graph traced on the CPU, with a copy of its weights, as `load` would give it. It spares compiling each model
/// twice.
inline jagrec::Exported<Cuda> on_cuda(const jagrec::Exported<>& model, const Cuda& cuda = {}) {
  return {{jagrec::detail::data_of(model.graph()), jagrec::detail::ops_of(jagrec::builtin_ops<Cuda>())},
          jagrec::to(model.parameters().values(), cuda)};
}

/// A model that returns a loss and then any other tensors gives the same, and has the same gradients, on both backends.
template <class... Arguments>
void check_gradients_agree(const jagrec::Exported<>& model, const Arguments&... arguments) {
  const auto run = [&]<class B>(const jagrec::Exported<B>& on_backend) {
    auto [result, gradients] =
        jagrec::differentiate(on_backend).template run<std::vector<FloatsOn<B>>>(jagrec::to(arguments, B{})...);
    for (const auto& [path, gradient] : gradients) result.push_back(gradient.to_dense());
    REQUIRE(gradients.size() > 0);
    return result;
  };
  check_same(run(on_cuda(model)), run(model), reordering);
}

/// What `check_gradients_agree` wants of a model: a loss that gives each element a gradient of its own, and the
/// outputs.
template <class B>
std::vector<FloatsOn<B>> with_loss(std::vector<FloatsOn<B>> outputs) {
  FloatsOn<B> loss = jagrec::sum(outputs[0] * outputs[0]);
  for (std::size_t i = 1; i < outputs.size(); ++i) loss = loss + jagrec::sum(outputs[i] * outputs[i]);
  outputs.insert(outputs.begin(), 0.5F * loss);
  return outputs;
}

/// One of each form of batch, with more on request: fixed or deduplicated, weighted or not, and with no samples or ids.
inline BatchOptions batch_form(unsigned seed, Index rows = 5) {
  return {.samples = seed % 11 == 10 ? 0 : 1 + seed % 7,
          .rows = rows,
          .longest = seed % 13 == 12 ? 0 : 1 + seed % 9,
          .weighted = seed % 2 == 1,
          .deduplicated = seed % 4 >= 2,
          .seed = seed};
}

}  // namespace test
