// usage: costs [CRITEO_LOG]
// What some things cost beside the least that they could. See docs/performance.md.

#include <array>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <exception>
#include <filesystem>
#include <functional>
#include <iostream>
#include <jagrec/datasets/criteo.hpp>
#include <jagrec/jagrec.hpp>
#include <memory>
#include <numeric>
#include <random>
#include <string>
#include <thread>
#include <vector>

#include "benchmarks/resident_memory.hpp"
#include "benchmarks/timing.hpp"
#include "benchmarks/workloads.hpp"

namespace benchmarks {
namespace {

using Numbers = jagrec::Tensor<float>;
using Collection = jagrec::EmbeddingBagCollection<>;

/// Looks up each of `batches` in turn, through a compiled program.
template <class Batch>
std::function<void()> lookups(const Collection& tables, const std::vector<Batch>& batches) {
  return [batches, program = jagrec::compile(jagrec::trace(tables, batches.front())),
          workspace = std::make_shared<jagrec::Workspace<>>(), turn = std::size_t{0}]() mutable {
    program.template run<jagrec::KeyedTensor<float>>(*workspace, batches[turn++ % batches.size()]);
  };
}

std::vector<Ids> zipf_batches(const Workload& workload, const Collection& tables, int count) {
  std::mt19937_64 random(1);
  std::vector<Ids> batches(count);
  for (Ids& batch : batches) batch = make_batch(workload, tables.output_keys(), /*zipf=*/true, random);
  return batches;
}

template <class B>
struct MeanLogit {
  jagrec::DLRM<B> dlrm;
  JAGREC_FIELDS(dlrm)

