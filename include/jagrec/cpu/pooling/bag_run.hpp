#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

#include "jagrec/core/dtype.hpp"
#include "jagrec/core/host_memory.hpp"

namespace jagrec::detail {

/// Consecutive bags of one feature, and where their pooled rows go: all that a pooling kernel is given.
struct BagRun {
  const float* table;
  Index rows;
  Index width;
  const Index* ids;  // Those of the whole batch, as are the weights.
  const float* weights;
  Index weight_stride;   // 0 if unweighted: multiplying by a constant 1 is exact, and as fast as adding.
  const Index* offsets;  // `bags` + 1 of them. The first and the last are known to lie within the ids, in order.
  Index bags;
  float* out;
  Index out_stride;
  Index lookahead;  // How many ids ahead to prefetch rows; 0 for none.
  bool mean;
  bool stream;  // Write around the cache. The rows of `out` are then whole cache lines.
};

/// Pools a run. Returns false, having read nothing out of bounds, if it meets a bad id or offset.
using PoolKernel = bool (*)(const BagRun&);

/// Asks for a line in L2 and not L1, which allows more misses in flight: 20% on //benchmarks:lookup's mlperf.
[[gnu::always_inline]] inline void prefetch_line(std::uintptr_t address) {
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);  // NOLINT(performance-no-int-to-ptr)
}

/// Asks for `Floats` of a row, and for the line beyond them if rows do not start on one. The id need not be valid, so
/// the address is computed as an integer.
template <Index Floats>
[[gnu::always_inline]] inline void prefetch_row(const float* table, Index id, Index width) {
  const std::uintptr_t row =
      std::bit_cast<std::uintptr_t>(table) + static_cast<std::uintptr_t>(id) * width * sizeof(float);
#pragma GCC unroll 8
  for (Index at = 0; at < Floats; at += floats_per_line) prefetch_line(row + at * sizeof(float));
  if (width % floats_per_line != 0) prefetch_line(row + (std::min(width, Floats) - 1) * sizeof(float));
}

}  // namespace jagrec::detail
