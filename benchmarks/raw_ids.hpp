#pragma once

// The lookup workloads with random 64-bit ids in place of rows.

#include <cstdint>
#include <jagrec/jagrec.hpp>
#include <utility>
#include <vector>

#include "benchmarks/workloads.hpp"

namespace benchmarks {

/// The id that `row` of a table starts with. Different numbers give different ids, so any past the table's end is new.
inline std::int64_t raw_id(Index table, Index row) {
  return static_cast<std::int64_t>(jagrec::detail::RandomStream(table).bits(row));
}

/// The ids of a table's first `rows` rows.
inline std::vector<std::int64_t> known_ids(Index table, Index rows) {
  std::vector<std::int64_t> ids(rows);
  for (Index row = 0; row < rows; ++row) ids[row] = raw_id(table, row);
  return ids;
}

/// The workload's tables, each with one more row, which unknown ids share.
inline std::vector<jagrec::EmbeddingBagConfig> raw_table_configs(const Workload& workload,
                                                                 jagrec::DataType format = jagrec::DataType::fp32) {
  std::vector<jagrec::EmbeddingBagConfig> tables = table_configs(workload, format);
  for (jagrec::EmbeddingBagConfig& table : tables) ++table.num_embeddings;
  return tables;
}

/// A map for those tables, with no row free.
inline jagrec::MapIds<> full_map(const Workload& workload) {
  const std::vector<jagrec::EmbeddingBagConfig> tables = raw_table_configs(workload);
  jagrec::MapIds<> map(tables, jagrec::IdPolicy{});
  for (Index table = 0; table < std::ssize(tables); ++table) {
    map.assign(tables[table].name, known_ids(table, workload.features[table].rows));
  }
  return map;
}

/// The batch that `full_map` maps to `rows`.
inline Ids with_raw_ids(const Ids& rows) {
  std::vector<std::int64_t> ids = rows.values().to_vector();
  const std::vector<Index> starts = rows.offset_per_key();
  for (Index table = 0; table + 1 < std::ssize(starts); ++table) {
    for (Index i = starts[table]; i < starts[table + 1]; ++i) ids[i] = raw_id(table, ids[i]);
  }
  return rows.with_values(jagrec::Tensor<std::int64_t>(std::move(ids)));
}

}  // namespace benchmarks
