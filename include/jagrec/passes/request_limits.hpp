#pragma once

#include <algorithm>
#include <limits>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "jagrec/ops/any_lookup.hpp"
#include "jagrec/ops/input_rules.hpp"
#include "jagrec/ops/map_ids.hpp"

namespace jagrec::detail {

/// What the sizes of a graph's weights allow in a request, by the request's key. A key is unbounded if an input module,
/// such as HashIds, brings whatever it has within the weight's size.
class RequestLimits {
 public:
  using ByKey = std::map<std::string, Index>;
  static constexpr Index unbounded = std::numeric_limits<Index>::max();

  /// Ids have a row if they are below this, which is the fewest rows among the key's tables.
  ByKey rows;
  /// The same, among the tables that throw for a bad id.
  ByKey accepted_ids;
  /// Bags may be no longer than the key's position weights.
  ByKey positions;

  explicit RequestLimits(const Graph& graph) {
    std::vector<Batch> batches(graph.types().size());
    for (const Node& node : graph.nodes()) {
      const Batch operand = joined(node, batches);
      if (const std::optional<LookupNode> lookup = as_lookup(node)) {
        add_tables(*lookup, batches);
        if (lookup->weighted_features) add_positions(graph, node, *lookup->weighted_features, operand);
      } else if (node.op == PositionWeights::name) {
        add_positions(graph, node, from_attribute<PositionWeights>(node.attributes).plan.features, operand);
      } else if (!node.outputs.empty()) {
        batches[node.outputs.front()] = after(node, operand);  // An op on a batch gives the values first.
      }
    }
  }

 private:
  /// What the input modules have made of one key.
  struct Source {
    std::string request_key;
    Index greatest_id = unbounded;
    Index longest_bag = unbounded;
  };

  /// For the values of a batch: the keys that are not as the request gave them. Null if there are none.
  using Batch = std::shared_ptr<const std::map<std::string, Source>>;

  static Source source_of(const Batch& batch, const std::string& key) {
    return batch && batch->contains(key) ? batch->at(key) : Source{key};
  }

  /// The keys of all the node's operands, as `concat` has them.
  static Batch joined(const Node& node, const std::vector<Batch>& batches) {
    std::vector<Batch> parts;
    for (const ValueId operand : node.operands) {
      if (operand != no_value && batches[operand]) parts.push_back(batches[operand]);
    }
    if (parts.size() < 2) return parts.empty() ? Batch() : parts.front();
    std::map<std::string, Source> keys;
    for (const Batch& part : parts) keys.insert(part->begin(), part->end());
    return std::make_shared<const std::map<std::string, Source>>(std::move(keys));
  }

  static Batch after(const Node& node, const Batch& batch) {
    const Keys rule_ops{ModuloIdsOp::name, FilterIdsOp::name, TruncateBagsOp::name, SelectKeysOp::name,
                        CrossFeaturesOp::name};
    if (!rule_ops.contains(node.op) && node.op != MapIdsOp::name) return batch;
    std::map<std::string, Source> changed = batch ? *batch : std::map<std::string, Source>();
    if (node.op == MapIdsOp::name) {
      for (const IdMapConfig& map : from_attribute<std::vector<IdMapConfig>>(node.attributes["maps"])) {
        for (const std::string& key : map.feature_names) {
          (changed[key] = source_of(batch, key)).greatest_id = map.num_embeddings - 1;
        }
      }
    }
    for (const Attribute& rule : rule_ops.contains(node.op) ? node.attributes["rules"].list() : Attribute::List()) {
      Source source = source_of(batch, rule["key"].string());
      const Attribute::Record& fields = rule.record();
      if (fields.contains("buckets")) source.greatest_id = std::min(source.greatest_id, rule["buckets"].integer() - 1);
      if (fields.contains("max")) source.greatest_id = std::min(source.greatest_id, rule["max"].integer());
      if (fields.contains("max_length"))
        source.longest_bag = std::min(source.longest_bag, rule["max_length"].integer());
      changed[rule[fields.contains("as") ? "as" : "key"].string()] = source;
    }
    return std::make_shared<const std::map<std::string, Source>>(std::move(changed));
  }

  static void lower(ByKey& limits, const std::string& key, Index limit) {
    Index& least = limits.try_emplace(key, limit).first->second;
    least = std::min(least, limit);
  }

  void add_tables(const LookupNode& lookup, const std::vector<Batch>& batches) {
    const LookupPlan& plan = lookup.plan;
    for (const LookupFeature& feature : plan.features()) {
      const Batch& batch = batches[lookup.operands[feature.input * JaggedSlot::count]];
      const Source source = source_of(batch, plan.inputs()[feature.input].keys[feature.key]);
      const EmbeddingBagConfig& table = plan.tables()[feature.table];
      const Index limit = source.greatest_id < table.num_embeddings ? unbounded : table.num_embeddings;
      lower(rows, source.request_key, limit);
      lower(accepted_ids, source.request_key, table.bad_ids == BadIds::throw_error ? limit : unbounded);
    }
  }

  /// The vectors are the node's last operands.
  void add_positions(const Graph& graph, const Node& node, const Keys& features, const Batch& batch) {
    auto vector = node.operands.end() - features.size();
    for (const std::string& feature : features) {
      const Source source = source_of(batch, feature);
      const Index length = graph.types()[*vector++].shape[0];
      lower(positions, source.request_key, length == dynamic || source.longest_bag <= length ? unbounded : length);
    }
  }
};

}  // namespace jagrec::detail
