#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <ostream>
#include <string>
#include <string_view>
#include <vector>

#include "jagrec/core/tensor.hpp"
#include "jagrec/graph/print.hpp"
#include "jagrec/ops/embedding_config.hpp"

namespace jagrec {

/// How a table is laid over the ranks.
enum class ShardingType : std::uint8_t {
  table_wise,   ///< Whole, on one rank.
  row_wise,     ///< A block of rows on each rank.
  column_wise,  ///< A block of columns on each of some ranks, or of all.
  replicated    ///< Whole, on every rank, like a dense parameter.
};

/// The name of each ShardingType, in order.
constexpr auto enum_names(ShardingType /*tag*/) {
  return std::to_array<std::string_view>({"table_wise", "row_wise", "column_wise", "replicated"});
}

/// The block of a table that one rank holds.
struct Shard {
  int rank = 0;
  Index first_row = 0;
  Index rows = 0;
  Index first_column = 0;
  Index columns = 0;
  JAGREC_FIELDS(rank, first_row, rows, first_column, columns)
};

struct TablePlacement {
  /// Of its weight in the model. A shared table has the first of its paths.
  std::string path{};
  EmbeddingBagConfig table{};
  ShardingType type = ShardingType::table_wise;
  /// In the order of their ranks, and at most one for each.
  std::vector<Shard> shards{};

  /// One without rows if the rank has none.
  Shard shard_of(int rank) const {
    const auto found = std::ranges::lower_bound(shards, rank, {}, &Shard::rank);
    return found != shards.end() && found->rank == rank ? *found : Shard{rank, 0, 0, 0, table.embedding_dim};
  }
};

/// Where each of a model's tables goes.
struct ShardingPlan {
  std::vector<TablePlacement> tables{};
  /// For each rank: its shards, the dense parameters, and the optimizer's state for both.
  std::vector<Index> bytes_per_rank{};

  /// Prints a row for each table, and then the memory of each rank. The last row has no line break.
  friend std::ostream& operator<<(std::ostream& out, const ShardingPlan& plan) {
    using detail::text;
    std::vector<std::string> cells{"table", "size", "sharding", "ranks", "largest shard"};
    const auto columns = cells.size();
    for (const auto& [path, table, type, shards] : plan.tables) {
      const Shard& first = shards.front();
      cells.insert(cells.end(), {table.name, text(table.num_embeddings, " x ", table.embedding_dim), text(type),
                                 ranks_of(shards), text(first.rows, " x ", first.columns)});
    }
    detail::print_table(out, cells, columns);
    out << "\nbytes on each rank: ";
    detail::print_list(out, std::ssize(plan.bytes_per_rank), [&](Index rank) { out << plan.bytes_per_rank[rank]; });
    return out;
  }

 private:
  /// As in `0..3,6`.
  static std::string ranks_of(const std::vector<Shard>& shards) {
    std::string runs;
    for (std::size_t first = 0, last = 0; first < shards.size(); first = ++last) {
      while (last + 1 < shards.size() && shards[last + 1].rank == shards[last].rank + 1) ++last;
      runs += detail::text(first > 0 ? "," : "", shards[first].rank);
      if (last > first) runs += detail::text("..", shards[last].rank);
    }
    return runs;
  }
};

}  // namespace jagrec
