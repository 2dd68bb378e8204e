#pragma once

#include <cstdint>
#include <span>

#include "jagrec/core/offsets.hpp"
#include "jagrec/core/table_format.hpp"
#include "jagrec/cpu/pooling/prefetching.hpp"

// All that the pooling kernels are given.
namespace jagrec::detail {

/// What the bags of one kernel call share.
struct BagKind {
  DataType format;
  Index width;
  Index row_bytes;
  bool mean;
  bool stream;  // Write around the cache. The rows of the output are then whole cache lines.
  Prefetching prefetching;
};

/// Where some consecutive bags' pooled rows go.
struct PooledRows {
  float* first;
  Index stride;
  Index count;
};

/// Bags whose rows, of any tables, have been found and checked. So a kernel has few instructions for each row, and the
/// processor has more rows in flight.
struct ListedBags {
  BagKind kind;
  /// Addresses. `lookahead` more follow the last bag's, and are only prefetched.
  const std::uintptr_t* rows;
  /// One for each row, or null if every weight is 1.
  const float* weights;
  /// Where each bag's rows end, or null if each has one.
  const Index* ends;
  std::span<const PooledRows> outputs;
};

/// Consecutive bags of one feature, as the batch has them.
struct FeatureBags {
  /// A kernel loads whole vectors, which would run past the end of the table for the rows from `rows_in_place` on.
  std::uintptr_t table;
  Index rows_in_place;
  Index rows;
  Integers ids;
  const float* weights;
  /// One more than there are bags, or null if each id is a bag. The first is `begin` and the last `end`, which lie in
  /// order within the ids. The others have not been checked.
  Integers offsets;
  Index begin;
  Index end;
  PooledRows out;

  [[gnu::always_inline]] Index end_of(Index bag) const {
    return offsets.is_null() ? begin + bag + 1 : offsets[bag + 1];
  }

  /// Leaves out the first so many bags.
  [[gnu::always_inline]] void skip(Index count) {
    begin = end_of(count - 1);
    if (!offsets.is_null()) offsets = offsets + count;
    out.count -= count;
    if (out.count > 0) out.first += count * out.stride;
  }
};

/// Pools a block of `columns`, from a given one on. The last vector of a block may reach past the row.
struct BlockKernel {
  void (*pool)(const ListedBags& bags, Index column);
  Index columns;
};

/// The kernels of one instruction set and kind of bag.
struct PoolKernels {
  const BlockKernel* blocks;  // From the widest down to one vector.
  Index lanes;
  /// For bags without `ends`. Null for most kinds.
  const BlockKernel* one_hot_blocks;
  /// Null for most kinds. It pools without a list, up to the first bag that is long or has a bad id or offset, and
  /// returns how many bags that was.
  Index (*pool_in_place)(const BagKind& kind, const FeatureBags& bags);

  void pool(const ListedBags& bags) const {
    for (Index column = 0; column < bags.kind.width;) {
      // The widest whose every vector has some of the columns that are left.
      const BlockKernel* block = bags.ends != nullptr ? blocks : one_hot_blocks;
      while (block->columns - lanes >= bags.kind.width - column) ++block;
      block->pool(bags, column);
      column += block->columns;
    }
  }
};

}  // namespace jagrec::detail
