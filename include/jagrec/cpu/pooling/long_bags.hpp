#pragma once

#include <algorithm>
#include <array>

#include "jagrec/core/unroll.hpp"
#include "jagrec/cpu/pooling/bag_run.hpp"
#include "jagrec/cpu/simd/portable.hpp"

// A kernel's float sums lose more the longer a bag is. So a long bag is cut into short pieces, which the kernel pools
// as if they were bags, and their sums are added up in double.
namespace jagrec::detail {

/// Short enough that a quantized bag which is only just long loses no more than in FBGEMM. A code times an fp16 scale
/// is exact, and times an fp32 one is not.
constexpr Index piece_length_of(DataType format) {
  if (format == DataType::int8_fp32_scale) return 4;
  return is_quantized(format) ? 8 : 64;
}

/// Pools one block of columns of a run's first bag, into `run.out`. Returns false for a bad id.
inline bool pool_block_in_pieces(const BlockKernel& block, const BagRun& run, Index column) {
  constexpr Index pieces_at_a_time = 16;
  const Index piece_length = piece_length_of(run.table.format);
  const Index columns = std::min(block.columns, run.table.width - column);
  const Index begin = run.offsets[0];
  const Index end = run.offsets[1];

  std::array<Index, pieces_at_a_time + 1> offsets;
  std::array<float, pieces_at_a_time * BlockKernel::most_columns> sums;
  std::array<double, BlockKernel::most_columns> totals;
  std::fill_n(totals.begin(), block.columns, 0.0);
  BagRun pieces = run;
  pieces.offsets = offsets.data();
  pieces.bags = pieces_at_a_time;
  pieces.out = sums.data();
  pieces.out_stride = block.columns;
  pieces.mean = pieces.is_one_hot = pieces.stream = false;

  for (Index first = begin; first < end; first = offsets.back()) {
    for (Index i = 0; i <= pieces_at_a_time; ++i) offsets[i] = std::min(first + i * piece_length, end);
    if (block.pool(pieces, column) < pieces_at_a_time) return false;
    for (Index i = 0; i < columns; i += portable::Lanes::count) {
      const Index lanes = std::min(portable::Lanes::count, columns - i);
      Quad sum{};
      JAGREC_UNROLL for (Index piece = 0; piece < pieces_at_a_time; ++piece) sum +=
          portable::Lanes::load_first(&sums[piece * block.columns + i], lanes);
      JAGREC_UNROLL for (Index lane = 0; lane < portable::Lanes::count; ++lane) totals[i + lane] += sum[lane];
    }
  }
  const double scale = run.mean && end > begin ? 1 / static_cast<double>(end - begin) : 1;
  for (Index i = 0; i < columns; ++i) run.out[i] = static_cast<float>(totals[i] * scale);
  return true;
}

/// Pools a run's first bag, of any length. Returns false, having read nothing out of bounds, for a bad id or offset.
[[gnu::noinline]] inline bool pool_long_bag(const PoolKernels& kernels, BagRun run) {
  if (run.offsets[1] < run.offsets[0] || run.offsets[1] > run.offsets[run.bags]) return false;
  float* const out = run.out;
  for (Index column = 0; column < run.table.width;) {
    run.out = out + column;
    const BlockKernel& block = kernels.widest_within(run.table.width - column);
    if (!pool_block_in_pieces(block, run, column)) return false;
    column += block.columns;
  }
  return true;
}

}  // namespace jagrec::detail
