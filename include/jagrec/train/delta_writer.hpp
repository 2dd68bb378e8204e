#pragma once

#include <algorithm>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "jagrec/deploy/version_writer.hpp"
#include "jagrec/dist/save.hpp"
#include "jagrec/train/changed_shard_rows.hpp"

namespace jagrec {

struct DeltaOptions {
  /// Stores the tables as `quantize(model, table_format)` would. A delta converts only the rows that it has.
  std::optional<DataType> table_format{};
};

/// Publishes a model again and again while it trains, for a LiveModel to follow:
///
///     const Exported<> traced = trace(model, dense, ids);   // shares the model's weights
///     DeltaWriter writer("versions");
///     for (Index step = 0; pipeline.progress(reader); ++step) {
///       if (step % 1000 == 0) writer.write(traced);
///     }
///
/// It finds what has changed by comparing, so a write reads every weight once. It keeps 8 bytes for each row of a
/// table, and 9 for each of a map. A file appears whole or not at all. A new writer goes on from the folder's newest
/// version.
class DeltaWriter {
 public:
  /// Makes the folder if it is missing. Throws if it has another writer, in this process or any other.
  explicit DeltaWriter(const std::filesystem::path& folder, const DeltaOptions& options = {})
      : writer_(std::in_place, folder, options.table_format) {}

  /// Collective, for a sharded model. Only rank 0 uses the folder.
  DeltaWriter(const std::filesystem::path& folder, const Communicator& world, const DeltaOptions& options = {})
      : world_(world) {
    detail::or_abort(world, [&] {
      if (world.rank() == 0) writer_.emplace(folder, options.table_format);
    });
  }

  /// The number of the folder's newest version, if it has any. Collective, in a job of several ranks.
  std::optional<Index> newest_version() {
    const Index number =
        detail::or_abort(world_, [&] { return world_.all_gather(writer_ ? writer_->newest_version() : 0).front(); });
    return number == detail::VersionFolder::none ? std::nullopt : std::optional(number);
  }

  /// Writes the next version, and returns its number. That is a delta of the rows, ids and other weights that have
  /// changed, or a base if the folder has no readable version of this graph. The weights must not change meanwhile. If
  /// it throws, the folder is as it was, and the next write has these changes too.
  template <Eager B>
  Index write(const Exported<B>& model) {
    if (world_.size() > 1) detail::fail("DeltaWriter", "expected the model's Sharding too, in a job of several ranks");
    return writer_->write(detail::outline_of(model), [&](Index i, detail::WriteBytes write) {
      detail::write_elements(model.parameters().keys()[i], model.parameters().values()[i], write);
    });
  }

  /// Collective. As above, with the weights that `sharding` holds. Each rank compares its own shards, and sends rank 0
  /// the rows that have changed. In a writer's first version of a graph they send all, as in `save`.
  template <Eager B>
  Index write(const Exported<B>& model, const Sharding<B>& sharding) {
    if (world_.size() != sharding.communicator().size()) {
      detail::fail("DeltaWriter", "expected to have been made with the Sharding's communicator");
    }
    return detail::or_abort(world_, [&] {
      const Exported<Cpu> outline = detail::outline_of(model);
      const RowsByTable only = find_changed_rows(model, sharding, writer_ && writer_->knows_newest_of(outline));
      const auto gather = [&](Index i, const TablePlacement& placement, const AnyTensor<Cpu>& shard,
                              detail::WriteBytes to) {
        if (only.contains(i)) return detail::gather_rows(world_, placement, only.at(i), shard, to);
        detail::gather_table(world_, placement, shard, to);
      };
      Index number = 0;
      detail::write_through_first_rank(model, sharding, gather, [&](const auto& write_parameter) {
        number = writer_->write(outline, write_parameter, only);
      });
      return world_.all_gather(number).front();
    });
  }

 private:
  using RowsByTable = detail::VersionWriter::RowsByTable;

  /// Collective. Those of each table that is split, since the last write. Nothing unless rank 0 `knows_newest`.
  template <Eager B>
  RowsByTable find_changed_rows(const Exported<B>& model, const Sharding<B>& sharding, bool knows_newest) {
    detail::expect_agreement(world_, model.parameters().keys().hash(), "the same model to write");
    knows_newest = world_.all_gather(static_cast<char>(knows_newest)).front() != 0;
    std::map<std::string, detail::ShardHistory> earlier = std::exchange(shards_, {});
    RowsByTable changed;
    for (Index i = 0; i < model.parameters().size(); ++i) {
      const auto [shard, placement] = detail::ShardingAccess::local(sharding, model.parameters().values()[i]);
      if (placement == nullptr) continue;
      const std::string& path = model.parameters().keys()[i];
      detail::ShardHistory& history = shards_[path] = std::move(earlier[path]);
      std::vector<Index> rows =
          history.changed_rows(placement->shard_of(world_.rank()), detail::transfer(shard, Cpu{}));
      if (!knows_newest) continue;
      rows = detail::gather_from_all(world_, std::move(rows));
      std::ranges::sort(rows);
      rows.erase(std::unique(rows.begin(), rows.end()), rows.end());
      changed.emplace(i, std::move(rows));
    }
    return changed;
  }

  Communicator world_;
  std::optional<detail::VersionWriter> writer_;
  std::map<std::string, detail::ShardHistory> shards_;  // Under their tables' paths.
};

}  // namespace jagrec
