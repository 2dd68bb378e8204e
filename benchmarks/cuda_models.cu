// Dense ops, and a whole DLRM's requests and training steps, on a GPU. See docs/cuda.md.

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <exception>
#include <jagrec/datasets/criteo.hpp>
#include <jagrec/jagrec.cuh>
#include <random>
#include <stdexcept>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "benchmarks/click_loss.hpp"
#include "benchmarks/cuda_meter.cuh"
#include "benchmarks/workloads.hpp"

namespace benchmarks {
namespace {

using jagrec::Cpu;
using jagrec::Cuda;
using jagrec::detail::text;
template <class B>
using Floats = jagrec::Tensor<float, B>;

constexpr Index dense_features = 13;

constexpr const char* models_usage = R"(usage: cuda_models [--tiny] [--data LOG]
  --tiny      small tables, layers and batches, which only show that it works
  --data LOG  also times the DLRM on the first rows of a Criteo click log)";

struct ModelOptions {
  bool is_tiny = false;
  std::string log{};
};

ModelOptions parse_model_options(const std::vector<std::string>& words) {
  ModelOptions options;
  for (auto word = words.begin(); word != words.end(); ++word) {
    if (*word == "--tiny") {
      options.is_tiny = true;
    } else if (*word == "--data" && word + 1 != words.end()) {
      options.log = *++word;
    } else {
      throw std::runtime_error(models_usage);
    }
  }
  return options;
}

/// MLPerf's DLRM, on its own bag lengths with Zipf ids, or on a log's rows.
class DlrmSuite {
 public:
  DlrmSuite(const Meter& meter, Cuda cuda, ModelOptions options)
      : meter_(meter),
        cuda_(std::move(cuda)),
        options_(std::move(options)),
        name_(options_.log.empty() ? "dlrm" : "criteo"),
        features_(options_.is_tiny ? mlperf_features(50, 16, false) : lookup_workloads().front().features) {}

  void time_requests() {
    const jagrec::DLRM<Cuda> dlrm = make_dlrm(jagrec::DataType::int8);
    const jagrec::DLRM<Cpu> reference = to(dlrm, Cpu{});
    for (const Index batch_size : options_.is_tiny ? std::vector<Index>{3} : std::vector<Index>{1, 32, 512}) {
      const auto name = [&](const char* way) { return text("serve/", name_, '/', way, '/', batch_size); };
      const Samples<Cpu> on_host = batches_of(dlrm, batch_size).front();
      const Floats<Cpu> expected = reference(on_host.features, on_host.ids);
      const Samples<Cuda> request = jagrec::to(on_host, cuda_);
      const auto traced = jagrec::trace(dlrm, request.features, request.ids);

      // From the call to the last kernel's end, on an idle GPU that already has the request.
      const auto program = jagrec::compile(traced);
      jagrec::Workspace<Cuda> workspace;
      Floats<Cuda> scores;
      const auto run = [&] { scores = program.run<Floats<Cuda>>(workspace, request.features, request.ids); };
      Meter::report(name("launches"), meter_.seconds(1, run));
      const jagrec::CudaGraph graph(cuda_, run);
      cuda_.fill_zero(scores.mutable_data(), scores.type().bytes());
      const double replayed = meter_.seconds(1, [&] { graph.replay(); });
      expect_agreement(name("graph"), scores, expected);
      Meter::report(name("graph"), replayed);

      // From the request on the host to its scores there.
      jagrec::CapturedProgram served(traced, cuda_);
      Floats<Cpu> answer;
      const double whole = meter_.seconds(1, [&] { answer = served.run<Floats<Cpu>>(on_host.features, on_host.ids); });
      expect_agreement(name("host_to_host"), answer, expected);
      Meter::report(name("host_to_host"), whole);
    }
  }

