#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <jagrec/sparse.hpp>
#include <random>
#include <string>
#include <utility>
#include <vector>

namespace benchmarks {

using jagrec::Index;
using Ids = jagrec::KeyedJaggedTensor<std::int64_t>;

/// A table, and the least and most ids in one of its bags.
struct Feature {
  Index rows, width, shortest, longest;
  /// Whether one bag in n is n times the shortest or more. Otherwise lengths are uniform.
  bool is_skewed = false;
};

struct Workload {
  std::string name;
  std::vector<Feature> features;
  Index batch_size;
};

/// The 26 tables of MLPerf's DLRM-v2, with their rows capped.
inline std::vector<Feature> mlperf_features(Index most_rows, Index width, bool one_hot) {
  constexpr std::array<Index, 26> rows{40000000, 39060,    17295,    7424,     20265,  3,     7122, 1543, 63,
                                       40000000, 3067956,  405282,   10,       2209,   11938, 155,  4,    976,
                                       14,       40000000, 40000000, 40000000, 590152, 12973, 108,  36};
  constexpr std::array<Index, 26> lengths{3, 2, 1, 2, 6, 1, 1,  1,   1,  7,  3, 8, 1,
                                          6, 9, 5, 1, 1, 1, 12, 100, 27, 10, 3, 1, 1};
  std::vector<Feature> features;
  for (std::size_t i = 0; i < rows.size(); ++i) {
    const Index length = one_hot ? 1 : lengths[i];
    features.push_back({std::min(rows[i], most_rows), width, length, length});
  }
  return features;
}

inline std::vector<Feature> serving_features() {
  constexpr std::array<Index, 6> widths{16, 32, 48, 64, 96, 128};
  std::mt19937_64 random(0);
  std::vector<Feature> features(200);
  for (Feature& feature : features) feature = {50'000, widths[random() % widths.size()], 0, 20};
  return features;
}

inline std::vector<Workload> lookup_workloads() {
  return {{"mlperf", mlperf_features(800'000, 128, false), 2048},
          {"onehot16", mlperf_features(4'000'000, 16, true), 2048},
          {"onehot64", mlperf_features(1'500'000, 64, true), 2048},
          {"serve1", serving_features(), 1},
          {"serve32", serving_features(), 32},
          {"cached", {{1000, 64, 40, 40}}, 2048}};
}

/// 60 features of a user, of which the last four are histories, and then 20 of an item.
inline Workload rank_workload() {
  std::vector<Feature> features(80, {40'000, 64, 1, 1});
  std::fill_n(features.begin() + 56, 4, Feature{40'000, 64, 100, 100});
  return {"rank", features, 2048};
}

inline Workload workload_named(const std::string& name) {
  if (name == "rank") return rank_workload();
  const std::vector<Workload> all = lookup_workloads();
  return all.at(std::ranges::find(all, name, &Workload::name) - all.begin());
}

inline std::vector<jagrec::EmbeddingBagConfig> table_configs(const Workload& workload,
                                                             jagrec::DataType format = jagrec::DataType::fp32) {
  std::vector<jagrec::EmbeddingBagConfig> tables;
  tables.reserve(workload.features.size());
  for (const Feature& feature : workload.features) {
    tables.push_back({.name = std::to_string(tables.size()),
                      .num_embeddings = feature.rows,
                      .embedding_dim = feature.width,
                      .data_type = format});
  }
  return tables;
}

inline jagrec::EmbeddingBagCollection<> make_tables(const Workload& workload) {
  return jagrec::EmbeddingBagCollection<>(table_configs(workload));
}

/// Uniform, or Zipf with exponent 1.05 by inverting its continuous form. Popular ids are scattered over the table, as
/// hashed ones are.
inline std::int64_t draw_id(Index rows, bool zipf, std::mt19937_64& random) {
  if (!zipf) return static_cast<std::int64_t>(random() % rows);
  constexpr double power = 1 - 1.05;
  const double unit = std::uniform_real_distribution<>()(random);
  const double rank = std::pow(1 + unit * (std::pow(static_cast<double>(rows + 1), power) - 1), 1 / power);
  return (static_cast<std::int64_t>(rank) - 1) * 2654435761 % rows;
}

inline Index draw_length(const Feature& feature, std::mt19937_64& random) {
  if (!feature.is_skewed) return std::uniform_int_distribution(feature.shortest, feature.longest)(random);
  const double length = static_cast<double>(feature.shortest) / (1 - std::uniform_real_distribution<>()(random));
  return static_cast<Index>(std::min(length, static_cast<double>(feature.longest)));
}

inline Ids make_batch(const Workload& workload, const jagrec::Keys& keys, bool zipf, std::mt19937_64& random) {
  std::vector<std::int64_t> ids;
  std::vector<Index> lengths;
  for (const Feature& feature : workload.features) {
    for (Index sample = 0; sample < workload.batch_size; ++sample) {
      lengths.push_back(draw_length(feature, random));
      for (Index i = 0; i < lengths.back(); ++i) ids.push_back(draw_id(feature.rows, zipf, random));
    }
  }
  return Ids::from_lengths(keys, std::move(ids), std::move(lengths));
}

/// Batches that hold at least `least_ids` in all.
inline std::vector<Ids> draw_batches(const Workload& workload, bool zipf, Index least_ids) {
  const jagrec::Keys keys = jagrec::EmbeddingBagCollection<>::deferred(table_configs(workload)).output_keys();
  std::mt19937_64 random(1);
  std::vector<Ids> batches;
  for (Index count = 0; count < least_ids; count += batches.back().values().numel()) {
    batches.push_back(make_batch(workload, keys, zipf, random));
  }
  return batches;
}

}  // namespace benchmarks
