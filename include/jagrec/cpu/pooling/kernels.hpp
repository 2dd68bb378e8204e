#pragma once

#include <algorithm>
#include <array>
#include <utility>

#include "jagrec/cpu/pooling/bag_run.hpp"
#include "jagrec/cpu/simd/sets.hpp"

#define JAGREC_KERNELS "jagrec/cpu/pooling/pool_bags.inc"
#include "jagrec/cpu/simd/for_each_set.inc"

namespace jagrec::detail {

/// The kernels with the widest vectors that `set` allows and the rows can use.
inline PoolKernels select_pool_kernels(InstructionSet set, DataType format, Index width, bool weighted) {
  if (set == InstructionSet::avx512 && width <= 8) set = InstructionSet::avx2;
  return JAGREC_KERNEL_FOR(set, kernels_for)(format, weighted);
}

/// Pools every column of a run. Returns false, having read nothing out of bounds, if it meets a bad id or offset.
inline bool pool_run(const PoolKernels& kernels, const BagRun& run) {
  const Index width = run.table.width;
  const BlockKernel& widest = kernels.widest_within(width);
  if (widest.columns >= width) return widest.pool(run, 0);

  // A few bags at a time, so that each block finds the pages and the lines that it shares with the last in cache.
  constexpr Index bags_at_a_time = 32;
  BagRun piece = run;
  for (Index done = 0; done < run.bags; done += bags_at_a_time) {
    piece.offsets = run.offsets + done;
    piece.out = run.out + done * run.out_stride;
    piece.bags = std::min(bags_at_a_time, run.bags - done);
    if (piece.offsets[piece.bags] > run.offsets[run.bags]) return false;
    for (Index column = 0; column < width;) {
      const BlockKernel& block = kernels.widest_within(width - column);
      if (!block.pool(piece, column)) return false;
      column += block.columns;
    }
  }
  return true;
}

}  // namespace jagrec::detail
