#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "jagrec/io/blocks.hpp"

namespace jagrec {

/// Some of a tensor's rows, or for a matrix some columns of those.
struct TensorShard {
  AnyTensor<Cpu> tensor{};
  Index first_row = 0;
  Index first_column = 0;
};

/// The smallest tensor that holds all the shards, which may come in any order. Throws, naming it `name`, if they leave
/// a gap, overlap, or differ in type. It cannot tell that the last rows or columns are missing.
inline AnyTensor<Cpu> merge_shards(const std::string& name, const std::vector<TensorShard>& shards) {
  if (shards.empty()) detail::fail(name, "expected at least one shard, got none");
  TensorType whole = shards.front().tensor.type();
  const auto extend = [&](int axis, Index first, const Shape& shape) {
    constexpr Index furthest = Index{1} << 56;
    if (first < 0 || first > furthest) detail::fail(name, "expected a shard within a tensor, got one at ", first);
    if (axis >= whole.shape.rank() || (axis == 1 && whole.shape.rank() > 2)) return;
    try {
      whole.shape = whole.shape.with_size(axis, std::max(whole.shape[axis], first + shape[axis]));
    } catch (const Error& error) {
      detail::fail(error.kind(), name, error.what());
    }
  };
  for (const auto& [tensor, first_row, first_column] : shards) {
    if (!tensor.type().present() || tensor.is_deferred() || tensor.rank() != whole.shape.rank()) {
      detail::fail(name, "expected shards with elements and of one rank, got ", whole, " and ", tensor.type());
    }
    extend(0, first_row, tensor.shape());
    extend(1, first_column, tensor.shape());
  }

  detail::BlockSet blocks;
  for (const auto& [tensor, first_row, first_column] : shards) {
    blocks.add({{name, whole.shape, first_row, first_column}, tensor.contiguous()});
  }
  const detail::BlockPlace all{name, whole.shape};
  blocks.expect(all, whole);
  const auto is_whole = [&](const TensorShard& shard) { return shard.tensor.type() == whole; };
  if (const auto found = std::ranges::find_if(shards, is_whole); found != shards.end()) return found->tensor;
  auto merged = AnyTensor<Cpu>::empty(whole);
  blocks.read(all, merged, detail::rows_of(whole.shape));
  if (const detail::WeightInfo* const table = detail::table_info_of(shards.front().tensor)) {
    detail::mark_as_table(merged, table->format(), table->width());  // So that its rows are written for TorchRec.
  }
  return merged;
}

}  // namespace jagrec
