#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>
#include <vector>

#include "jagrec/dist/save.hpp"
#include "jagrec/ops/copy_rows.hpp"

// Lets each rank find what has changed in its own shards, so that only that travels to the writer of a delta.
namespace jagrec::detail {

/// Remembers a hash of each row of one rank's shard of a table.
class ShardHistory {
 public:
  /// The table's rows that differ here from the last call's. That is all of the shard's, if it was another.
  std::vector<Index> changed_rows(const Shard& shard, const AnyTensor<Cpu>& weight) {
    const bool is_known = shard.first_row == shard_.first_row && shard.first_column == shard_.first_column &&
                          shard.rows == shard_.rows && shard.columns == shard_.columns;
    shard_ = shard;
    hashes_.resize(weight.size(0));
    const Index pitch = bytes_per_row(weight.type());
    std::vector<Index> rows;
    for (Index row = 0; row < weight.size(0); ++row) {
      const std::uint64_t hash = hash_bytes(ref_of(weight).data<const std::byte>() + row * pitch, pitch);
      if (std::exchange(hashes_[row], hash) != hash || !is_known) rows.push_back(shard.first_row + row);
    }
    return rows;
  }

 private:
  Shard shard_;
  std::vector<std::uint64_t> hashes_;
};

/// Collective. As `gather_table`, for only these rows, which rise.
inline void gather_rows(const Communicator& communicator, const TablePlacement& placement,
                        const std::vector<Index>& rows, const AnyTensor<Cpu>& shard, WriteBytes write) {
  if (rows.empty()) return;
  TablePlacement of_rows = placement;
  of_rows.table.num_embeddings = std::ssize(rows);
  std::vector<Index> own_rows;
  for (Shard& block : of_rows.shards) {
    const auto first = std::ranges::lower_bound(rows, block.first_row);
    const auto end = std::ranges::lower_bound(rows, block.first_row + block.rows);
    for (auto row = first; block.rank == communicator.rank() && row != end; ++row)
      own_rows.push_back(*row - block.first_row);
    block.first_row = first - rows.begin();
    block.rows = end - first;
  }
  gather_table(communicator, of_rows, rows_at(shard, std::move(own_rows)), write);
}

}  // namespace jagrec::detail
