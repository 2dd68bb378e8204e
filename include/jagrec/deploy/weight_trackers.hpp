#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "jagrec/io/delta_file.hpp"
#include "jagrec/nn/quantize.hpp"

// Find what has changed in a weight by comparing it with what was last written. So they need no help from whatever
// changed it: an optimizer of ours or PyTorch's, a load, or the user's own code.
namespace jagrec::detail {

/// A tensor of a delta, with its part.
using DeltaTensors = std::vector<std::pair<std::string_view, AnyTensor<Cpu>>>;
using Bytes = std::span<const std::byte>;

/// Sees all of one weight in each pass, in pieces of whole rows.
class WeightTracker {
 public:
  virtual ~WeightTracker() = default;

  /// In a pass that writes a base: gives `write` the piece as it is stored.
  virtual void copy(Bytes piece, WriteBytes write) {
    remember(piece);
    write(piece.data(), std::ssize(piece));
  }

  /// In a pass over what a folder already has.
  virtual void remember(Bytes stored_piece) = 0;
  /// In a pass that writes a delta.
  virtual void compare(Bytes piece) = 0;
  /// For a table: says that the pass which starts has only these rows, which rise, since no other has changed.
  virtual void expect_only(std::span<const Index> /*rows*/) {}
  /// Ends any pass, and gives what `compare` has found.
  virtual DeltaTensors finish() = 0;

 protected:
  static AnyTensor<Cpu> tensor_of(const TensorType& type, std::vector<std::byte> bytes) {
    const auto owner = std::make_shared<std::vector<std::byte>>(std::move(bytes));
    return {{.type = type, .address = owner->data(), .owner = owner}, {}};
  }
};

/// For a weight that a delta has all or none of.
class WholeTracker : public WeightTracker {
 public:
  explicit WholeTracker(const TensorType& type) : type_(type) {}

  void remember(Bytes piece) override { sum_.add(piece.data(), std::ssize(piece)); }

  void compare(Bytes piece) override {
    remember(piece);
    bytes_.insert(bytes_.end(), piece.begin(), piece.end());
  }

  DeltaTensors finish() override {
    const std::uint64_t before = std::exchange(hash_, std::exchange(sum_, {}).digest());
    std::vector<std::byte> bytes = std::exchange(bytes_, {});
    if (bytes.empty() || hash_ == before) return {};
    return {{DeltaPart::whole, tensor_of(type_, std::move(bytes))}};
  }

 private:
  TensorType type_;
  std::uint64_t hash_ = 0;
  Checksum sum_;
  std::vector<std::byte> bytes_;
};

/// For an embedding table. It keeps a hash of 8 bytes for each row, and converts only the rows that have changed.
class RowTracker : public WeightTracker {
 public:
  /// `table` is as the pieces have it.
  RowTracker(EmbeddingBagConfig table, DataType stored_format)
      : table_(std::move(table)),
        stored_format_(stored_format),
        hashes_(table_.num_embeddings),
        numbers_(table_.embedding_dim),
        converted_(row_bytes(stored_format, table_.embedding_dim)) {}

  void copy(Bytes piece, WriteBytes write) override {
    for_each_row(piece, table_.data_type, [&](Bytes row) {
      hashes_[next_row_] = hash_of(row);
      if (!converts()) return;
      append(as_stored(row));
      if (std::ssize(values_) >= piece_bytes) flush(write);
    });
    converts() ? flush(write) : write(piece.data(), std::ssize(piece));
  }

  void remember(Bytes stored_piece) override {
    for_each_row(stored_piece, stored_format_, [&](Bytes row) { hashes_[next_row_] = hash_of(row); });
    must_convert_to_compare_ = converts();
  }

  void compare(Bytes piece) override {
    for_each_row(piece, table_.data_type, [&](Bytes row) {
      const std::uint64_t before = std::exchange(hashes_[next_row_], hash_of(row));
      if (before == (must_convert_to_compare_ ? hash_of(as_stored(row)) : hashes_[next_row_])) return;
      rows_.push_back(next_row_);
      append(as_stored(row));
    });
    if (next_row_ == table_.num_embeddings) must_convert_to_compare_ = false;
  }

  void expect_only(std::span<const Index> rows) override { listed_rows_ = rows; }

  DeltaTensors finish() override {
    next_row_ = 0;
    listed_rows_ = {};
    if (rows_.empty()) return {};
    const TensorType type = storage_type(stored_format_, std::ssize(rows_), table_.embedding_dim);
    const Tensor<Index> rows(std::exchange(rows_, {}));
    const AnyTensor<Cpu> values = tensor_of(type, std::exchange(values_, {}));
    if (rows.numel() == table_.num_embeddings) return {{DeltaPart::whole, values}};
    return {{DeltaPart::rows, rows}, {DeltaPart::values, values}};
  }

