#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <utility>

#include "jagrec/cpu/pooling/bag_run.hpp"
#include "jagrec/cpu/pooling/long_bags.hpp"
#include "jagrec/cpu/simd/sets.hpp"

#define JAGREC_KERNELS "jagrec/cpu/pooling/pool_bags.inc"
#include "jagrec/cpu/simd/for_each_set.inc"

namespace jagrec::detail {

/// The kernels with the widest vectors that `set` allows and the rows can use.
inline PoolKernels select_pool_kernels(InstructionSet set, DataType format, Index width, bool weighted) {
  if (set == InstructionSet::avx512 && width <= 8) set = InstructionSet::avx2;
  return JAGREC_KERNEL_FOR(set, kernels_for)(format, weighted);
}

/// Pools every column of a run's bags, up to the first that is long or may be bad. Returns how many it has pooled.
inline Index pool_short_bags(const PoolKernels& kernels, const BagRun& run) {
  const Index width = run.table.width;
  const BlockKernel& widest = kernels.widest_within(width);
  if (widest.columns >= width) return widest.pool(run, 0);

  // A few bags at a time, so that each block finds the pages and the lines that it shares with the last in cache.
  constexpr Index bags_at_a_time = 32;
  BagRun piece = run;
  for (Index done = 0; done < run.bags; done += bags_at_a_time) {
    const Index wanted = std::min(bags_at_a_time, run.bags - done);
    piece.offsets = run.offsets + done;
    piece.bags = wanted;
    if (piece.offsets[wanted] > run.offsets[run.bags]) return done;
    for (Index column = 0; column < width;) {
      const BlockKernel& block = kernels.widest_within(width - column);
      piece.out = run.out + done * run.out_stride + column;
      piece.bags = block.pool(piece, column);
      column += block.columns;
    }
    if (piece.bags < wanted) return done + piece.bags;
  }
  return run.bags;
}

/// The rest of `pool_run`, whose first `done` bags are pooled.
[[gnu::noinline]] inline bool pool_from_long_bag(const PoolKernels& kernels, BagRun run, Index done) {
  const auto skip = [&run](Index bags) {
    run.offsets += bags;
    run.out += bags * run.out_stride;
    run.bags -= bags;
  };
  for (; done < run.bags; done = pool_short_bags(kernels, run)) {
    skip(done);
    if (!pool_long_bag(kernels, run)) return false;
    if (run.bags == 1) break;
    skip(1);
  }
  return true;
}

/// Pools every column of a run. Returns false, having read nothing out of bounds, if it meets a bad id or offset.
inline bool pool_run(const PoolKernels& kernels, const BagRun& run) {
  const Index done = pool_short_bags(kernels, run);
  return done == run.bags || pool_from_long_bag(kernels, run, done);
}

}  // namespace jagrec::detail
