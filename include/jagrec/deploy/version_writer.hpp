#pragma once

#include <algorithm>
#include <chrono>
#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <random>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "jagrec/deploy/quantize.hpp"
#include "jagrec/deploy/weight_trackers.hpp"
#include "jagrec/io/folder_claim.hpp"
#include "jagrec/io/model_file.hpp"

namespace jagrec::detail {

/// The model's graph and the types of its weights, which are deferred. It is only for writing: its ops may be a GPU's.
template <Eager B>
Exported<Cpu> outline_of(const Exported<B>& model) {
  std::vector<AnyTensor<Cpu>> weights;
  for (const AnyTensor<B>& weight : model.parameters().values()) {
    weights.push_back(deferred_tensor<Cpu>(weight.type(), zero_initializer(), weight.is_frozen()));
  }
  return {Recording{data_of(model.graph()), ops_of(model.ops())}, std::move(weights)};
}

/// Writes one version of a model after another to a folder, from streams of its weights.
class VersionWriter {
 public:
  using WriteParameter = FunctionRef<void(Index, WriteBytes)>;
  /// For some of the tables, by their positions among the parameters.
  using RowsByTable = std::map<Index, std::vector<Index>>;

  /// Claims the folder, and makes it if it is missing. Tables are stored as `quantize` to `table_format` would.
  explicit VersionWriter(std::filesystem::path folder, std::optional<DataType> table_format = {})
      : folder_(std::move(folder)), table_format_(table_format) {
    in_folder([&] { claim_ = claim_folder_for_deltas(folder_); });
    remove_partial_files(folder_);
  }

  /// The folder's, or VersionFolder::none.
  Index newest_version() {
    return in_folder([&] { return VersionFolder(folder_).newest(); });
  }

  /// Whether the next version of this model would be a delta. It reads the newest version, unless it knows that.
  [[gnu::cold]] bool continues(const Exported<Cpu>& model) {
    return in_folder([&] { return learn_newest(Outline(model, table_format_)); });
  }

  /// Whether the folder's newest version is of this graph, and is what this writer last compared with.
  [[gnu::cold]] bool knows_newest_of(const Exported<Cpu>& model) {
    return in_folder([&] { return knows_newest(Outline(model, table_format_)); });
  }

  /// Returns the version's number. It is a base if the folder has no readable version of this graph.
  /// `write_parameter` is as for `write_safetensors`, and gives whole rows. If the writer `knows_newest_of`, it may
  /// give `only` the rows that can have changed since.
  [[gnu::cold]] Index write(const Exported<Cpu>& model, WriteParameter write_parameter, const RowsByTable& only = {}) {
    return in_folder([&] {
      const Outline outline(model, table_format_);
      if (!only.empty() && !knows_newest(outline)) fail("folder", "something else has just changed it");
      const bool is_delta = learn_newest(outline);
      const VersionFolder folder(folder_);
      VersionStamp stamp{.number = folder.newest() + 1, .id = random_id(), .follows = is_delta ? last_.id : ""};
      stamp.written_at = std::chrono::system_clock::now().time_since_epoch() / std::chrono::microseconds(1);
      for (const auto& [table, rows] : only) trackers_[table]->expect_only(rows);
      if (is_delta) {
        write_delta(outline, stamp, folder.delta(stamp.number), write_parameter);
      } else {
        write_base(outline, stamp, folder.base(stamp.number), write_parameter);
      }
      last_ = stamp;
      return stamp.number;
    });
  }

 private:
  /// A model without its weights.
  struct Outline {
    Exported<Cpu> given;
    Exported<Cpu> stored;
    Dict<std::string> metadata;
    Dict<TensorType> types;

    Outline(const Exported<Cpu>& model, std::optional<DataType> format)
        : given(outline_of(model)),
          stored(format ? quantize_tables(given, [&](const GraphTable& /*table*/) { return *format; }) : given),
          metadata(metadata_of(stored)),
          types(types_in_file(stored.parameters(), {})) {}

    bool matches(const Dict<std::string>& other_metadata, const Dict<TensorType>& other_types) const {
      return has_same_entries(metadata, other_metadata) && has_same_entries(types, other_types);
    }
  };

  template <class T>
  static bool has_same_entries(const Dict<T>& a, const Dict<T>& b) {
    const auto is_in_both = [&](const std::string& name) { return b.contains(name) && a[name] == b[name]; };
    return a.size() == b.size() && std::ranges::all_of(a.keys(), is_in_both);
  }

  static std::string random_id() {
    std::random_device device;
    return checksum_of(text(device(), ' ', device(), ' ', device()));
  }

  /// After a failure the trackers may be ahead of the folder, so the next call reads that again.
  template <class Action>
  auto in_folder(const Action& action) -> decltype(action()) {
    try {
      return action();
    } catch (const Error& error) {
      tracked_.reset();
      fail(kind_in_file(error), "DeltaWriter", folder_.string(), ": ", error.what());
    } catch (...) {
      tracked_.reset();
      throw;
    }
  }

