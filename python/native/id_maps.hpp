#pragma once

// A model's maps from raw ids to rows. jagrec/_native.pyi has the contracts.

#include <string>

#include "jagrec/formats/id_table_editor.hpp"
#include "jagrec/graph/exported.hpp"
#include "jagrec/ops/map_ids.hpp"
#include "values.hpp"

namespace jagrec::python {

using Indices = nb::ndarray<const Index, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

inline nb::tuple id_table_shape(Index row_count) {
  const Shape shape = detail::id_table_type(row_count).shape;
  return nb::make_tuple(shape[0], shape[1]);
}

inline nb::object make_id_table(Index row_count, const Indices& ids, const Indices& rows) {
  if (ids.size() != rows.size()) detail::fail("id table", "expected ", ids.size(), " rows, got ", rows.size());
  const Tensor<Index> table = [&] {
    const nb::gil_scoped_release released;
    return detail::make_id_table(row_count, {ids.data(), ids.size()}, {rows.data(), rows.size()});
  }();
  return to_numpy(table);
}

inline nb::list describe_id_maps(const Exported<>& model) {
  using Op = detail::MapIdsOp;
  nb::list described;
  for (const Node& node : model.graph().nodes()) {
    if (node.op != Op::name) continue;
    const auto attributes = detail::from_attribute<Op::Attributes>(node.attributes);
    for (Index position = 0; const IdMapConfig& map : attributes.maps) {
      const ValueId operand = node.operands[Op::table_operand(position++)];
      if (operand >= model.parameters().size()) continue;
      const std::string& path = model.parameters().keys()[operand];
      const Tensor<Index> table(model.parameters().values()[operand]);
      const Index ids = detail::buckets_of(detail::ref_of(table)).front().ids[detail::IdTableHeader::id_count];
      described.append(nb::make_tuple(path, map.feature_names, ids, map.num_embeddings,
                                      detail::text(map.policy.unknown_ids), table.type().bytes()));
    }
  }
  return described;
}

}  // namespace jagrec::python
