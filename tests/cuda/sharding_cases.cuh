#pragma once

// Two ranks that are threads.

#include "tests/cuda/comparisons.cuh"
#include "tests/dist/zoo.hpp"
#include "tests/support/files.hpp"
#include "tests/support/thread_ranks.hpp"

namespace test::sharded {

using namespace jagrec;
using enum ShardingType;

inline const PlannerOptions mixed{
    .types{{"shared", row_wise}, {"skips", replicated}, {"placed", column_wise}, {"holes", table_wise}},
    .batch_size = 2};
inline const Adagrad rule{0.1F, 0.1F};
inline const Strings no_errors(2);

/// Rank 1's data ends a step early.
inline ListSource<ZooBatch<Cpu>> source_of(int rank, int steps, bool deduplicated = false) {
  ListSource<ZooBatch<Cpu>> source;
  for (int step = 0; step < steps - rank; ++step) source.batches.push_back(zoo_batch(step, rank, deduplicated));
  return source;
}

/// Each rank counts the bad ids of its own samples, so those are left out.
inline std::vector<AnyTensor<>> weights_of(const Exported<>& model) {
  std::vector<AnyTensor<>> tensors = model.parameters().values();
  std::erase_if(tensors, [](const AnyTensor<>& tensor) { return tensor.dtype() == DType::int64; });
  return tensors;
}

/// `connect` gives a rank's communicator and backend.
inline void check_trains_as_one_cpu(std::pair<Communicator, Cuda> (*connect)(const Communicator& host),
                                    bool deduplicated) {
  constexpr int steps = 4;
  const Exported<> alone = trace(materialize(deferred_zoo()), zoo_batch(0, 0));
  const std::vector<AnyTensor<>> untrained = clone(weights_of(alone));
  Optimizer<> optimizer(rule);
  Floats losses;
  for (int step = 0; step < steps; ++step) {
    std::vector<ZooBatch<Cpu>> shares{zoo_batch(step, 0)};
    if (step < steps - 1) shares.push_back(zoo_batch(step, 1));
    const auto outcome = differentiate(alone).run<std::invoke_result_t<Zoo<Cpu>, ZooBatch<Cpu>>>(joined(shares));
    losses.push_back(std::get<0>(outcome.result).item());
    optimizer.step(outcome.gradients);
  }
  CHECK_FALSE(allclose(weights_of(alone), untrained, {1e-3, 1e-3}));

  const auto path = fresh_folder() / "zoo.safetensors";
  const auto train = [&](const Communicator& host) {
    const auto [world, cuda] = connect(host);
    const Zoo<Cuda> model = to(deferred_zoo(), cuda);
    const Sharding sharding(model, world, mixed, cuda);
    SparseDistPipeline pipeline(model, Optimizer<Cuda>(rule), {.sharding = sharding});
    auto source = source_of(world.rank(), steps, deduplicated);
    Floats found;
    while (const auto result = pipeline.progress(source)) found.push_back(std::get<0>(*result).item());
    CHECK(distance(found, losses) <= reordering);
    save(trace(model, to(zoo_batch(0, 0), cuda)), sharding, path);
  };
  REQUIRE(on_threads(2, train) == no_errors);
  CHECK(allclose(weights_of(load(path)), weights_of(alone), {reordering, reordering}));
}

TEST_CASE("a model that is sharded over two ranks on one GPU trains as one CPU does") {
  const auto connect = [](const Communicator& host) { return std::pair(host, with_own_stream(Cuda{})); };
  for (const bool deduplicated : {false, true}) check_trains_as_one_cpu(connect, deduplicated);
}

}  // namespace test::sharded
