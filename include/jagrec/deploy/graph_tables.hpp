#pragma once

// Which parameters of a graph are embedding tables or id tables, and what else reads them.

#include <map>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "jagrec/nn/embedding_collection.hpp"
#include "jagrec/nn/feature_processed.hpp"
#include "jagrec/nn/pooled_embedding_arch.hpp"
#include "jagrec/ops/any_lookup.hpp"
#include "jagrec/ops/map_ids.hpp"
#include "jagrec/ops/top_items.hpp"

namespace jagrec::detail {

/// A parameter that lookups read as a table.
struct GraphTable {
  std::string path{};
  /// As each of those lookups describes it. There is at least one.
  std::vector<EmbeddingBagConfig> configs{};
  /// What else depends on how it is stored, in words. If there is something, it cannot be converted.
  std::string other_reader{};
};

/// Under their parameters' values.
using GraphTables = std::map<ValueId, GraphTable>;

/// The leaves whose metadata `with_table_formats` can rewrite.
inline bool is_table_module(const LeafCall& leaf) {
  return leaf.name() == EmbeddingBagCollection<>::leaf_name || leaf.name() == EmbeddingCollection<>::leaf_name ||
         leaf.name() == FeatureProcessedEmbeddingBagCollection<>::leaf_name ||
         leaf.name() == PooledEmbeddingArch<>::leaf_name;
}

/// If it `allows_search`, `top_items` is no other reader, since it takes a table in any format.
[[gnu::cold]] inline GraphTables tables_of(const Graph& graph, bool allows_search = false) {
  GraphTables tables;
  std::map<ValueId, std::string> other_readers;
  const auto add_reader = [&](const std::vector<ValueId>& values, const std::string& reader) {
    for (const ValueId value : values) other_readers.try_emplace(value, reader);
  };
  for (const Node& node : graph.nodes()) {
    std::vector<ValueId> others = node.operands;
    const std::optional<LookupNode> lookup = as_lookup(node);
    for (Index i = 0; lookup && i < lookup->plan.tables().size(); ++i) {
      const ValueId weight = std::exchange(others[lookup->plan.table_operand(i)], no_value);
      if (weight >= std::ssize(graph.parameter_paths())) continue;
      const EmbeddingBagConfig& config = lookup->plan.tables()[i];
      GraphTable& table = tables[weight];
      table.path = graph.parameter_paths()[weight];
      table.configs.push_back(config);
      if (config.data_type != table.configs[0].data_type || config.embedding_dim != table.configs[0].embedding_dim) {
        add_reader({weight}, "a lookup of another format");
      }
    }
    if (allows_search && node.op == TopItems::name) others[1] = no_value;
    add_reader(others, text("the op ", node.op));
  }
  add_reader(graph.outputs(), "the model's result");
  for (const LeafCall& leaf : graph.leaves()) {
    if (!is_table_module(leaf)) add_reader(leaf.operands, text("the module ", leaf.name()));
  }
  for (auto& [value, table] : tables) table.other_reader = other_readers[value];
  return tables;
}

/// The parameters that are id tables, and that nothing but maps reads.
[[gnu::cold]] inline std::set<ValueId> id_tables_of(const Graph& graph) {
  std::set<ValueId> tables;
  std::set<ValueId> read_otherwise(graph.outputs().begin(), graph.outputs().end());
  for (const Node& node : graph.nodes()) {
    for (Index i = 0; const ValueId operand : node.operands) {
      const bool is_table =
          node.op == MapIdsOp::name && i++ >= JaggedSlot::count && is_id_table_type(graph.types()[operand]);
      (is_table && operand < std::ssize(graph.parameter_paths()) ? tables : read_otherwise).insert(operand);
    }
  }
  std::erase_if(tables, [&](ValueId table) { return read_otherwise.contains(table); });
  return tables;
}

}  // namespace jagrec::detail
