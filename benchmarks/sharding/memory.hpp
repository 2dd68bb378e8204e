#pragma once

#include <algorithm>
#include <cstdio>
#include <filesystem>
#include <vector>

#include "benchmarks/resident_memory.hpp"
#include "benchmarks/sharding/model.hpp"

namespace benchmarks {

/// Prints the peak so far of the fullest rank, after each stage of a job with 1 GB of tables and as much state.
inline void measure_memory(const jagrec::Communicator& world, jagrec::ShardingType type,
                           const std::filesystem::path& folder) {
  const auto report = [&](const char* stage) {
    const double peak = std::ranges::max(world.all_gather(peak_megabytes()));
    if (world.rank() == 0) std::printf("%-20s %6.0f MB\n", stage, peak);
  };
  report("at the start");
  const Workload workload{"", std::vector<Feature>(26, {150'000, 64, 1, 1}), 1024 / world.size()};
  const Model model = make_model(workload, {64}, {128, 64});
  const jagrec::Sharding sharding(model, world, {.type = type, .rule = jagrec::Adagrad{}});
  if (world.rank() == 0) {
    std::printf("%-20s %6.0f MB\n", "planned",
                static_cast<double>(std::ranges::max(sharding.plan().bytes_per_rank)) / 1e6);
  }

  jagrec::TrainPipeline pipeline(model, jagrec::Adagrad{}, {.sharding = sharding});
  for (int step = 0; step < 10; ++step) pipeline.step(random_batch(workload, step * world.size() + world.rank()));
  report("training");
  pipeline.save_checkpoint(folder / "checkpoint");
  report("saving a checkpoint");
  jagrec::save(jagrec::trace(model, random_batch(workload, 0)), sharding, folder / "model.safetensors");
  report("saving the model");
  pipeline.load_checkpoint(folder / "checkpoint");
  report("loading a checkpoint");
}

}  // namespace benchmarks
