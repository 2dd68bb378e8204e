// Dense ops, and a whole DLRM's requests and training steps, on a GPU. See docs/cuda.md.

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <exception>
#include <jagrec/jagrec.cuh>
#include <random>
#include <string>
#include <vector>

#include "benchmarks/click_loss.hpp"
#include "benchmarks/cuda_meter.cuh"
#include "benchmarks/workloads.hpp"

namespace benchmarks {
namespace {

using jagrec::Cpu;
using jagrec::Cuda;
using jagrec::detail::text;
using jagrec::detail::device::check;
template <class B>
using Floats = jagrec::Tensor<float, B>;

constexpr Index dense_features = 13;

Workload mlperf(Index batch_size) { return {"", lookup_workloads().front().features, batch_size}; }

jagrec::DLRM<Cuda> make_dlrm(jagrec::DataType format, const Cuda& cuda) {
  const auto tables = jagrec::EmbeddingBagCollection<Cuda>::deferred(table_configs(mlperf(0), format));
  return {jagrec::materialize(tables, cuda), {dense_features, {512, 256, 128}, {1024, 1024, 512, 256, 1}}, cuda};
}

Samples<Cpu> draw_samples(const jagrec::DLRM<Cuda>& dlrm, Index batch_size, std::mt19937_64& random) {
  return {random_floats({batch_size, dense_features}),
          make_batch(mlperf(batch_size), dlrm.embedding_bag_collection().output_keys(), true, random),
          jagrec::sigmoid(random_floats({batch_size}))};
}

using Graph = jagrec::detail::device::Owned<cudaGraphExec_t, cudaGraphExecDestroy>;

Graph capture(const Cuda& cuda, Meter::Work work) {
  check(cudaStreamBeginCapture(cuda.stream(), cudaStreamCaptureModeThreadLocal), "begin a capture");
  work();
  cudaGraph_t graph = nullptr;
  check(cudaStreamEndCapture(cuda.stream(), &graph), "end a capture");
  const jagrec::detail::device::Owned<cudaGraph_t, cudaGraphDestroy> owned(graph);
  cudaGraphExec_t executable = nullptr;
  check(cudaGraphInstantiate(&executable, graph, 0), "instantiate a graph");
  return Graph(executable);
}

/// From the call to the last kernel's end, on an idle GPU that already has the request.
void time_requests(const Meter& meter, const Cuda& cuda) {
  const jagrec::DLRM<Cuda> dlrm = make_dlrm(jagrec::DataType::int8, cuda);
  const jagrec::DLRM<Cpu> reference = to(dlrm, Cpu{});
  std::mt19937_64 random(1);
  for (const Index batch_size : {1, 32, 512}) {
    const Samples<Cpu> on_host = draw_samples(dlrm, batch_size, random);
    const Samples<Cuda> request = jagrec::to(on_host, cuda);
    const auto program = jagrec::compile(jagrec::trace(dlrm, request.features, request.ids));
    jagrec::Workspace<Cuda> workspace;
    Floats<Cuda> scores;
    const auto run = [&] { scores = program.run<Floats<Cuda>>(workspace, request.features, request.ids); };
    Meter::report(text("serve/dlrm/launches/", batch_size), meter.seconds(1, run));

    const Graph graph = capture(cuda, run);
    cuda.fill_zero(jagrec::detail::ref_of(scores).address, scores.type().bytes());
    const double time = meter.seconds(1, [&] { check(cudaGraphLaunch(graph.get(), cuda.stream()), "replay a graph"); });
    expect_agreement(text("serve/dlrm/graph/", batch_size), scores, reference(on_host.features, on_host.ids));
    Meter::report(text("serve/dlrm/graph/", batch_size), time);
  }
}

/// Steps of SGD, on batches that are on the GPU. The loss after one step is checked at the smaller size.
void time_training(const Meter& meter, const Cuda& cuda) {
  const ClickLoss<Cuda> model{make_dlrm(jagrec::DataType::fp32, cuda)};
  std::mt19937_64 random(1);
  for (const Index batch_size : {2048, 65'536}) {
    const std::string name = text("train/dlrm/", batch_size);
    std::vector<Samples<Cuda>> batches(4);
    for (Samples<Cuda>& batch : batches) batch = jagrec::to(draw_samples(model.dlrm, batch_size, random), cuda);
    jagrec::TrainPipeline pipeline(model, jagrec::Optimizer<Cuda>(jagrec::Sgd{}));
    if (batch_size == 2048) {
      jagrec::TrainPipeline reference(jagrec::to(model, Cpu{}), jagrec::Optimizer<>(jagrec::Sgd{}));
      for (const int i : {0, 1}) {
        expect_agreement(name, pipeline.step(batches[i]), reference.step(jagrec::to(batches[i], Cpu{})));
      }
    }
    std::size_t turn = 0;
    Meter::report(name, meter.seconds(2, [&] { pipeline.step(batches[turn++ % batches.size()]); }));
  }
}

void time_dense_ops(const Meter& meter, const Cuda& cuda) {
  constexpr Index width = 64;
  const Floats<Cpu> on_host = random_floats({8192, 50, width});
  const Floats<Cuda> input = to(on_host, cuda);
  const auto time_model = [&](const char* name, const auto& model, const auto& reference) {
    const auto program = jagrec::compile(jagrec::trace(model, input));
    jagrec::Workspace<Cuda> workspace;
    const auto run = [&] { return program.template run<Floats<Cuda>>(workspace, input); };
    expect_agreement(text("dense/", name), run(), reference(on_host));
    Meter::report(text("dense/", name), meter.seconds(5, [&] { run(); }));
  };
  const auto time = [&](const char* name, const auto& function) { time_model(name, function, function); };
  const auto time_module = [&](const char* name, const auto& module) { time_model(name, to(module, cuda), module); };
  time("exp", [](const auto& x) { return jagrec::exp(x); });
  time("gelu", [](const auto& x) { return jagrec::gelu(x); });
  time("mask", [](const auto& x) { return jagrec::masked_fill(x, x < 0, -1); });
  time("softmax", [](const auto& x) { return jagrec::softmax(x, -1); });
  time("softmax_middle_axis", [](const auto& x) { return jagrec::softmax(x, 1); });
  time_module("layer_norm", jagrec::LayerNorm<>(width));
  time("sum_middle_axis", [](const auto& x) { return jagrec::sum(x, 1); });
  time("transpose", [](const auto& x) { return jagrec::transpose(x, 1, 2); });
  time("matmul", [](const auto& x) { return jagrec::matmul(x, jagrec::transpose(x, 1, 2)); });
  time_module("encoder_layer", jagrec::TransformerEncoderLayer<>(width, 4, {.dim_feedforward = 4 * width}));
}

}  // namespace
}  // namespace benchmarks

int main() {
  try {
    benchmarks::print_card();
    const jagrec::Cuda cuda = with_own_stream(jagrec::Cuda{});
    const benchmarks::Meter meter(cuda, 1 << 30, 15);
    benchmarks::time_dense_ops(meter, cuda);
    benchmarks::time_requests(meter, cuda);
    benchmarks::time_training(meter, cuda);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return EXIT_FAILURE;
  }
}
