#pragma once

#include <algorithm>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "jagrec/formats/id_table_editor.hpp"
#include "jagrec/io/pieces.hpp"
#include "jagrec/io/version_folder.hpp"
#include "jagrec/ops/copy_rows.hpp"

// Reads a delta. docs/model-file.md has the format.
namespace jagrec::detail {

/// What comes before a weight's path in the names of a delta's tensors.
struct DeltaPart {
  static constexpr std::string_view whole = "whole/";
  static constexpr std::string_view rows = "rows/";
  static constexpr std::string_view values = "values/";
  static constexpr std::string_view removed_ids = "removed_ids/";
  static constexpr std::string_view added_ids = "added_ids/";
  static constexpr std::string_view added_rows = "added_rows/";
};

/// What a delta does to one weight. Ids that came and went are here as the rows of the id table that they change.
struct WeightChange {
  Index weight = 0;
  AnyTensor<Cpu> values;
  /// Which rows those are, rising. Nothing if they are the whole weight.
  std::optional<Tensor<Index>> rows{};
};

struct Delta {
  VersionStamp stamp;
  std::vector<WeightChange> changes{};
};

/// Memory for the rows of one delta after another, since fresh pages cost a third as much again as reading the file.
class RowBuffer {
 public:
  /// The last block, if that is about large enough and `release` has been called since it was taken.
  std::shared_ptr<void> take(Index bytes) {
    if (!std::exchange(is_free_, false) || bytes > bytes_ || bytes < bytes_ / 4) {
      block_ = nullptr;
      block_ = Cpu().allocate(bytes + bytes / 8);
      bytes_ = bytes + bytes / 8;
    }
    return block_;
  }

  /// Says that nothing reads the last block any more.
  void release() { is_free_ = block_ != nullptr; }

 private:
  std::shared_ptr<void> block_;
  Index bytes_ = 0;
  bool is_free_ = false;
};

/// Reads and checks all of a delta, and changes nothing.
class DeltaReader {
 public:
  /// `edit(weight)` gives a copying editor of an id table, as the present version has it.
  DeltaReader(const std::filesystem::path& path, const Dict<TensorType>& weights,
              FunctionRef<IdTableEditor(Index)> edit)
      : file_(path), weights_(weights), edit_(edit) {}

  [[gnu::cold]] Delta read(const VersionStamp& present, RowBuffer& buffer) && {
    Delta delta{read_stamp(file_.metadata())};
    expect_next(present, delta.stamp);

    // One block, which gets huge pages, has the rows of all tables.
    Index bytes = 0;
    for (const StoredTensor& tensor : file_.tensors()) {
      if (tensor.name.starts_with(padding_prefix)) file_.verify(tensor);
      if (!tensor.name.starts_with(padding_prefix)) unread_.insert(tensor.name);
      if (tensor.name.starts_with(DeltaPart::values)) bytes += in_whole_lines(tensor.end - tensor.begin);
    }
    block_ = buffer.take(bytes);

    for (Index weight = 0; weight < weights_.size(); ++weight) {
      if (has(DeltaPart::whole, weight)) {
        delta.changes.push_back({weight, file_.copy(take(DeltaPart::whole, weight, type_of(weight)), true, Cpu{})});
      } else if (has(DeltaPart::rows, weight)) {
        delta.changes.push_back(read_changed_rows(weight));
      } else if (has(DeltaPart::added_ids, weight)) {
        delta.changes.push_back(read_changed_ids(weight));
      }
    }
    if (!unread_.empty()) fail(*unread_.begin(), "the model has no use for this tensor");
    return delta;
  }

 private:
  static void expect_next(const VersionStamp& present, const VersionStamp& stamp) {
    const Index next = present.number + 1;
    if (stamp.follows.empty()) fail("version", "expected a delta, got a base");
    if (stamp.number != next) {
      fail(
          "version", "expected delta ", next, ", got ", stamp.number,
          stamp.number < next ? ", which is repeated or out of order" : ", so one is missing or they are out of order");
    }
    if (stamp.follows != present.id) {
      fail("version", "expected a delta that follows ", present.id, ", got a foreign one, which follows ",
           stamp.follows.substr(0, present.id.size()));
    }
  }

  const TensorType& type_of(Index weight) const { return weights_.values()[weight]; }
  std::string name_of(std::string_view part, Index weight) const { return std::string(part) + weights_.keys()[weight]; }
  bool has(std::string_view part, Index weight) const { return unread_.contains(name_of(part, weight)); }

