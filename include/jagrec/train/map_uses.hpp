#pragma once

#include <algorithm>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "jagrec/ops/any_lookup.hpp"
#include "jagrec/ops/input_rules.hpp"
#include "jagrec/ops/map_ids.hpp"
#include "jagrec/ops/samples.hpp"
#include "jagrec/passes/rewrite.hpp"

// What a graph does with its id maps: which ids go into each, and which tables' rows come out.
namespace jagrec::detail {

/// Under the value of each id table: the tables that are looked up by its rows, under their weights' values.
using MappedTables = std::map<ValueId, std::map<ValueId, EmbeddingBagConfig>>;

/// Follows each map's rows, key by key, through whatever moves ids.
[[gnu::cold]] inline MappedTables find_mapped_tables(const Graph& graph) {
  // For the values of a batch, each key's id table, or no_value. A tensor that was cut from a batch has one key.
  std::vector<std::vector<ValueId>> sources(graph.types().size());
  const auto source_of = [&](ValueId values, Index key) {
    return key < std::ssize(sources[values]) ? sources[values][key] : no_value;
  };
  MappedTables tables;
  for (const Node& node : graph.nodes()) {
    if (node.operands.empty() || node.operands[0] == no_value || node.outputs.empty()) continue;
    std::vector<ValueId>& result = sources[node.outputs[0]];
    if (node.op == MapIdsOp::name) {
      const auto op = from_attribute<MapIdsOp>(node.attributes);
      for (Index key = 0; key < op.keys().size(); ++key) {
        const Index map = op.map_of(key);
        result.push_back(map == MapIdsOp::no_map ? source_of(node.operands[0], key)
                                                 : node.operands[op.table_operand(map)]);
      }
    } else if (node.op == PermuteKeys::name || node.op == SelectKeysOp::name) {
      const PermuteKeys op = node.op == PermuteKeys::name ? from_attribute<PermuteKeys>(node.attributes)
                                                          : from_attribute<SelectKeysOp>(node.attributes).permutation();
      std::vector<ValueId> given;
      for (std::size_t batch = 0; batch < op.key_counts.size(); ++batch) {
        for (Index key = 0; key < op.key_counts[batch]; ++key)
          given.push_back(source_of(node.operands[batch * JaggedSlot::count], key));
      }
      for (const Index key : op.indices) result.push_back(given[key]);
    } else if (const std::optional<LookupNode> lookup = as_lookup(node)) {
      for (const LookupFeature& feature : lookup->plan.features()) {
        const ValueId source = source_of(node.operands[feature.input * JaggedSlot::count], feature.key);
        const ValueId weight = node.operands[lookup->plan.table_operand(feature.table)];
        if (source != no_value) tables[source].emplace(weight, lookup->plan.tables()[feature.table]);
      }
    } else if (is_integer(graph.types()[node.outputs[0]].dtype)) {
      result = sources[node.operands[0]];
    }
  }
  return tables;
}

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
  rewrite.graph().output_spec = {.type = "list", .children{outputs.size(), {.type = std::string(tensor_type)}}};
  rewrite.graph().outputs = std::move(outputs);
  return {std::move(calls), std::move(rewrite).finish()};
}

}  // namespace jagrec::detail
