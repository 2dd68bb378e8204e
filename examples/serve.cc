// usage: serve [MODEL]
//        serve FOLDER [SECONDS [LOG]]
// Serves a click model from two threads, swaps it while they run, and prints their latency. MODEL is a file from
// `dlrm train` or `dlrm import`; without one, an untrained DLRM stands in. serve_folder.hpp has the second form,
// which follows the deltas of `dlrm train --deltas FOLDER`.

#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <exception>
#include <filesystem>
#include <future>
#include <iostream>
#include <iterator>
#include <jagrec/datasets/criteo.hpp>
#include <jagrec/jagrec.hpp>
#include <numeric>
#include <random>
#include <string>
#include <vector>

#include "examples/serve_folder.hpp"

namespace {

using Matrix = jagrec::Tensor<float>;
using Integers = jagrec::Tensor<std::int64_t>;
constexpr std::int64_t table_rows = 100'000;

/// Stands for your service's own type: one id for each key and candidate, key by key.
struct Request {
  static constexpr std::int64_t candidates = 32;
  std::vector<float> counts = std::vector<float>(candidates * jagrec::criteo_dense_features);
  std::vector<std::int64_t> values = std::vector<std::int64_t>(candidates * jagrec::criteo_keys().size());
  std::vector<std::int64_t> offsets = std::vector<std::int64_t>(values.size() + 1);

  Request() { std::iota(offsets.begin(), offsets.end(), 0); }

  // Both borrow the vectors, and copy nothing.
  Matrix dense() const { return Matrix::borrow(counts).reshape({candidates, jagrec::dynamic}); }
  auto ids() const {
    return jagrec::KeyedJaggedTensor<std::int64_t>::from_offsets(jagrec::criteo_keys(), Integers::borrow(values),
                                                                 Integers::borrow(offsets));
  }
};

/// The microseconds that each request took. After the first, none allocates.
std::vector<double> serve(const jagrec::LiveProgram<>& program, std::uint64_t seed) {
  jagrec::Workspace<> workspace;  // One for each thread.
  Request request;
  std::mt19937_64 random(seed);
  std::vector<double> times(5000);
  for (double& time : times) {
    for (std::int64_t& id : request.values) id = static_cast<std::int64_t>(random() % table_rows);
    const auto start = std::chrono::steady_clock::now();
    const auto scores = program.run<Matrix>(workspace, request.dense(), request.ids());  // Valid until the next run.
    time = std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start).count();
  }
  return times;
}

/// With copied weights, nothing that is done to the file can reach the model that is serving.
jagrec::Program<> load_program(const std::filesystem::path& path) {
  return jagrec::compile(jagrec::load(path, {.copy_weights = true}), {.for_serving = true});
}

void save_untrained_model(const std::filesystem::path& path) {
  std::vector<jagrec::EmbeddingBagConfig> tables;
  for (const std::string& key : jagrec::criteo_keys()) tables.push_back({key, table_rows, 16});
  const jagrec::DLRM<> model(jagrec::EmbeddingBagCollection<>(tables), {13, {64, 16}, {128, 64, 1}});
  const Request example;
  jagrec::save(jagrec::trace(model, example.dense(), example.ids()), path);
}

}  // namespace

int main(int argc, char** argv) try {
  if (const char* folder = std::getenv("BUILD_WORKING_DIRECTORY")) std::filesystem::current_path(folder);
  if (argc > 1 && (argc > 2 || std::filesystem::is_directory(argv[1]))) {
    serve_folder({argv + 1, argv + argc});
    return EXIT_SUCCESS;
  }
  const auto path = argc > 1 ? argv[1] : std::filesystem::temp_directory_path() / ("serve-" + std::to_string(getpid()));
  if (argc == 1) save_untrained_model(path);

  jagrec::LiveProgram program(load_program(path));
  auto first = std::async(std::launch::async, serve, std::cref(program), 1);
  auto second = std::async(std::launch::async, serve, std::cref(program), 2);
  // Requests in flight finish on the old weights. Had the file failed to load, those would go on serving.
  program.publish(load_program(path));
  if (argc == 1) std::filesystem::remove(path);

  std::vector<double> times = first.get();
  std::ranges::copy(second.get(), std::back_inserter(times));
  std::ranges::sort(times);
  std::cout << times.size() << " requests of " << Request::candidates
            << " candidates, in microseconds: p50=" << std::lround(times[times.size() / 2])
            << " p99=" << std::lround(times[times.size() * 99 / 100]) << '\n';
} catch (const std::exception& error) {
  std::cerr << "serve: " << error.what() << '\n';
  return EXIT_FAILURE;
}
