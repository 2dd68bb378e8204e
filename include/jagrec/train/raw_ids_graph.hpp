#pragma once

#include <string>
#include <utility>
#include <vector>

#include "jagrec/ops/map_ids.hpp"
#include "jagrec/ops/samples.hpp"
#include "jagrec/passes/rewrite.hpp"

// The part of a model that computes what goes into its id maps.
namespace jagrec::detail {

/// A node that maps ids, and the path of each of its id tables.
struct MapCall {
  MapIdsOp op;
  std::vector<std::string> paths{};
  /// Whether its batch has strides.
  bool is_variable = false;
};

template <Eager B>
struct RawIdsGraph {
  std::vector<MapCall> calls;
  /// From the model's arguments, a list of each call's values, offsets and any strides, with a bag for each sample.
  Exported<B> exported;
};

template <Eager B>
RawIdsGraph<B> raw_ids_graph(const Exported<B>& model) {
  Rewrite<B> rewrite(model);
  std::vector<MapCall> calls;
  std::vector<ValueId> outputs;
  const auto is_present = [&](ValueId value) { return value != no_value && rewrite.graph().types[value].present(); };
  for (const Node& node : model.graph().nodes()) {
    if (node.op != MapIdsOp::name) continue;
    MapCall& call = calls.emplace_back(MapCall{from_attribute<MapIdsOp>(node.attributes)});
    for (Index map = 0; map < std::ssize(call.op.maps()); ++map) {
      const ValueId table = node.operands[MapIdsOp::table_operand(map)];
      call.paths.push_back(table < model.parameters().size() ? model.parameters().keys()[table] : "");
    }
    std::vector<ValueId> batch(node.operands.begin(), node.operands.begin() + JaggedSlot::count);
    batch[JaggedSlot::weights] = no_value;
    const bool is_deduplicated = is_present(batch[JaggedSlot::inverse]);
    call.is_variable = !is_deduplicated && is_present(batch[JaggedSlot::strides]);
    if (is_deduplicated) batch = rewrite.record(ExpandSamples{call.op.keys().size()}, batch);
    outputs.insert(outputs.end(), {batch[JaggedSlot::values], batch[JaggedSlot::offsets]});
    if (call.is_variable) outputs.push_back(batch[JaggedSlot::strides]);
  }
  const pytree::Spec leaf{.type = std::string(tensor_type)};
  rewrite.graph().output_spec = pytree::Spec{.type = "list", .children = std::vector(outputs.size(), leaf)};
  rewrite.graph().outputs = std::move(outputs);
  return {std::move(calls), std::move(rewrite).finish()};
}

}  // namespace jagrec::detail
