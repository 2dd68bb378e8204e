#pragma once

#include <algorithm>
#include <cstddef>
#include <filesystem>
#include <utility>
#include <vector>

#include "jagrec/dist/sharding.hpp"
#include "jagrec/io/model_file.hpp"

namespace jagrec {
namespace detail {

/// Collective. Hands rank 0 a sharded table, a run of whole rows at a time. `shard` is this rank's.
inline void gather_table(const Communicator& communicator, const TablePlacement& placement, const AnyTensor<Cpu>& shard,
                         WriteBytes write) {
  constexpr Index most_bytes = 8 << 20;
  const EmbeddingBagConfig& table = placement.table;
  const Index pitch = row_bytes(table.data_type, table.embedding_dim);
  const Index run =
      std::clamp<Index>(table.num_embeddings / communicator.size(), 1, std::max<Index>(most_bytes / pitch, 1));
  const bool is_root = communicator.rank() == 0;
  std::vector<std::byte> received(is_root ? run * pitch : 0);
  std::vector<std::byte> rows(received.size());

  for (Index first = 0; first < table.num_embeddings; first += run) {
    const Index end = std::min(first + run, table.num_embeddings);
    const auto within_run = [&](Shard block) {
      const Index block_end = std::clamp(block.first_row + block.rows, first, end);
      block.first_row = std::clamp(block.first_row, first, end);
      block.rows = block_end - block.first_row;
      return block;
    };
    std::vector<Message> send(communicator.size());
    std::vector<Message> receive(communicator.size());
    for (std::byte* next = received.data(); const Shard& whole : placement.shards) {
      const Shard block = within_run(whole);
      const Index width = row_bytes(table.data_type, block.columns);
      if (block.rank == communicator.rank() && block.rows > 0) {
        send[0] = {ref_of(shard).data<std::byte>() + (block.first_row - whole.first_row) * width, block.rows * width};
      }
      if (is_root) receive[block.rank] = {std::exchange(next, next + block.rows * width), block.rows * width};
    }
    communicator.all_to_all(send, receive);
    if (!is_root) continue;

    for (const Shard& whole : placement.shards) {
      const Shard block = within_run(whole);
      const Index width = row_bytes(table.data_type, block.columns);
      for (Index row = 0; row < block.rows; ++row) {
        std::copy_n(static_cast<const std::byte*>(receive[block.rank].data) + row * width, width,
                    &rows[(block.first_row - first + row) * pitch + number_bytes(table.data_type, block.first_column)]);
      }
    }
    write(rows.data(), (end - first) * pitch);
  }
}

/// Collective. Rank 0 calls `write_all(write_parameter)`, which must ask for each of the sharded tables once, in order.
/// Those travel by `gather(i, placement, shard, write)`.
template <Eager B, class Gather, class WriteAll>
void write_through_first_rank(const Exported<B>& model, const Sharding<B>& sharding, const Gather& gather,
                              const WriteAll& write_all) {
  const Communicator& communicator = sharding.communicator();
  or_abort(communicator, [&] {
    expect_agreement(communicator, Keys(model.graph().parameter_paths()).hash(), "the same model to save");
    const auto write_parameter = [&](Index i, WriteBytes write) {
      const auto [tensor, placement] = ShardingAccess::local(sharding, model.parameters().values()[i]);
      if (placement != nullptr) return gather(i, *placement, transfer(tensor, Cpu{}), write);
      if (communicator.rank() == 0) write_elements(model.parameters().keys()[i], tensor, write);
    };
    if (communicator.rank() == 0) {
      write_all(write_parameter);
    } else {
      for (Index i = 0; i < model.parameters().size(); ++i) write_parameter(i, [](const void*, Index) {});
    }
    communicator.barrier();
  });
}

}  // namespace detail

/// Collective. Writes a trace of a sharded model as one ordinary model file, with the weights that `sharding` holds.
/// Rank 0 writes it, and receives the tables a few megabytes at a time. It is there when this returns on any rank.
template <Eager B>
void save(const Exported<B>& model, const Sharding<B>& sharding, const std::filesystem::path& path) {
  const auto gather = [&](Index /*i*/, const TablePlacement& placement, const AnyTensor<Cpu>& shard,
                          detail::WriteBytes write) {
    detail::gather_table(sharding.communicator(), placement, shard, write);
  };
  detail::write_through_first_rank(
      model, sharding, gather, [&](const auto& write_parameter) { detail::write_model(model, path, write_parameter); });
}

}  // namespace jagrec