  const StoredTensor& take(std::string_view part, Index weight, const TensorType& type) {
    const std::string name = name_of(part, weight);
    if (unread_.erase(name) == 0) fail(name, "expected this tensor, got a delta without it");
    const StoredTensor& tensor = file_[name];
    if (tensor.type.dtype != type.dtype || !may_equal(tensor.type.shape, type.shape)) {
      fail(name, "expected ", type, ", got ", tensor.type);
    }
    return tensor;
  }

  Tensor<Index> read_numbers(std::string_view part, Index weight, Index count = dynamic) {
    return Tensor<Index>(file_.copy(take(part, weight, {DType::int64, {count}}), /*verifies=*/true, Cpu{}));
  }

  WeightChange read_changed_rows(Index weight) {
    const TensorType& type = type_of(weight);
    const Tensor<Index> rows = read_numbers(DeltaPart::rows, weight);
    const std::span numbers(rows.data(), rows.numel());
    const bool rise = std::ranges::adjacent_find(numbers, std::greater_equal()) == numbers.end();
    if (type.shape.rank() != 2 || numbers.empty() || !rise || numbers.front() < 0 || numbers.back() >= type.shape[0]) {
      fail(name_of(DeltaPart::rows, weight), "expected rising rows of ", type, ", got ", rows);
    }
    const StoredTensor& values = take(DeltaPart::values, weight, {type.dtype, type.shape.with_size(0, rows.numel())});
    std::byte* const address = static_cast<std::byte*>(block_.get()) + used_bytes_;
    used_bytes_ += in_whole_lines(values.type.bytes());
    file_.read(values, address, /*verifies=*/true);
    return {weight, {{.type = values.type, .address = address, .owner = block_}, {}}, rows};
  }

  WeightChange read_changed_ids(Index weight) {
    const std::string& path = weights_.keys()[weight];
    if (!is_id_table_type(type_of(weight))) fail(path, "expected an id table, for ids, got ", type_of(weight));
    const std::vector<Index> removed = read_numbers(DeltaPart::removed_ids, weight).to_vector();
    const std::vector<Index> added = read_numbers(DeltaPart::added_ids, weight).to_vector();
    const std::vector<Index> added_rows = read_numbers(DeltaPart::added_rows, weight, std::ssize(added)).to_vector();

    constexpr std::size_t lookahead = 16;
    IdTableEditor editor = edit_(weight);
    editor.expect_changes(std::ssize(removed) + std::ssize(added));
    for (std::size_t i = 0; i < removed.size(); ++i) {
      if (i + lookahead < removed.size()) editor.prefetch(removed[i + lookahead]);
      if (!editor.remove(removed[i])) fail(path, "expected an id of the map to remove, got ", removed[i]);
    }
    for (std::size_t i = 0; i < added.size(); ++i) {
      if (i + lookahead < added.size()) editor.prefetch(added[i + lookahead]);
      if (editor.find(added[i]) != no_row || !is_row(added_rows[i], room_in(type_of(weight).shape[0]))) {
        fail(path, "expected a new id and a row of the map, got ", added[i], " and ", added_rows[i]);
      }
      editor.add({added[i], added_rows[i]});
    }
    if (editor.is_rebuilt()) return {weight, editor.table()};

    const Tensor<Index> rows(editor.changed_rows());
    const auto values = AnyTensor<Cpu>::empty({DType::int64, type_of(weight).shape.with_size(0, rows.numel())});
    std::transform(rows.data(), rows.data() + rows.numel(), ref_of(values).data<IdBucket>(),
                   [&](Index row) { return editor.bucket(row); });
    return {weight, values, rows};
  }

  SafetensorsFile file_;
  const Dict<TensorType>& weights_;
  FunctionRef<IdTableEditor(Index)> edit_;
  std::set<std::string> unread_;
  std::shared_ptr<void> block_;
  Index used_bytes_ = 0;
};

/// Throws, naming the file, unless it is whole and follows the `present` version, whose weights these are.
template <Eager B>
Delta read_delta(const std::filesystem::path& path, const VersionStamp& present, const Dict<AnyTensor<B>>& weights,
                 RowBuffer& buffer, const RowOverlays* overlays = nullptr) {
  const auto edit = [&](Index weight) {
    const AnyTensor<B>& table = weights.values()[weight];
    return IdTableEditor::copying(transfer(table, Cpu{}), overlay_of(overlays, ref_of(table)));
  };
  return in_file(path, [&] { return DeltaReader(path, types_of(weights), edit).read(present, buffer); });
}

}  // namespace jagrec::detail