  bool knows_newest(const Outline& outline) const {
    const VersionFolder folder(folder_);
    return tracked_ && folder.newest() == last_.number && folder.has_no_gap() &&
           tracked_->given.graph() == outline.given.graph() && outline.matches(tracked_->metadata, tracked_->types);
  }

  /// Makes the trackers know the folder's newest version. Returns false if that is not of this graph.
  bool learn_newest(const Outline& outline) {
    if (knows_newest(outline)) return true;
    StoredVersion newest;
    try {
      newest = read_newest(folder_, /*copies=*/false, /*verifies=*/true);
    } catch (const Error& error) {
      if (error.kind() != ErrorKind::bad_file) throw;
      return false;  // A new base lets servers get past whatever is wrong.
    }
    if (!outline.matches(newest.metadata, types_of(newest.weights))) return false;
    start_tracking(outline);
    for (Index i = 0; i < outline.types.size(); ++i) {
      const TensorRef weight = ref_of(newest.weights[outline.types.keys()[i]]);
      trackers_[i]->remember(bytes_at(weight.address, weight.bytes()));
      trackers_[i]->finish();
    }
    last_ = newest.stamp;
    return true;
  }

  void start_tracking(const Outline& outline) {
    const GraphTables given = tables_of(outline.given.graph());
    const GraphTables stored = tables_of(outline.stored.graph());
    const std::set<ValueId> id_tables = id_tables_of(outline.given.graph());
    trackers_.clear();
    for (ValueId i = 0; const auto& [path, type] : outline.types) {
      if (given.contains(i)) {
        EmbeddingBagConfig table = given.at(i).configs.front();
        table.name = path;
        trackers_.push_back(std::make_unique<RowTracker>(std::move(table), stored.at(i).configs.front().data_type));
      } else if (const std::optional<EmbeddingBagConfig> tall = as_tall_matrix(path, type)) {
        trackers_.push_back(std::make_unique<RowTracker>(*tall, tall->data_type));
      } else if (id_tables.contains(i)) {
        trackers_.push_back(std::make_unique<IdTracker>(type));
      } else {
        trackers_.push_back(std::make_unique<WholeTracker>(type));
      }
      ++i;
    }
    tracked_ = outline;
  }

  /// A table that is indexed in some other way than by a lookup also changes in few of its rows.
  static std::optional<EmbeddingBagConfig> as_tall_matrix(const std::string& path, const TensorType& type) {
    constexpr Index least_rows = 4096;
    for (const DataType format : {DataType::fp32, DataType::fp16, DataType::bf16}) {
      if (type.dtype != storage_dtype(format) || type.shape.rank() != 2 || type.shape[0] < least_rows ||
          type.shape[1] == 0)
        continue;
      return EmbeddingBagConfig{
          .name = path, .num_embeddings = type.shape[0], .embedding_dim = type.shape[1], .data_type = format};
    }
    return std::nullopt;
  }

  static Bytes bytes_at(const void* data, Index size) {
    return {static_cast<const std::byte*>(data), static_cast<std::size_t>(size)};
  }

  void write_base(const Outline& outline, const VersionStamp& stamp, const std::filesystem::path& path,
                  WriteParameter write_parameter) {
    start_tracking(outline);
    const auto write_tensor = [&](Index i, WriteBytes write) {
      if (write_if_unknown_counter(outline.types, i, write)) return;
      write_parameter(i, [&](const void* data, Index size) { trackers_[i]->copy(bytes_at(data, size), write); });
      trackers_[i]->finish();
    };
    write_safetensors(outline.types, with_stamp(outline.metadata, stamp), Contents::aligned_and_checked, path,
                      write_tensor);
  }

  void write_delta(const Outline& outline, const VersionStamp& stamp, const std::filesystem::path& path,
                   WriteParameter write_parameter) {
    std::vector<std::string> names;
    std::vector<AnyTensor<Cpu>> tensors;
    for (Index i = 0; i < outline.types.size(); ++i) {
      const std::string& weight = outline.types.keys()[i];
      if (is_counter(weight) && outline.types.values()[i] == counter_type()) continue;
      write_parameter(i, [&](const void* data, Index size) { trackers_[i]->compare(bytes_at(data, size)); });
      for (const auto& [part, tensor] : trackers_[i]->finish()) {
        names.push_back(text(part, weight));
        tensors.push_back(tensor);
      }
    }
    write_safetensors(Dict<AnyTensor<Cpu>>(std::move(names), std::move(tensors)), with_stamp({}, stamp),
                      Contents::aligned_and_checked, path);
  }

  std::filesystem::path folder_;
  std::optional<DataType> table_format_;
  FolderClaim claim_;
  // The trackers know the weights of version `last_`, if there is an outline.
  std::optional<Outline> tracked_;
  VersionStamp last_;
  std::vector<std::unique_ptr<WeightTracker>> trackers_;
};

}  // namespace jagrec::detail
