#pragma once

#include <algorithm>
#include <utility>

#include "jagrec/cuda/bags.cuh"
#include "jagrec/cuda/rows.cuh"
#include "jagrec/ops/search.hpp"
#include "jagrec/ops/top_items.hpp"

namespace jagrec::detail {
namespace device {

/// Writes the best `kept` keys of each of `lines`, which are `length` long, to lines of `to` that are `stride` long.
inline void keep_best(const Cuda& cuda, const Index* keys, Index lines, Index length, Index kept, Index* positions,
                      Index* to, Index stride) {
  for_each(
      cuda, lines,
      TopOfLine{Lines({lines, length}, 1), Lines({lines, kept}, 1), /*largest=*/true, DType::int64, keys, positions});
  for_each(cuda, lines * kept,
           [=] __device__(Index i) { to[i / kept * stride + i % kept] = keys[i / kept * length + positions[i]]; });
}

}  // namespace device

/// Each query has several lines of keys. A line holds its best so far, and then the keys of its next `span` rows.
inline void kernel(const TopItems& op, const Cuda& cuda, const KernelCall& call) {
  if (call.outputs[0].bytes() == 0) return;
  const Index queries = call.operands[0].shape[0];
  const Index width = call.operands[0].shape[1];
  const auto* const vectors = call.operands[0].data<const float>();
  const device::Table table =
      device::table_of(call.operands[1].address, call.operands[1].shape[0], width, op.data_type);
  const TensorRef& ids = call.operands[2];
  const void* const excluded = ids.address;
  const DType id_type = ids.dtype;
  const BagRanges bags =
      ids.present() ? BagRanges::checked(cuda, op.name, call.operands[3], ids.shape[0]) : BagRanges{};

  constexpr Index most_keys = Index{1} << 23;
  const Index k = op.k;
  const Index kept = within(table.rows, 1, k);
  const Index span = std::max<Index>(kept, 256);
  const Index length = kept + span;
  const Index parts = within(most_keys / length / queries, 1, table.rows / span + 1);
  const Index lines = queries * parts;
  Index* keys = call.scratch.take<Index>(lines * length, cuda);
  Index* spare = call.scratch.take<Index>(lines * length, cuda);
  Index* const positions = call.scratch.take<Index>(lines * kept, cuda);
  for (Index first = 0; first == 0 || first < table.rows; first += parts * span) {
    device::for_each(cuda, lines * length, [=] __device__(Index i) {
      const Index line = i / length;
      const Index row = first + line % parts * span + i % length - kept;
      if (i % length < kept && first > 0) return;
      keys[i] = RankKey::none;
      if (i % length < kept || row >= table.rows) return;
      float score = 0;
      for (Index column = 0; column < width; ++column)
        score = fmaf(vectors[line / parts * width + column], device::NumberReader(table, column).load(row), score);
      keys[i] = RankKey::of(score, row);
    });
    device::for_each(cuda, bags.rows, [=] __device__(Index i) {
      const Index id = load_integer(excluded, i, id_type);
      if (id < first || id - first >= parts * span) return;
      Index* const key = keys + (bags.bag_of(i) * parts + (id - first) / span) * length + kept + (id - first) % span;
      atomicExch(reinterpret_cast<device::Word*>(key), static_cast<device::Word>(RankKey::none));  // Ids may repeat.
    });
    const bool is_last = first + parts * span >= table.rows;
    device::keep_best(cuda, keys, lines, length, kept, positions, spare, is_last ? kept : length);
    std::swap(keys, spare);
  }

  device::keep_best(cuda, keys, queries, parts * kept, kept, positions, spare, kept);
  auto* const scores = call.outputs[0].data<float>();
  auto* const rows = call.outputs[1].data<Index>();
  device::for_each(cuda, queries * k, [=] __device__(Index i) {
    const Index key = i % k < kept ? spare[i / k * kept + i % k] : RankKey::none;
    scores[i] = RankKey::score(key);
    rows[i] = RankKey::row(key);
  });
}

}  // namespace jagrec::detail
