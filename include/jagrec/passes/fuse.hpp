#pragma once

#include <algorithm>
#include <cstddef>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "jagrec/ops/regroup.hpp"
#include "jagrec/passes/lookup_node.hpp"

namespace jagrec::detail {

/// For each output of a lookup, its features, as places in `tables().output_layout()`.
inline std::vector<std::vector<Index>> features_by_output(const LookupPlan& plan) {
  const Keys& names = plan.tables().output_layout().keys();
  std::vector<std::vector<Index>> outputs;
  for (const KeyGroup& group : plan.attributes().groups.value_or(std::vector<KeyGroup>{{"", names}})) {
    std::vector<Index>& features = outputs.emplace_back();
    for (const std::string& name : group.keys) features.push_back(names.index_of(name));
  }
  return outputs;
}

/// One regroup, and the lookups that feed nothing else, as one lookup that pools straight into the groups.
///
/// Every feature is still pooled exactly once, so a good run keeps its results and its counts of bad ids. A group that
/// repeats a feature, or has a key from elsewhere, is left to a smaller regroup, for which the lookup writes the
/// features that no other group has into one more output.
template <Eager B>
class RegroupFusion {
 public:
  RegroupFusion(Rewrite<B>& rewrite, Node regroup)
      : rewrite_(rewrite), node_(std::move(regroup)), regroup_(from_attribute<Regroup::Attributes>(node_.attributes)) {
    for (std::size_t i = 0; i < node_.operands.size(); ++i) place_of_operand_.emplace(node_.operands[i], i);
  }

  /// Takes in a lookup, unless the regroup divides its columns in another way than its features do.
  [[gnu::cold]] void offer(const Node& node, LookupNode lookup) {
    if (!lookup.plan.is_pooled()) return;
    const ColumnLayout& layout = lookup.plan.tables().output_layout();
    const std::vector<std::vector<Index>> outputs = features_by_output(lookup.plan);
    std::map<std::string, Index> found;
    for (std::size_t i = 0; i < outputs.size(); ++i) {
      const auto operand = place_of_operand_.find(node.outputs[i]);
      if (operand == place_of_operand_.end()) continue;
      const ColumnLayout& input = regroup_.inputs[operand->second];
      const auto width_of = [&](Index feature) { return layout.widths()[feature]; };
      if (input.key_dim() != 1 || !std::ranges::equal(input.widths(), outputs[i], {}, {}, width_of)) return;
      for (Index key = 0; key < input.keys().size(); ++key) found[input.keys()[key]] = feature_count_ + outputs[i][key];
    }
    if (layout.keys().empty()) return;
    feature_of_key_.merge(found);
    for (const std::vector<Index>& features : outputs) {
      for (const Index feature : features) unplaced_.insert(feature_count_ + feature);
    }
    feature_count_ += layout.keys().size();
    absorbed_.insert(node.outputs.begin(), node.outputs.end());
    lookups_.push_back(std::move(lookup));
  }

  /// Returns whether there was a copy to save.
  [[gnu::cold]] bool apply() {
    if (lookups_.empty() || regroup_.dtype.value_or(DType::float32) != DType::float32) return false;
    const std::optional<TableSet> tables = merge_tables();
    if (!tables) return false;
    layout_ = tables->output_layout();

    std::vector<std::size_t> direct;
    std::vector<std::size_t> copied;
    for (std::size_t i = 0; i < regroup_.groups.size(); ++i) (place(regroup_.groups[i]) ? direct : copied).push_back(i);
    if (direct.empty()) return false;
    if (!unplaced_.empty()) outputs_.emplace_back(unplaced_.begin(), unplaced_.end());

    const std::vector<ValueId> pooled = record_lookup(*tables);
    for (std::size_t i = 0; i < direct.size(); ++i) rewrite_.substitute(node_.outputs[direct[i]], pooled[i]);
    if (!copied.empty()) record_regroup(pooled, copied);
    return true;
  }

 private:
  /// Nothing if two features would get one name.
  [[gnu::cold]] std::optional<TableSet> merge_tables() const {
    std::vector<EmbeddingBagConfig> tables;
    std::set<std::string> names;
    std::map<std::string, Index> renames;
    for (const LookupNode& lookup : lookups_) {
      for (const EmbeddingBagConfig& table : lookup.plan.tables().configs()) {
        std::string& name = tables.emplace_back(table).name;
        while (!names.insert(name).second) name = text(table.name, '#', ++renames[table.name] + 1);
      }
    }
    try {
      return TableSet(std::move(tables));
    } catch (const Error&) {
      return std::nullopt;
    }
  }

  /// Gives a group an output of the lookup, if all of its keys are features that have none yet.
  bool place(const KeyGroup& group) {
    std::vector<Index> features;
    std::set<Index> distinct;
    for (const std::string& key : group.keys) {
      const auto found = feature_of_key_.find(key);
      if (found == feature_of_key_.end() || !unplaced_.contains(found->second)) return false;
      if (!distinct.insert(found->second).second) return false;
      features.push_back(found->second);
    }
    for (const Index feature : features) unplaced_.erase(feature);
    outputs_.push_back(std::move(features));
    return true;
  }

