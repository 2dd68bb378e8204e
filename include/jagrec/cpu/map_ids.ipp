#pragma once

#include <algorithm>
#include <span>

#include "jagrec/cpu/jagged_view.hpp"
#include "jagrec/formats/id_finder.hpp"
#include "jagrec/ops/map_ids.hpp"

namespace jagrec::detail {

/// Maps the values [begin, end) of a batch whose keys start at `starts`.
template <IdType Id>
void map_id_range(const MapIdsOp& op, const KernelCall& call, std::span<const IdTableView> tables,
                  std::span<const Index> starts, Index begin, Index end) {
  const Id* const ids = call.operands[JaggedSlot::values].data<const Id>();
  Id* const rows = call.outputs[0].data<Id>();
  const auto for_each_key = [&](const auto& visit) {
    for (Index key = std::ranges::upper_bound(starts, begin) - starts.begin() - 1; starts[key] < end; ++key) {
      const Index first = std::max(starts[key], begin);
      visit(op.map_of(key), first, std::min(starts[key + 1], end) - first);
    }
  };

  IdFinder<Id> finder(ids + begin, rows + begin);
  for_each_key([&](Index map, Index /*first*/, Index count) {
    if (map == MapIdsOp::no_map) return finder.pass(count);
    finder.find(tables[map], count);
  });
  if (!finder.finish()) return;

  for_each_key([&](Index map, Index first, Index count) {
    if (map == MapIdsOp::no_map) return;
    const auto unknown_row = static_cast<Id>(unknown_row_of(op.maps()[map]));
    Index unknown = 0;
    for (Id& row : std::span(rows + first, count)) {
      unknown += row == no_row ? 1 : 0;
      row = row == no_row ? unknown_row : row;
    }
    if (unknown > 0)
      __atomic_fetch_add(call.operands[op.counter_operand(map)].data<Index>(), unknown, __ATOMIC_RELAXED);
  });
}

JAGREC_INLINE void kernel(const MapIdsOp& op, const Cpu& cpu, const KernelCall& call) {
  const JaggedView batch(op.module, call.operands, op.keys().size(), call.scratch);
  // Only where each key starts matters here. Whatever reads the bags checks those.
  const std::span<Index> starts = call.scratch.take<Index>(batch.key_count() + 1);
  for (Index key = 0; key <= batch.key_count(); ++key) starts[key] = batch.first_value(key);
  if (starts.front() != 0 || starts.back() != batch.value_count() || !std::ranges::is_sorted(starts)) batch.check();

  const std::span<IdTableView> tables = call.scratch.take<IdTableView>(std::ssize(op.maps()));
  for (Index map = 0; map < std::ssize(tables); ++map) {
    const TensorRef& table = call.operands[op.table_operand(map)];
    tables[map] = IdTableView(table, overlay_of(call.overlays, table));
  }
  constexpr Index ids_per_task = 2048;
  cpu.parallel_for(batch.value_count(), ids_per_task, [&](Index begin, Index end, int /*worker*/) {
    with_id_type(batch.values().dtype,
                 [&]<class Id>(Id /*tag*/) { map_id_range<Id>(op, call, tables, starts, begin, end); });
  });
}

}  // namespace jagrec::detail