 private:
  static std::uint64_t hash_of(Bytes row) { return hash_bytes(row.data(), std::ssize(row)); }

  bool converts() const { return stored_format_ != table_.data_type; }
  void append(Bytes row) { values_.insert(values_.end(), row.begin(), row.end()); }

  void flush(WriteBytes write) {
    write(values_.data(), std::ssize(values_));
    values_.clear();
  }

  template <class Visit>
  void for_each_row(Bytes piece, DataType format, const Visit& visit) {
    const Index pitch = row_bytes(format, table_.embedding_dim);
    if (std::ssize(piece) % pitch != 0 || std::ssize(piece) / pitch > table_.num_embeddings - next_row_) {
      fail(table_.name, "expected pieces of whole rows, got one of ", piece.size(), " bytes");
    }
    for (; !piece.empty(); piece = piece.subspan(pitch), ++next_row_) {
      if (!listed_rows_.empty()) next_row_ = std::exchange(listed_rows_, listed_rows_.subspan(1)).front();
      visit(piece.first(pitch));
    }
  }

  Bytes as_stored(Bytes row) {
    if (!converts()) return row;
    decode_for(stored_format_, table_, next_row_, row.data(), numbers_.data());
    encode_row(stored_format_, numbers_.data(), table_.embedding_dim, converted_.data());
    return converted_;
  }

  EmbeddingBagConfig table_;
  DataType stored_format_;
  std::vector<std::uint64_t> hashes_;
  bool must_convert_to_compare_ = false;  // The hashes are of a folder's rows, which were converted.
  Index next_row_ = 0;
  std::span<const Index> listed_rows_;  // Those still to come.
  std::vector<float> numbers_;
  std::vector<std::byte> converted_;
  std::vector<Index> rows_;
  std::vector<std::byte> values_;
};

/// For an id table. It compares which id has each row, and not where the table has that id.
class IdTracker : public WeightTracker {
 public:
  explicit IdTracker(const TensorType& type) : ids_(room_in(type.shape[0])), states_(ids_.size()) {}

  void remember(Bytes piece) override {
    for_each_entry(piece, [&](IdAndRow entry) { ids_[entry.row] = entry.id; });
  }

  void compare(Bytes piece) override {
    for_each_entry(piece, [&](IdAndRow entry) {
      const bool was_used = states_[entry.row] == State::used_before;
      if (was_used && ids_[entry.row] == entry.id) return;
      if (was_used) removed_.push_back(ids_[entry.row]);
      added_.push_back(ids_[entry.row] = entry.id);
      added_rows_.push_back(entry.row);
    });
  }

  DeltaTensors finish() override {
    has_seen_header_ = false;
    for (std::size_t row = 0; row < ids_.size(); ++row) {
      if (states_[row] == State::used_before) removed_.push_back(ids_[row]);
      states_[row] = states_[row] == State::used_now ? State::used_before : State::free;
    }
    if (removed_.empty() && added_.empty()) return {};
    return {{DeltaPart::removed_ids, Tensor<Index>(std::exchange(removed_, {}))},
            {DeltaPart::added_ids, Tensor<Index>(std::exchange(added_, {}))},
            {DeltaPart::added_rows, Tensor<Index>(std::exchange(added_rows_, {}))}};
  }

 private:
  enum class State : std::uint8_t { free, used_before, used_now };

  template <class Visit>
  void for_each_entry(Bytes piece, const Visit& visit) {
    if (piece.size() % sizeof(IdBucket) != 0) fail("id table", "expected whole rows, got ", piece.size(), " bytes");
    for (; !piece.empty(); piece = piece.subspan(sizeof(IdBucket))) {
      if (!std::exchange(has_seen_header_, true)) continue;
      for_each_id(load_unaligned<IdBucket>(piece.data()), [&](IdAndRow entry) {
        if (entry.row >= std::ssize(ids_) || states_[entry.row] == State::used_now) {
          fail("id table", "expected each id to have a row of its own, got ", entry.row);
        }
        visit(entry);
        states_[entry.row] = State::used_now;
      });
    }
  }

  std::vector<Index> ids_;  // For each row.
  std::vector<State> states_;
  bool has_seen_header_ = false;
  std::vector<Index> removed_;
  std::vector<Index> added_;
  std::vector<Index> added_rows_;
};

}  // namespace jagrec::detail
