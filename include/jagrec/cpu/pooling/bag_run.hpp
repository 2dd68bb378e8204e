#pragma once

#include "jagrec/core/dtype.hpp"

namespace jagrec::detail {

/// Consecutive bags of one feature, and where their pooled rows go: all that a pooling kernel is given.
struct BagRun {
  const float* table;
  Index rows;
  Index width;
  const Index* ids;  // Those of the whole batch, as are the weights.
  const float* weights;
  Index weight_stride;  // 0 if unweighted: multiplying by a constant 1 is exact, and as fast as adding.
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

}  // namespace jagrec::detail
