#pragma once

// Converts the embedding tables of a model that has been traced, loaded or imported.

#include <concepts>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "jagrec/deploy/graph_tables.hpp"
#include "jagrec/graph/exported.hpp"
#include "jagrec/nn/feature_processed.hpp"
#include "jagrec/nn/quantize.hpp"
#include "jagrec/ops/any_lookup.hpp"

namespace jagrec {
namespace detail {

/// The new format of each table that has one, by its name within one lookup or module.
using TableFormats = std::map<std::string, DataType>;

inline TableSet with_formats(const TableSet& tables, const TableFormats& formats) {
  std::vector<EmbeddingBagConfig> configs = tables.configs();
  for (EmbeddingBagConfig& table : configs) {
    if (formats.contains(table.name)) table.data_type = formats.at(table.name);
  }
  return TableSet(std::move(configs), "quantize");
}

/// For a record whose field "tables" is a TableSet.
inline Attribute with_formats(const Attribute& record, const TableFormats& formats) {
  return with_field(record, "tables", to_attribute(with_formats(from_attribute<TableSet>(record["tables"]), formats)));
}

/// The metadata that the module would have with its tables in these formats.
inline Attribute with_table_formats(const Attribute& metadata, const TableFormats& formats) {
  const std::string& name = metadata["typename"].string();
  if (name == FeatureProcessedEmbeddingBagCollection<>::leaf_name) {
    const std::string path(LeafTraits<FeatureProcessedEmbeddingBagCollection<>>::bags_path);
    const Attribute& children = metadata["children"];
    return with_field(metadata, "children", with_field(children, path, with_table_formats(children[path], formats)));
  }
  if (name == EmbeddingBagCollection<>::leaf_name) {
    BagCollectionConfig config = rebuild_bags(name, metadata);
    config.tables = with_formats(config.tables, formats);
    const Attribute& device = metadata["metadata_dict"]["device"];
    return describe_bags(name, config, device.is_null() ? "meta" : device.string());
  }
  return with_field(metadata, "metadata_dict", with_formats(metadata["metadata_dict"], formats));
}

/// Makes the lookups, and the leaves around them, say how the parameters in `converted` are now stored.
inline void describe_converted(const std::map<ValueId, DataType>& converted, GraphData& graph) {
  std::vector<TableFormats> of_node(graph.nodes.size());
  for (std::size_t i = 0; i < graph.nodes.size(); ++i) {
    Node& node = graph.nodes[i];
    if (node.op == TopItems::name && converted.contains(node.operands[1])) {
      node.attributes = with_field(node.attributes, "data_type", to_attribute(converted.at(node.operands[1])));
    }
    const std::optional<LookupNode> lookup = as_lookup(node);
    for (Index table = 0; lookup && table < lookup->plan.tables().size(); ++table) {
      const ValueId weight = node.operands[lookup->plan.table_operand(table)];
      if (converted.contains(weight)) of_node[i][lookup->plan.tables()[table].name] = converted.at(weight);
    }
    if (of_node[i].empty()) continue;
    node.attributes = lookup->weighted_features
                          ? with_field(node.attributes, "lookup", with_formats(node.attributes["lookup"], of_node[i]))
                          : with_formats(node.attributes, of_node[i]);
  }
  for (LeafCall& leaf : graph.leaves) {
    TableFormats formats;
    for (Index i = 0; i < leaf.node_count; ++i) formats.merge(of_node[leaf.first_node + i]);
    if (!formats.empty()) leaf.metadata = with_table_formats(leaf.metadata, formats);
  }
}

/// As `quantize`, for a caller that chooses by path too.
[[gnu::cold]] inline Exported<Cpu> quantize_tables(const Exported<Cpu>& model,
                                                   FunctionRef<DataType(const GraphTable&)> format_of) {
  Recording recording{data_of(model.graph()), ops_of(model.ops())};
  std::vector<AnyTensor<Cpu>> parameters = model.parameters().values();
  std::map<ValueId, DataType> converted;
  for (const auto& [value, table] : tables_of(model.graph(), /*allows_search=*/true)) {
    EmbeddingBagConfig config = table.configs.front();
    const DataType format = format_of(table);
    if (!is_named(format)) fail("quantize", table.path, ": expected one of the named data types");
    const bool shrinks = row_bytes(format, config.embedding_dim) < row_bytes(config.data_type, config.embedding_dim);
    if (format == config.data_type || !table.other_reader.empty() || (!shrinks && format != DataType::fp32)) continue;
    config.name = table.path;  // For errors: every table of torch.nn has the name "weight".
    parameters[value] = convert_table(config, parameters[value], format);
    mark_as_table(parameters[value], format, config.embedding_dim);
    recording.graph.types[value] = parameters[value].type();
    converted[value] = format;
  }
  describe_converted(converted, recording.graph);
  return {std::move(recording), std::move(parameters)};
}

}  // namespace detail

/// A traced, loaded or imported model with each table that its lookups read stored as `format_of(config)`, or, as in
/// `quantize(exported, DataType::int8)`, in one format. A shared table stays shared, and `format_of` sees its first
/// lookup's config. The result shares the other weights with `model`.
///
/// A table is left as it is if anything but a lookup or `top_items` also reads it, as with tied weights, or if it would
/// not get smaller. DataType::fp32 dequantizes. Throws for a number that the format cannot hold.
template <std::invocable<const EmbeddingBagConfig&> FormatOf>
Exported<Cpu> quantize(const Exported<Cpu>& model, const FormatOf& format_of) {
  const auto choose = [&](const detail::GraphTable& table) -> DataType { return format_of(table.configs.front()); };
  return detail::quantize_tables(model, choose);
}

}  // namespace jagrec