  auto operator()(const jagrec::Tensor<float, B>& dense, const jagrec::KeyedJaggedTensor<std::int64_t, B>& ids) const {
    return mean(dlrm(dense, ids));
  }
};

/// It must come first, since it reads the process's peak.
void measure_training_memory() {
  const Workload workload = lookup_workloads().front();
  const MeanLogit<jagrec::Cpu> loss{{make_tables(workload), {13, {512, 256, 128}, {1024, 1024, 512, 256, 1}}}};
  jagrec::TrainPipeline pipeline(loss, jagrec::Adagrad{0.001F});
  const Numbers dense = Numbers::zeros({workload.batch_size, 13});
  for (const Ids& ids : zipf_batches(workload, loss.dlrm.embedding_bag_collection(), 3)) pipeline.step(dense, ids);
  const double held = 2 * static_cast<double>(jagrec::size_in_bytes(loss)) / 1e6;
  std::printf("training: a peak of %.0f MB, for %.0f MB of weights and state: %.3f times\n", peak_megabytes(), held,
              peak_megabytes() / held);
}

/// Charges the graph with its kernels too, which negate one number each.
void measure_node() {
  constexpr int nodes = 1000;
  const auto chain = [](auto x) {
    for (int i = 0; i < nodes; ++i) x = -x;
    return x;
  };
  const Numbers x{1};
  const auto program = jagrec::compile(jagrec::trace(chain, x), {.fuse = false});
  jagrec::Workspace<> workspace;
  const double time = median_seconds({[&] { program.run<Numbers>(workspace, x); }}, 1001).front();
  std::printf("a compiled node: %.3f us\n", 1e6 * time / nodes);
}

/// Where `linear` changes its kernel, and a packed layer does not.
void measure_batch_step() {
  const jagrec::MLP<> layers(1024, {1024, 512, 256});
  for (const bool for_serving : {false, true}) {
    const auto program =
        jagrec::compile(jagrec::trace(layers, Numbers::zeros({1, 1024})), {.for_serving = for_serving});
    jagrec::Workspace<> workspace;
    const auto batch_of = [&](Index samples) {
      return [&, x = Numbers::zeros({samples, 1024}) + 1] { program.run<Numbers>(workspace, x); };
    };
    const std::vector<double> times = median_seconds({batch_of(64), batch_of(65)}, 301);
    std::printf("a sample in a batch of 65 over one in 64%s: %.2f\n", for_serving ? ", for serving" : "",
                times[1] / 65 / (times[0] / 64));
  }
}

/// Each thread has its own workspace and request, and they share a small model.
void measure_small_requests() {
  const Workload workload{"", mlperf_features(1000, 16, /*one_hot=*/true), 1};
  const jagrec::DLRM<> model(make_tables(workload), {13, {64, 16}, {128, 64, 1}});
  const std::vector<Ids> batches = zipf_batches(workload, model.embedding_bag_collection(), 2);
  const auto traced = jagrec::trace(model, Numbers::zeros({1, 13}), batches[0]);
  const jagrec::LiveProgram program(jagrec::compile(traced, {.for_serving = true}));
  constexpr int requests = 2000;
  const auto serve = [&](int thread) {
    jagrec::Workspace<> workspace;
    const Numbers dense = Numbers::zeros({1, 13});
    for (int i = 0; i < requests; ++i) program.run<Numbers>(workspace, dense, batches[thread]);
  };
  const auto on_two = [&] {
    const std::jthread other(serve, 1);
    serve(0);
  };
  const std::vector<double> times = median_seconds({[&] { serve(0); }, on_two}, 101);
  std::printf("a small request: %.1f us; two threads serve %.2f times as many\n", 1e6 * times[0] / requests,
              2 * times[0] / times[1]);
}

/// Half of the features are the user's. Their rows are written once for each candidate.
void measure_variable_batch() {
  constexpr Index candidates = 1000;
  const std::vector<Feature> features = serving_features();
  const Workload user{"", {features.begin(), features.begin() + 20}, 1};
  const Workload items{"", {features.begin() + 20, features.begin() + 40}, candidates};
  const Workload both{"", {features.begin(), features.begin() + 40}, 0};
  const Collection tables = make_tables(both);
  const std::vector<jagrec::EmbeddingBagConfig> configs = table_configs(both);
  const auto part = [&](Index first) {
    Collection some = Collection::deferred({configs.begin() + first, configs.begin() + first + 20});
    for (const std::string& name : some.output_keys()) some.set_weight(name, tables.weight(name));
    return some;
  };
  const std::vector<Ids> users = zipf_batches(user, part(0), 40);
  const std::vector<Ids> others = zipf_batches(items, part(20), 40);

  std::vector<Index> inverse(40 * candidates);
  for (Index key = 20; key < 40; ++key)
    std::iota(&inverse[key * candidates], &inverse[key * candidates] + candidates, 0);
  std::vector<Ids> requests;
  for (std::size_t i = 0; i < users.size(); ++i) {
    const auto variable = [](const Ids& ids) {
      return Ids::from_jt_dict(ids.to_dict(), {.force_variable_stride = true});
    };
    requests.push_back(Ids::concat({variable(users[i]), variable(others[(i + 20) % others.size()])})
                           .with_inverse_indices(jagrec::Tensor<Index>(inverse).reshape({40, candidates})));
  }
  const Numbers repeated = Numbers::zeros({candidates, part(0)(users[0]).values().size(1)});
  const auto write = [&] { repeated.backend().fill_zero(repeated.mutable_data(), repeated.type().bytes()); };
  const std::vector<double> times =
      median_seconds({lookups(tables, requests), lookups(part(0), users), lookups(part(20), others), write}, 301);
  std::printf("one user, %lld candidates: %.0f us, %.2f times the distinct lookups and the writing\n",
              static_cast<long long>(candidates), 1e6 * times[0], times[0] / (times[1] + times[2] + times[3]));
}

/// The cost of a byte of rows, over that of an unweighted sum of int64 ids at a round width.
void measure_variants(const char* where, Index table_bytes) {
  const auto make = [&](Index width, jagrec::Pooling pooling, const auto& change) {
    const Workload workload{"", {{table_bytes / 4 / width, width, 0, 20}}, 262'144 / width};
    std::vector<jagrec::EmbeddingBagConfig> configs = table_configs(workload);
    configs.front().pooling = pooling;
    std::vector<decltype(change(Ids()))> batches;
    double bytes = 0;
    for (const Ids& ids : zipf_batches(workload, Collection::deferred(configs), 64)) {
      batches.push_back(change(ids));
      bytes += static_cast<double>(ids.values().numel() * width);
    }
    const bool is_weighted = batches.front().weights_or_none().has_value();
    return std::pair(lookups(Collection(configs, {.is_weighted = is_weighted}), batches), bytes);
  };
  const auto as_is = [](const Ids& ids) { return ids; };
  const auto weighted = [](const Ids& ids) { return ids.with_weights(std::vector<float>(ids.values().numel(), 0.5F)); };
  const auto narrow = [](const Ids& ids) {
    const std::vector<std::int64_t> values = ids.values().to_vector();
    return ids.with_values(jagrec::Tensor<std::int32_t>(std::vector<std::int32_t>(values.begin(), values.end())));
  };
  const auto report = [&](const char* name, const auto& variant, Index round_width) {
    const auto round = make(round_width, jagrec::Pooling::sum, as_is);
    const std::vector<double> times = median_seconds({variant.first, round.first}, 320);
    std::printf("%s, %s: %.2f times width %lld\n", where, name, times[0] / variant.second / (times[1] / round.second),
                static_cast<long long>(round_width));
  };
  report("weighted", make(64, jagrec::Pooling::sum, weighted), 64);
  report("mean", make(64, jagrec::Pooling::mean, as_is), 64);
  report("int32 ids", make(64, jagrec::Pooling::sum, narrow), 64);
  report("width 20", make(20, jagrec::Pooling::sum, as_is), 16);
  report("width 100", make(100, jagrec::Pooling::sum, as_is), 96);
  report("width 1000", make(1000, jagrec::Pooling::sum, as_is), 1024);
}

void measure_reader(const std::filesystem::path& log) {
  const auto read = [&] {
    for (jagrec::CriteoReader reader(log); reader.next();) continue;
  };
  const auto megabytes = static_cast<double>(std::filesystem::file_size(log)) / 1e6;
  std::printf("the Criteo reader: %.0f MB/s\n", megabytes / median_seconds({read}, 21).front());
}

}  // namespace
}  // namespace benchmarks

int main(int argc, char** argv) try {
  if (const char* folder = std::getenv("BUILD_WORKING_DIRECTORY")) std::filesystem::current_path(folder);
  benchmarks::measure_training_memory();
  benchmarks::measure_node();
  benchmarks::measure_batch_step();
  benchmarks::measure_small_requests();
  benchmarks::measure_variable_batch();
  benchmarks::measure_variants("in cache", 256 << 10);
  benchmarks::measure_variants("in memory", 512 << 20);
  if (argc > 1) benchmarks::measure_reader(argv[1]);
} catch (const std::exception& error) {
  std::cerr << "costs: " << error.what() << '\n';
  return EXIT_FAILURE;
}
