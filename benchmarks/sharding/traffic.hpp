#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <functional>
#include <numeric>
#include <optional>
#include <set>
#include <stdexcept>
#include <string>
#include <vector>

#include "benchmarks/sharding/model.hpp"

namespace benchmarks {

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

/// A form of MLPerf's batch.
struct BatchKind {
  const char* name;
  bool is_one_hot = false;
  bool is_deduplicated = false;
};

inline constexpr std::array<BatchKind, 3> every_batch{{{.name = "one-hot", .is_one_hot = true},
                                                       {.name = "multi-hot"},
                                                       {.name = "deduplicated", .is_deduplicated = true}}};

/// MLPerf's features, with a global batch that is dealt out to the ranks.
struct Job {
  Index most_rows;
  Index global_batch;
  std::vector<Index> bottom, top;  // The hidden layers.

  Workload workload(const BatchKind& kind, int ranks) const {
    return {"", mlperf_features(most_rows, 128, kind.is_one_hot), global_batch / ranks};
  }
};

inline Job small_job() { return {10'000, 4096, {64}, {128, 64}}; }
inline Job mlperf_job() { return {40'000'000, 65'536, {512, 256}, {1024, 1024, 512, 256}}; }

/// In a deduplicated batch, the features with several ids are a user's, who has 8 samples.
inline Index samples_per_bag(const Feature& feature, bool is_deduplicated) {
  return is_deduplicated && feature.longest > 1 ? 8 : 1;
}

inline Index stored_bags(const Workload& workload, const Feature& feature, bool is_deduplicated) {
  const Index sharers = samples_per_bag(feature, is_deduplicated);
  return (workload.batch_size + sharers - 1) / sharers;
}

inline Batch batch_of_rank(const Workload& workload, bool is_deduplicated, int rank) {
  Batch batch = random_batch(workload, rank);
  if (!is_deduplicated) return batch;
  std::vector<std::int64_t> ids;
  std::vector<Index> lengths;
  std::vector<Index> bags;
  std::vector<Index> inverse;
  for (const Feature& feature : workload.features) {
    const std::vector<std::int64_t> drawn = batch.ids[jagrec::criteo_keys()[std::ssize(bags)]].values().to_vector();
    bags.push_back(stored_bags(workload, feature, true));
    ids.insert(ids.end(), drawn.begin(), drawn.begin() + bags.back() * feature.longest);
    lengths.insert(lengths.end(), bags.back(), feature.longest);
    for (Index i = 0; i < workload.batch_size; ++i) inverse.push_back(i / samples_per_bag(feature, true));
  }
  batch.ids = Ids::from_variable_batch(jagrec::criteo_keys(), ids, lengths, bags)
                  .with_inverse_indices(jagrec::Tensor(inverse).reshape({std::ssize(bags), workload.batch_size}));
  return batch;
}

/// How many of a rank's stored ids of one feature lie in the rows of a shard, and how many bags they come from.
struct ShardLoad {
  double ids = 0;
  double bags = 0;
};

using LoadOf = std::function<ShardLoad(int rank, Index feature, const jagrec::Shard& shard)>;

inline ShardLoad count_load(const std::vector<std::int64_t>& ids, Index bag_length, const jagrec::Shard& shard) {
  std::set<Index> bags;
  double count = 0;
  for (Index i = 0; i < std::ssize(ids); ++i) {
    if (ids[i] < shard.first_row || ids[i] >= shard.first_row + shard.rows) continue;
    ++count;
    bags.insert(i / bag_length);
  }
  return {count, static_cast<double>(bags.size())};
}

/// The mean, for uniform ids.
inline ShardLoad expected_load(Index stored, const Feature& feature, const jagrec::Shard& shard) {
  const double share = static_cast<double>(shard.rows) / static_cast<double>(feature.rows);
  const auto length = static_cast<double>(feature.longest);
  const auto bags = static_cast<double>(stored);
  return {bags * length * share, bags * (1 - std::pow(1 - share, length))};
}

/// The formula of docs/performance.md: what a rank hands to its transport in one step. No bag may be empty.
inline jagrec::Traffic traffic_by_formula(const Model& model, const jagrec::ShardingPlan& plan, int rank,
                                          bool is_deduplicated, const LoadOf& load_of) {
  const auto ranks = static_cast<int>(plan.bytes_per_rank.size());
  Index reduced = 0;
  for (const auto& [path, tensor] : jagrec::state_dict(model)) reduced += 4 * tensor.numel();
  double sent = 0;
  bool distributes_ids = false;
  for (Index feature = 0; feature < std::ssize(plan.tables); ++feature) {
    const auto& [path, table, type, shards] = plan.tables[feature];
    if (type == jagrec::ShardingType::replicated) {
      reduced += 4 * table.num_embeddings;  // How often each row was read.
      continue;
    }
    distributes_ids = true;
    reduced -= 4 * table.num_embeddings * table.embedding_dim;
    const bool sends_bag_count = is_deduplicated || type == jagrec::ShardingType::row_wise;
    for (const jagrec::Shard& shard : shards) {
      const auto row = static_cast<double>(4 * shard.columns);
      if (shard.rank != rank) {
        const auto [ids, bags] = load_of(rank, feature, shard);
        sent += 8 * (bags + ids) + bags * row + (sends_bag_count ? 8 : 0);
        continue;
      }
      for (int other = 0; other < ranks; ++other) sent += other != rank ? load_of(other, feature, shard).bags * row : 0;
    }
  }
  // Whether it has a batch, its part of the loss and of the loss's gradient, and the sizes of its ids.
  return {std::llround(sent) + (ranks - 1) * (1 + 16 + 16 + (distributes_ids ? 16 : 0)), reduced};
}

/// Prints the MB that a rank sends, on average and at most, if the all-reduce is a ring.
inline void print_traffic(const BatchKind& kind, std::optional<jagrec::ShardingType> type,
                          const std::vector<jagrec::Traffic>& of_ranks) {
  const auto ranks = static_cast<double>(of_ranks.size());
  std::vector<double> megabytes;
  megabytes.reserve(of_ranks.size());
  for (const auto& [sent, reduced] : of_ranks)
    megabytes.push_back((static_cast<double>(sent) + 2 * (ranks - 1) / ranks * static_cast<double>(reduced)) / 1e6);
  std::printf("%5zu  %-12s  %-11s %9.2f %11.2f\n", of_ranks.size(), kind.name, name_of(type).c_str(),
              std::reduce(megabytes.begin(), megabytes.end()) / ranks, std::ranges::max(megabytes));
}

inline constexpr const char* traffic_heading = "ranks  batch         sharding      mean_MB  busiest_MB";

/// What this rank hands to its transport in a step, once the pipeline has traced the model and is full.
template <class Pipeline>
jagrec::Traffic traffic_of_step(const jagrec::Communicator& world, Pipeline pipeline, const Batch& batch) {
  Source source = repeat(batch);
  for (int step = 0; step < 3; ++step) pipeline.progress(source);
  const jagrec::Traffic before = world.traffic();
  pipeline.progress(source);
  return {world.traffic().sent - before.sent, world.traffic().reduced - before.reduced};
}

/// Measures a step of the small job under every sharding. Throws unless the formula gives each rank's count of bytes
/// exactly, under both pipelines.
inline void measure_traffic(const jagrec::Communicator& world) {
  if (world.size() < 2) throw std::runtime_error("traffic: expected 2 or more ranks, got 1");
  const Job job = small_job();
  if (world.rank() == 0) std::puts(traffic_heading);
  for (const BatchKind& kind : every_batch) {
    const Workload workload = job.workload(kind, world.size());
    std::vector<Batch> batches;
    batches.reserve(world.size());
    for (int rank = 0; rank < world.size(); ++rank)
      batches.push_back(batch_of_rank(workload, kind.is_deduplicated, rank));
    const LoadOf load_of = [&](int rank, Index feature, const jagrec::Shard& shard) {
      return count_load(batches[rank].ids[jagrec::criteo_keys()[feature]].values().to_vector(),
                        workload.features[feature].longest, shard);
    };
    for (const std::optional<jagrec::ShardingType> type : every_sharding) {
      const Model model = make_model(workload, job.bottom, job.top);
      const jagrec::Sharding sharding(model, world, planner_options(workload, type));
      const jagrec::Traffic expected =
          traffic_by_formula(model, sharding.plan(), world.rank(), kind.is_deduplicated, load_of);
      const jagrec::Sgd rule{0.001F};
      const Batch& batch = batches[world.rank()];
      const std::array measured{
          traffic_of_step(world, jagrec::TrainPipeline(model, rule, {.sharding = sharding}), batch),
          traffic_of_step(world, jagrec::SparseDistPipeline(model, rule, {.sharding = sharding}), batch)};
      for (const auto& [sent, reduced] : measured) {
        if (sent == expected.sent && reduced == expected.reduced) continue;
        throw std::runtime_error(name_of(type) + ": expected " + std::to_string(expected.sent) + " bytes sent and " +
                                 std::to_string(expected.reduced) + " reduced, got " + std::to_string(sent) + " and " +
                                 std::to_string(reduced));
      }
      const std::vector<jagrec::Traffic> of_ranks = world.all_gather(measured.front());
      if (world.rank() == 0) print_traffic(kind, type, of_ranks);
    }
  }
  if (world.rank() == 0) std::puts("Measured. The formula gives the same bytes on every rank.");
}

inline void predict_job(const Job& job, int ranks) {
  for (const BatchKind& kind : every_batch) {
    const Workload workload = job.workload(kind, ranks);
    const Model model = make_model(workload, job.bottom, job.top);
    const LoadOf load_of = [&](int /*rank*/, Index number, const jagrec::Shard& shard) {
      const Feature& feature = workload.features[number];
      return expected_load(stored_bags(workload, feature, kind.is_deduplicated), feature, shard);
    };
    for (const std::optional<jagrec::ShardingType> type : every_sharding) {
      const jagrec::ShardingPlan plan = jagrec::plan_sharding(model, ranks, planner_options(workload, type));
      std::vector<jagrec::Traffic> of_ranks(ranks);
      for (int rank = 0; rank < ranks; ++rank)
        of_ranks[rank] = traffic_by_formula(model, plan, rank, kind.is_deduplicated, load_of);
      print_traffic(kind, type, of_ranks);
    }
  }
}

/// Prints what the formula gives for uniform ids. Nothing is run.
inline void predict_traffic() {
  std::printf("An estimate for the job that `traffic` measures\n%s\n", traffic_heading);
  for (const int ranks : std::array{2, 4, 8, 64}) predict_job(small_job(), ranks);
  std::printf("An estimate for MLPerf's full tables and batch\n%s\n", traffic_heading);
  for (const int ranks : std::array{8, 64}) predict_job(mlperf_job(), ranks);
}

}  // namespace benchmarks
