#pragma once

#include <vector>

#include "jagrec/cuda/batch.cuh"
#include "jagrec/ops/map_ids.hpp"

namespace jagrec::detail {
namespace device {

struct KeyMap {
  const IdBucket* table;  // Null if the key's ids pass unchanged.
  Index table_rows;
  Index unknown_row;
  Word* unknown_count;
};

}  // namespace device

inline void kernel(const MapIdsOp& op, const Cuda& cuda, const KernelCall& call) {
  const device::Batch batch =
      device::read_batch_with_room(cuda, call.scratch, op.module, call.operands, op.keys().size());
  std::vector<device::KeyMap> listed(op.keys().size());
  for (Index key = 0; key < op.keys().size(); ++key) {
    const Index map = op.map_of(key);
    if (map == MapIdsOp::no_map) continue;
    const TensorRef& table = call.operands[op.table_operand(map)];
    listed[key] = {table.data<const IdBucket>(), table.shape[0], unknown_row_of(op.maps()[map]),
                   call.operands[op.counter_operand(map)].data<device::Word>()};
  }
  const device::List<device::KeyMap> maps = device::upload(cuda, call.scratch, listed);
  void* const rows = call.outputs[0].address;
  device::for_each(cuda, maps.size > 0 ? batch.value_count : 0, [=] __device__(Index i) {
    const device::KeyMap& map = maps[batch.key_of_value(i)];
    Index row = batch.id(i);
    if (map.table != nullptr && batch.is_in_use(i)) {
      row = find_id(map.table, map.table_rows, row);
      if (row == no_row) {
        row = map.unknown_row;
        atomicAdd(map.unknown_count, device::Word{1});
      }
    }
    store_bits(rows, i, size_of(batch.dtype), row);
  });
}

}  // namespace jagrec::detail