  [[gnu::cold]] std::vector<ValueId> record_lookup(const TableSet& tables) const {
    LookupPlan::Attributes attributes{tables, {}, std::vector<KeyGroup>()};
    for (const std::vector<Index>& features : outputs_) {
      std::vector<std::string> names;
      names.reserve(features.size());
      for (const Index feature : features) names.push_back(layout_.keys()[feature]);
      attributes.groups->push_back({.keys = std::move(names)});
    }
    std::vector<ValueId> operands;
    std::vector<ValueId> weights;
    std::vector<ValueId> counters;
    for (const LookupNode& lookup : lookups_) {
      const std::vector<ValueId> own = plain_operands(rewrite_, lookup);
      const auto first_weight = own.begin() + lookup.plan.table_operand(0);
      operands.insert(operands.end(), own.begin(), first_weight);
      weights.insert(weights.end(), first_weight, first_weight + lookup.plan.tables().size());
      counters.insert(counters.end(), first_weight + lookup.plan.tables().size(), own.end());
      attributes.inputs.insert(attributes.inputs.end(), lookup.plan.inputs().begin(), lookup.plan.inputs().end());
    }
    operands.insert(operands.end(), weights.begin(), weights.end());
    operands.insert(operands.end(), counters.begin(), counters.end());
    return rewrite_.record(EmbeddingBagLookup(std::move(attributes)), std::move(operands));
  }

  /// Keys are renamed by number, since a feature that the first regroup did not read has none.
  [[gnu::cold]] void record_regroup(std::vector<ValueId> operands, const std::vector<std::size_t>& groups) const {
    const auto renamed = [&](const Keys& keys) {
      std::vector<std::string> names;
      for (const std::string& key : keys) {
        names.push_back(feature_of_key_.contains(key) ? text(feature_of_key_.at(key)) : text("key ", key));
      }
      return Keys(std::move(names));
    };
    Regroup::Attributes rest;
    for (const std::vector<Index>& features : outputs_) {
      std::vector<std::string> names;
      std::vector<Index> widths;
      for (const Index feature : features) {
        names.push_back(text(feature));
        widths.push_back(layout_.widths()[feature]);
      }
      rest.inputs.emplace_back(ColumnLayout::Attributes{std::move(names), std::move(widths)});
    }
    for (std::size_t i = 0; i < node_.operands.size(); ++i) {
      if (absorbed_.contains(node_.operands[i])) continue;
      rest.inputs.emplace_back(
          ColumnLayout::Attributes{renamed(regroup_.inputs[i].keys()), regroup_.inputs[i].widths()});
      operands.push_back(node_.operands[i]);
    }
    for (const std::size_t group : groups) rest.groups.push_back({.keys = renamed(regroup_.groups[group].keys)});
    const std::vector<ValueId> outputs = rewrite_.record(Regroup(std::move(rest)), std::move(operands));
    for (std::size_t i = 0; i < groups.size(); ++i) rewrite_.substitute(node_.outputs[groups[i]], outputs[i]);
  }

  Rewrite<B>& rewrite_;
  Node node_;
  Regroup::Attributes regroup_;
  std::map<ValueId, std::size_t> place_of_operand_;

  // Features are numbered through all of the lookups, as the merged tables number them.
  std::vector<LookupNode> lookups_;
  std::set<ValueId> absorbed_;
  Index feature_count_ = 0;
  std::map<std::string, Index> feature_of_key_;
  std::set<Index> unplaced_;
  ColumnLayout layout_;
  std::vector<std::vector<Index>> outputs_;
};

/// For a node, those whose outputs it alone reads, none of them twice, and the graph does not return.
[[gnu::cold]] inline std::map<Index, std::vector<Index>> sole_suppliers(const Graph& graph) {
  constexpr Index nobody = -1;
  constexpr Index several = -2;
  std::vector<Index> reader(graph.types().size(), nobody);
  for (Index node = 0; node < std::ssize(graph.nodes()); ++node) {
    for (const ValueId operand : graph.nodes()[node].operands) {
      if (operand != no_value) reader[operand] = reader[operand] == nobody ? node : several;
    }
  }
  for (const ValueId output : graph.outputs()) reader[output] = several;

  std::map<Index, std::vector<Index>> suppliers;
  for (Index node = 0; node < std::ssize(graph.nodes()); ++node) {
    std::set<Index> readers;
    for (const ValueId output : graph.nodes()[node].outputs) readers.insert(reader[output]);
    readers.erase(nobody);
    if (readers.size() == 1 && *readers.begin() != several) suppliers[*readers.begin()].push_back(node);
  }
  return suppliers;
}

/// The model, which has no leaves, with each regroup fused into the lookups that feed it alone.
template <Eager B>
[[gnu::cold]] Exported<B> fuse_lookups(Exported<B> model) {
  // A fused lookup may in turn feed a regroup, as when `replace_leaf` has put keys back in order. Each round
  // copies the graph, so following a long chain of regroups to its end would take quadratic time.
  constexpr int most_rounds = 4;
  bool changed = true;
  for (int round = 0; changed && round < most_rounds; ++round) {
    changed = false;
    Rewrite<B> rewrite(model);
    const std::vector<Node>& nodes = model.graph().nodes();
    for (const auto& [reader, suppliers] : sole_suppliers(model.graph())) {
      if (nodes[reader].op != Regroup::name) continue;
      RegroupFusion<B> fusion(rewrite, nodes[reader]);
      for (const Index supplier : suppliers) {
        if (auto lookup = as_lookup(nodes[supplier])) fusion.offer(nodes[supplier], std::move(*lookup));
      }
      changed = fusion.apply() || changed;
    }
    model = std::move(rewrite).finish();
  }
  return model;
}

}  // namespace jagrec::detail
