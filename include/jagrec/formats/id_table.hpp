#pragma once

#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "jagrec/core/one_block.hpp"
#include "jagrec/core/random.hpp"
#include "jagrec/core/tensor.hpp"

// A hash table from 64-bit ids to rows, held in a tensor of int64[1 + buckets, 8] so that it is saved, moved and
// checkpointed like any weight. It is a cuckoo table: an id is in one of two buckets, so no choice of ids can make a
// search longer than that. Zeros are an empty table. Files hold this layout and this hash, so neither may change.
namespace jagrec::detail {

/// What an id that a table lacks has for a row.
inline constexpr Index no_row = -1;

/// So that a row fits an int32.
inline constexpr Index most_mapped_rows = Index{1} << 31;

struct IdAndRow {
  Index id;
  Index row;
};

/// One row of the tensor, and one cache line.
struct IdBucket {
  static constexpr int slots = 5;

  // NOLINTBEGIN(modernize-avoid-c-arrays): a GPU reads them too.
  Index ids[slots];
  std::uint32_t rows_plus_1[slots];  // 0 in an empty slot.
  // NOLINTEND(modernize-avoid-c-arrays)
  /// How many ids have this for their first bucket, and are in their second.
  std::uint32_t spilled;

  /// Without a branch, since which slot has the id cannot be predicted.
  constexpr Index row_of(Index id) const {
    const auto in = [&](int slot) { return rows_plus_1[slot] & -static_cast<std::uint32_t>(ids[slot] == id); };
    return Index{in(0) | in(1) | in(2) | in(3) | in(4)} - 1;
  }
};

static_assert(sizeof(IdBucket) == 64);

/// The tensor's first row is no bucket. These are the columns that it uses.
struct IdTableHeader {
  static constexpr int seed = 0;
  static constexpr int id_count = 1;
  /// A hash of every change so far, by which a trainer notices those that it did not make.
  static constexpr int fingerprint = 2;
};

/// With 3 ids a bucket, which is 21.3 bytes an id, few ids spill.
inline constexpr Index ids_per_bucket = 3;

inline TensorType id_table_type(Index rows) { return {DType::int64, {2 + rows / ids_per_bucket, 8}}; }

/// How many ids a table has room for.
constexpr Index room_in(Index tensor_rows) { return ids_per_bucket * (tensor_rows - 1); }

inline bool is_id_table_type(const TensorType& type) {
  const Shape& shape = type.shape;
  return type.dtype == DType::int64 && shape.rank() == 2 && shape[0] >= 2 && shape[1] == 8;
}

/// Says which rows of the tensor are an id's two buckets.
class IdHash {
 public:
  constexpr IdHash() = default;
  constexpr IdHash(Index seed, Index tensor_rows) : seed_(seed), buckets_(tensor_rows - 1) {}

  constexpr Index first(Index id) const { return bucket_at(bits(id) >> 32U); }
  constexpr Index second(Index id) const { return bucket_at(bits(id) & 0xFFFFFFFFU); }

 private:
  constexpr std::uint64_t bits(Index id) const { return RandomStream::mix(static_cast<std::uint64_t>(id) ^ seed_); }
  constexpr Index bucket_at(std::uint64_t fraction) const { return 1 + static_cast<Index>(fraction * buckets_ >> 32U); }

  std::uint64_t seed_ = 0;
  std::uint64_t buckets_ = 0;
};

/// An id's row, or `no_row`. For many ids on the CPU, IdFinder is faster.
constexpr Index find_id(const IdBucket* table, Index tensor_rows, Index id) {
  const IdHash hash(table[0].ids[IdTableHeader::seed], tensor_rows);
  const IdBucket& first = table[hash.first(id)];
  const Index row = first.row_of(id);
  return row != no_row || first.spilled == 0 ? row : table[hash.second(id)].row_of(id);
}

/// The rows of a table on the host.
inline std::span<IdBucket> buckets_of(const TensorRef& table) {
  return {table.data<IdBucket>(), static_cast<std::size_t>(table.shape[0])};
}

/// Moves the id tables that are too small for huge pages into a block that is not. That takes a third off the time
/// to map `serve32`.
inline void pack_id_tables(std::vector<AnyTensor<Cpu>>& tensors, FunctionRef<bool(Index)> is_id_table) {
  std::vector<AnyTensor<Cpu>*> small;
  for (Index i = 0; i < std::ssize(tensors); ++i) {
    const bool is_small = tensors[i].type().bytes() < 4 * static_cast<Index>(huge_page_bytes);
    if (is_small && is_id_table(i) && state_of(tensors[i]).storage == Storage::allocated) small.push_back(&tensors[i]);
  }
  if (small.size() > 1) move_into_one_block(small);
}

template <class Visit>
void for_each_id(const IdBucket& bucket, const Visit& visit) {
  for (int slot = 0; slot < IdBucket::slots; ++slot) {
    if (bucket.rows_plus_1[slot] != 0) visit(IdAndRow{bucket.ids[slot], Index{bucket.rows_plus_1[slot]} - 1});
  }
}

}  // namespace jagrec::detail
