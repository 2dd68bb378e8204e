#pragma once

#include <algorithm>

#include "jagrec/core/instruction_set.hpp"
#include "jagrec/cpu/pooling/avx2.hpp"
#include "jagrec/cpu/pooling/avx512.hpp"
#include "jagrec/cpu/pooling/neon.hpp"
#include "jagrec/cpu/pooling/portable.hpp"

namespace jagrec::detail {
namespace {

/// The kernels with the widest vectors that `set` allows and the rows can use.
inline PoolKernels select_pool_kernels([[maybe_unused]] InstructionSet set, DataType format,
                                       [[maybe_unused]] Index width, bool weighted) {
#if defined(__x86_64__)
  if (set == InstructionSet::avx512 && width > avx2::Lanes::count) return avx512::kernels_for(format, weighted);
  if (set >= InstructionSet::avx2) return avx2::kernels_for(format, weighted);
#elif defined(__aarch64__)
  if (set == InstructionSet::neon) return neon::kernels_for(format, weighted);
#endif
  return portable::kernels_for(format, weighted);
}

}  // namespace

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

/// Orders a thread's streaming stores before its later ones.
inline void finish_streaming() {
#if defined(__x86_64__)
  _mm_sfence();
#endif
}

}  // namespace jagrec::detail
