#pragma once

#include <algorithm>
#include <cstddef>
#include <span>

#include "jagrec/core/offsets.hpp"
#include "jagrec/cpu/pooling/bag_run.hpp"
#include "jagrec/formats/row_overlay.hpp"
#include "jagrec/graph/feature_placement.hpp"
#include "jagrec/graph/kernel_call.hpp"

// What is done to a run before a kernel sees it, so that the kernels need not.
namespace jagrec::detail {

/// Copies the rows that a kernel with vectors of `lanes` would read past the end of the table for.
inline void pad_last_rows(TableRows& table, Index lanes, Scratch& scratch) {
  const Index stride = table.row_bytes;
  const Index rest = table.width % lanes;
  const Index overrun = rest == 0 ? 0 : number_bytes(table.format, table.width + lanes - rest) - stride;
  if (overrun <= 0) return;

  const Index copied = std::min(table.rows, (overrun + stride - 1) / stride);
  std::byte* const copy = scratch.take<std::byte>(copied * stride + overrun).data();
  table.rows_in_place -= copied;
  table.padded_rest = copy;
  std::fill_n(std::copy_n(table.first + table.rows_in_place * stride, copied * stride, copy), overrun, std::byte{});
}

/// If a run has bad ids, points it at a copy to which a lenient policy has been applied. Returns how many there were.
/// Its offsets must have been checked.
inline Index repair_ids(BagRun& run, BadIds policy, Scratch& scratch) {
  const Index rows = run.table.rows;
  const Index count = run.offsets[run.bags] - run.offsets[0];
  const Index bad =
      std::ranges::count_if(std::span(run.ids + run.offsets[0], count), [rows](Index id) { return !is_row(id, rows); });
  if (bad == 0) return 0;

  Index* const ids = scratch.take<Index>(count).data();
  float* const weights = scratch.take<float>(count).data();
  Index* const offsets = scratch.take<Index>(run.bags + 1).data();
  Index kept = offsets[0] = 0;
  for (Index bag = 0; bag < run.bags; ++bag) {
    for (Index i = run.offsets[bag]; i < run.offsets[bag + 1]; ++i) {
      const bool is_good = is_row(run.ids[i], rows);
      if (!is_good && policy == BadIds::skip) continue;
      ids[kept] = is_good ? run.ids[i] : 0;
      weights[kept++] = run.weights[i * run.weight_stride];
    }
    offsets[bag + 1] = kept;
  }
  run.ids = ids;
  run.weights = weights;
  run.offsets = offsets;
  return bad;
}

/// Points a run at a copy of its ids in which the overlay's rows follow the table's. The overlay has the last rows too,
/// in place of `pad_last_rows`.
inline void read_through_overlay(BagRun& run, const RowOverlay& overlay, Scratch& scratch) {
  constexpr Index lookahead = 32;
  TableRows& table = run.table;
  const Index first = run.offsets[0];
  const Index count = run.offsets[run.bags] - first;
  const Index* const given = run.ids + first;
  Index* const ids = scratch.take<Index>(count).data();
  const auto* const values = ref_of(overlay.values).data<const std::byte>();
  for (Index i = 0; i < std::min(lookahead, count); ++i) overlay.places.prefetch(given[i]);
  Index found = 0;
  for (Index i = 0; i < count; ++i) {
    if (i + lookahead < count) overlay.places.prefetch(given[i + lookahead]);
    const Index place = overlay.places.find(given[i]);
    ids[i] = place != no_row ? table.rows + place : is_row(given[i], table.rows) ? given[i] : no_row;
    if (place != no_row && found++ < lookahead)
      prefetch_range(row_address(values, table.row_bytes, place), table.row_bytes, false);
  }
  if (found == 0) return;

  Index* const offsets = scratch.take<Index>(run.bags + 1).data();
  copy_shifted(run.offsets, run.bags + 1, -first, offsets);
  run.ids = ids;
  run.offsets = offsets;
  run.weights += first * run.weight_stride;
  table.padded_rest = values;
  table.rows += overlay.values.size(0);
}

/// Prefetches the rows that a kernel's own lookahead skips. With small batches that is all of them.
[[gnu::always_inline]] inline void prefetch_first_rows(const BagRun& run) {
  if (run.lookahead == 0) return;
  const Index stop = std::min(run.offsets[0] + run.lookahead, run.offsets[run.bags]);
  for (Index i = run.offsets[0]; i < stop; ++i) {
    prefetch_range(row_address(run.table.first, run.table.row_bytes, run.ids[i]), run.table.row_bytes,
                   run.prefetch_into_l1);
  }
}

}  // namespace jagrec::detail
