#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstdio>
#include <functional>
#include <numeric>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

#include "benchmarks/sharding/model.hpp"

namespace benchmarks {

/// How many of a rank's ids of one feature lie in the rows of a shard.
using IdCount = std::function<Index(Index feature, const jagrec::Shard& shard)>;

/// The formula of docs/performance.md: what a rank hands to its transport in one step, if every rank has `samples`.
inline jagrec::Traffic traffic_by_formula(const Model& model, const jagrec::ShardingPlan& plan, int rank, Index samples,
                                          const IdCount& ids_in) {
  const Index others = std::ssize(plan.bytes_per_rank) - 1;
  jagrec::Traffic traffic;
  for (const auto& [path, tensor] : jagrec::state_dict(model)) traffic.reduced += 4 * tensor.numel();
  bool distributes_ids = false;
  for (Index feature = 0; feature < std::ssize(plan.tables); ++feature) {
    const auto& [path, table, type, shards] = plan.tables[feature];
    if (type == jagrec::ShardingType::replicated) {
      traffic.reduced += 4 * table.num_embeddings;  // How often each row was read.
      continue;
    }
    distributes_ids = true;
    traffic.reduced -= 4 * table.num_embeddings * table.embedding_dim;
    for (const jagrec::Shard& shard : shards) {
      const Index pooled = 4 * samples * shard.columns;
      traffic.sent += shard.rank == rank ? others * pooled : 8 * (samples + ids_in(feature, shard)) + pooled;
    }
  }
  // Whether it has a batch, its part of the loss and of the loss's gradient, and the sizes of its ids.
  traffic.sent += others * (1 + 16 + 16 + (distributes_ids ? 16 : 0));
  return traffic;
}

inline constexpr std::array<std::optional<jagrec::ShardingType>, 5> every_sharding{
    jagrec::ShardingType::table_wise, jagrec::ShardingType::row_wise, jagrec::ShardingType::column_wise,
    jagrec::ShardingType::replicated, std::nullopt};

inline std::string name_of(std::optional<jagrec::ShardingType> type) {
  return type ? std::string(enum_names(*type)[static_cast<std::size_t>(*type)]) : "auto";
}

inline jagrec::PlannerOptions planner_options(const Workload& workload, std::optional<jagrec::ShardingType> type) {
  std::vector<double> lengths;
  lengths.reserve(workload.features.size());
  for (const Feature& feature : workload.features) lengths.push_back(static_cast<double>(feature.longest));
  return {.type = type, .batch_size = workload.batch_size, .ids_per_bag = {jagrec::criteo_keys(), std::move(lengths)}};
}

/// Throws unless the formula gives this rank's count of bytes exactly, under every sharding and both pipelines.
inline void check_traffic(const jagrec::Communicator& world) {
  if (world.size() < 2) throw std::runtime_error("traffic: expected 2 or more ranks, got 1");
  const Workload workload{"", mlperf_features(10'000, 128, /*one_hot=*/false), 128};
  const Batch batch = random_batch(workload, world.rank());
  const IdCount ids_in = [&](Index feature, const jagrec::Shard& shard) {
    return std::ranges::count_if(batch.ids[jagrec::criteo_keys()[feature]].values().to_vector(), [&](std::int64_t id) {
      return id >= shard.first_row && id < shard.first_row + shard.rows;
    });
  };
  if (world.rank() == 0) std::puts("sharding     rank 0 sent    reduced");
  for (const std::optional<jagrec::ShardingType> type : every_sharding) {
    const Model model = make_model(workload, {64}, {128, 64});
    const jagrec::Sharding sharding(model, world, planner_options(workload, type));
    const jagrec::Traffic expected =
        traffic_by_formula(model, sharding.plan(), world.rank(), workload.batch_size, ids_in);
    const auto check = [&](auto pipeline) {
      Source source = repeat(batch);
      for (int step = 0; step < 3; ++step) pipeline.progress(source);  // The first ones also trace.
      const jagrec::Traffic before = world.traffic();
      pipeline.progress(source);
      const Index sent = world.traffic().sent - before.sent;
      const Index reduced = world.traffic().reduced - before.reduced;
      if (sent == expected.sent && reduced == expected.reduced) return;
      throw std::runtime_error(name_of(type) + ": expected " + std::to_string(expected.sent) + " bytes sent and " +
                               std::to_string(expected.reduced) + " reduced, got " + std::to_string(sent) + " and " +
                               std::to_string(reduced));
    };
    check(jagrec::TrainPipeline(model, jagrec::Sgd{0.001F}, {.sharding = sharding}));
    check(jagrec::SparseDistPipeline(model, jagrec::Sgd{0.001F}, {.sharding = sharding}));
    world.barrier();
    if (world.rank() > 0) continue;
    std::printf("%-12s %11lld %10lld  as the formula says, on every rank\n", name_of(type).c_str(),
                static_cast<long long>(expected.sent), static_cast<long long>(expected.reduced));
  }
}

/// Prints what the formula gives for MLPerf's tables, with uniform ids and a ring for the all-reduce. Nothing is run.
inline void predict_traffic() {
  std::puts("ranks  sharding     mean_MB  busiest_MB");
  for (const int ranks : std::array{8, 64, 512}) {
    const Workload workload{"", mlperf_features(40'000'000, 128, /*one_hot=*/false), 65'536 / ranks};
    const Model model = make_model(workload, {512, 256}, {1024, 1024, 512, 256});
    const IdCount ids_in = [&](Index feature, const jagrec::Shard& shard) {
      return workload.batch_size * workload.features[feature].longest * shard.rows / workload.features[feature].rows;
    };
    for (const std::optional<jagrec::ShardingType> type : every_sharding) {
      const jagrec::ShardingPlan plan = jagrec::plan_sharding(model, ranks, planner_options(workload, type));
      std::vector<double> megabytes(ranks);
      for (int rank = 0; rank < ranks; ++rank) {
        const auto [sent, reduced] = traffic_by_formula(model, plan, rank, workload.batch_size, ids_in);
        megabytes[rank] = (static_cast<double>(sent) + 2.0 * (ranks - 1) / ranks * static_cast<double>(reduced)) / 1e6;
      }
      std::printf("%5d  %-12s %7.0f %11.0f\n", ranks, name_of(type).c_str(),
                  std::accumulate(megabytes.begin(), megabytes.end(), 0.0) / ranks, std::ranges::max(megabytes));
    }
  }
}

}  // namespace benchmarks