  /// Steps of SGD, on batches that are on the GPU. Two steps' losses are checked, in full precision.
  void time_training() {
    const ClickLoss<Cuda> model{make_dlrm(jagrec::DataType::fp32)};
    std::vector<Index> batch_sizes{options_.is_tiny ? 4 : 2048};
    if (!options_.is_tiny && options_.log.empty()) batch_sizes.push_back(65'536);
    for (const Index batch_size : batch_sizes) {
      const std::vector<Samples<Cpu>> batches = batches_of(model.dlrm, batch_size);
      const auto name = [&](const char* way) { return text("train/", name_, '/', way, '/', batch_size); };
      jagrec::TrainPipeline pipeline(model, jagrec::Optimizer<Cuda>(jagrec::Sgd{}));
      jagrec::TrainPipeline reference(jagrec::to(model, Cpu{}), jagrec::Optimizer<>(jagrec::Sgd{}));
      const Cpu threads({.threads = static_cast<int>(std::max(std::thread::hardware_concurrency(), 1U))});
      for (const std::size_t i : {std::size_t{0}, batches.size() - 1}) {
        expect_agreement(name("waiting"), pipeline.step(batches[i]), reference.step(jagrec::to(batches[i], threads)));
      }
      Meter::report(name("waiting"), seconds_of_step(pipeline, jagrec::to(batches, cuda_)));
      time_capturable(model, batches, name("fp32"), name("fp32_graph"), {});
      time_capturable(model, batches, name("tf32"), name("tf32_graph"), {.allow_tf32_products = true});
      time_capturable(model, batches, name("bf16"), name("bf16_graph"), {.allow_bfloat16_products = true});
    }
  }

 private:
  using Pipeline = jagrec::TrainPipeline<ClickLoss<Cuda>>;

  jagrec::DLRM<Cuda> make_dlrm(jagrec::DataType format) const {
    const auto tables = jagrec::EmbeddingBagCollection<Cuda>::deferred(table_configs({"", features_, 0}, format));
    if (options_.is_tiny) return {jagrec::materialize(tables, cuda_), {dense_features, {16}, {8, 1}}, cuda_};
    return {jagrec::materialize(tables, cuda_), {dense_features, {512, 256, 128}, {1024, 1024, 512, 256, 1}}, cuda_};
  }

  /// Up to four.
  std::vector<Samples<Cpu>> batches_of(const jagrec::DLRM<Cuda>& dlrm, Index batch_size) {
    const jagrec::Keys& keys = dlrm.embedding_bag_collection().output_keys();
    std::vector<Samples<Cpu>> batches;
    while (options_.log.empty() && batches.size() < 4) {
      batches.push_back({random_floats({batch_size, dense_features}),
                         make_batch({"", features_, batch_size}, keys, true, random_),
                         jagrec::sigmoid(random_floats({batch_size}))});
    }
    if (options_.log.empty()) return batches;

    std::vector<jagrec::HashRule> rules;
    rules.reserve(keys.size());
    for (Index key = 0; key < keys.size(); ++key) rules.push_back({keys[key], features_[key].rows});
    jagrec::CriteoReader reader(options_.log, {.batch_size = batch_size});
    for (auto rows = reader.next(); rows && rows->labels.size(0) == batch_size && batches.size() < 4;
         rows = reader.next()) {
      const Ids ids = Ids::from_offsets(keys, rows->ids.values(), rows->ids.offsets());
      batches.push_back(
          {jagrec::log(jagrec::maximum(rows->dense + 3, 1)), jagrec::HashIds<>(rules)(ids), rows->labels});
    }
    if (batches.empty()) throw std::runtime_error(text(options_.log, ": expected at least ", batch_size, " rows"));
    return batches;
  }

  double seconds_of_step(Pipeline& pipeline, const std::vector<Samples<Cuda>>& batches) const {
    std::size_t turn = 0;
    return meter_.seconds(4, [&] { pipeline.step(batches[turn++ % batches.size()]); });
  }

  /// A replay includes the copy of its batch into the graph's inputs.
  void time_capturable(const ClickLoss<Cuda>& model, const std::vector<Samples<Cpu>>& on_host, const std::string& name,
                       const std::string& name_of_graph, jagrec::CudaOptions options) const {
    options.stream = cuda_.stream();
    const Cuda cuda(options);
    const std::vector<Samples<Cuda>> batches = jagrec::to(on_host, cuda);
    Pipeline pipeline(model, jagrec::Optimizer<Cuda>(jagrec::Sgd{}, jagrec::Sgd{}, {.capturable = true}));
    Meter::report(name, seconds_of_step(pipeline, batches));

    const Samples<Cuda> inputs = jagrec::clone(batches.front());
    const jagrec::CudaGraph step(cuda, [&] { pipeline.step(inputs); });
    std::size_t turn = 0;
    const auto replay = [&] {
      jagrec::copy_into(inputs, batches[turn++ % batches.size()]);
      step.replay();
    };
    Meter::report(name_of_graph, meter_.seconds(4, replay));
    cuda.synchronize();
  }

  const Meter& meter_;
  Cuda cuda_;
  ModelOptions options_;
  std::string name_;
  std::vector<Feature> features_;
  std::mt19937_64 random_{1};
};

void time_dense_ops(const Meter& meter, const Cuda& cuda, const ModelOptions& options) {
  constexpr Index width = 64;
  const Floats<Cpu> on_host = random_floats({options.is_tiny ? 1 : 8192, options.is_tiny ? 3 : 50, width});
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

void time_models(const ModelOptions& options) {
  print_card();
  const Cuda cuda = jagrec::with_own_stream(Cuda{});
  const Meter meter(cuda, options.is_tiny ? 1 << 10 : 1 << 30, options.is_tiny ? 1 : 15);
  time_dense_ops(meter, cuda, options);
  std::vector<ModelOptions> sources{{options.is_tiny}};
  if (!options.log.empty()) sources.push_back(options);
  for (const ModelOptions& source : sources) {
    DlrmSuite suite(meter, cuda, source);
    suite.time_requests();
    suite.time_training();
  }
}

}  // namespace
}  // namespace benchmarks

int main(int argc, char** argv) {
  try {
    benchmarks::time_models(benchmarks::parse_model_options({argv + 1, argv + argc}));
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return EXIT_FAILURE;
  }
}
