#pragma once

#include <algorithm>
#include <map>
#include <optional>
#include <set>
#include <span>
#include <vector>

#include "jagrec/core/disjoint_sets.hpp"
#include "jagrec/passes/serving/nan_tests.hpp"
#include "jagrec/passes/serving/ops_on_rows.hpp"
#include "jagrec/passes/serving/partial_reads.hpp"

namespace jagrec::detail {

/// Finds the nodes that can run without a model's padding. It starts from the reads to which only some positions
/// matter, such as a masked sum, and goes back through the ops that treat each position by itself and through
/// self-attention. A region is the nodes that are so connected. A value that anything else reads stays padded, so
/// nothing is computed twice.
class PaddedRegions {
 public:
  struct NodeFacts {
    OpCall call;
    /// If it is in a region, the layout of its output, and how it runs.
    std::optional<PaddedLayout> layout{};
    std::optional<OpOnRows> on_rows{};
    /// Otherwise, its reads of values that are in one.
    std::vector<PartialRead> reads{};
    bool stays_padded = false;
  };

  /// A padded value from which a region takes rows.
  struct Source {
    Index reader;
    ValueId value;
    PaddedLayout layout;
    /// Whether it follows from this region, or from one that ends later, and so cannot help to say which rows are kept.
    bool is_late = false;
  };

  [[gnu::cold]] explicit PaddedRegions(const Exported<Cpu>& model)
      : graph_(data_of(model.graph())),
        producers_(graph_.types.size(), none),
        readers_(graph_.types.size()),
        may_mask_(graph_.types.size(), true),
        is_tested_(find_tested_for_nan(model)) {
    nodes_.reserve(graph_.nodes.size());
    for (const Node& node : graph_.nodes) {
      const OpCall& call = nodes_.emplace_back(NodeFacts{{node, ops_of(model.ops()).instantiate(node)}}).call;
      const auto elements =
          std::span(node.operands).first(first_size_operand(call.instance).value_or(node.operands.size()));
      const bool may_mask =
          !multiplies(call) && std::ranges::all_of(elements, [&](ValueId x) { return x == no_value || may_mask_[x]; });
      for (const ValueId output : node.outputs) {
        producers_[output] = std::ssize(nodes_) - 1;
        may_mask_[output] = may_mask;
      }
      for (const ValueId operand : node.operands) {
        if (operand != no_value) readers_[operand].push_back(&call);
      }
    }
    for (const ValueId output : graph_.outputs) readers_[output].clear();
    // Each sweep settles a layer of regions, and models have few. The limit keeps the pass linear for any graph.
    constexpr int most_tries = 32;
    for (int tries = 0; tries < most_tries; ++tries) {
      sweep();
      if (!rule_out_any()) return;
    }
    nodes_.clear();
  }

  /// One for each node, or none if no regions were found.
  const std::vector<NodeFacts>& nodes() const { return nodes_; }
  const std::vector<Source>& sources() const { return sources_; }

  /// A number that the nodes of one region share.
  Index region_of_node(Index node) { return regions_.find(node); }
  Index region_of_value(ValueId value) { return regions_.find(producers_[value]); }

  bool is_in_region(ValueId value) const { return producers_[value] != none && nodes_[producers_[value]].on_rows; }

 private:
  static constexpr Index none = -1;

  static bool multiplies(const OpCall& call) {
    return call.as<PackedLinear>() || call.as<LinearOp>() || call.as<QuantizedLinear>() || call.as<Attention>();
  }

  /// What a value's readers want of it.
  struct Demand {
    std::optional<PaddedLayout> layout{};
    bool is_whole = false;
    /// Whether it goes into saying which rows are kept.
    bool decides = false;
    std::vector<PartialRead> reads{};

    void add(const std::optional<PaddedLayout>& wanted) {
      is_whole = is_whole || !wanted || !wanted->has_both() || (layout && layout != wanted);
      layout = wanted;
    }
  };

  [[gnu::cold]] void sweep() {
    std::vector<Demand> demands(graph_.types.size());
    for (const ValueId output : graph_.outputs) demands[output].is_whole = true;
    const OpCall no_call;
    const auto producer_of = [&](ValueId value) -> const OpCall& {
      return producers_[value] == none ? no_call : nodes_[producers_[value]].call;
    };
    for (auto node = nodes_.rbegin(); node != nodes_.rend(); ++node) {
      const OpCall& call = node->call;
      if (call.outputs.empty()) continue;
      const bool decides = std::ranges::any_of(call.outputs, [&](ValueId output) { return demands[output].decides; });
      const Demand& demand = demands[call.outputs[0]];
      node->layout = decides || node->stays_padded || demand.is_whole ? std::nullopt : demand.layout;
      node->on_rows = node->layout ? LayoutFollower(graph_, call, *node->layout).follow() : std::nullopt;
      node->reads.clear();
      if (!node->on_rows && !decides) {
        const std::vector<const OpCall*>& readers = readers_[call.outputs[0]];
        const bool is_read_in_part = !demand.is_whole && demand.reads.size() == readers.size();
        node->reads = ReadFinder({graph_, producer_of, may_mask_, is_tested_}, call)
                          .find(readers, is_read_in_part ? demand.reads : std::vector<PartialRead>());
      }

      std::vector<std::optional<PaddedLayout>> wanted(call.operands.size());
      if (node->on_rows) wanted = node->on_rows->operands;
      for (const PartialRead& read : node->reads) {
        wanted[read.operand] = read.layout;
        demands[call.operands[read.operand]].reads.push_back(read);
        for (const auto& need : read.needs) demands[need.first].decides = true;
      }
      for (std::size_t i = 0; i < wanted.size(); ++i) {
        if (call.operands[i] == no_value) continue;
        Demand& own = demands[call.operands[i]];
        own.add(wanted[i]);
        own.decides = own.decides || decides || (node->on_rows && call.as<Attention>() != nullptr && !wanted[i]);
      }
    }
    connect();
  }

  [[gnu::cold]] void connect() {
    regions_ = DisjointSets(std::ssize(nodes_));
    sources_.clear();
    for (Index i = 0; i < std::ssize(nodes_); ++i) {
      NodeFacts& node = nodes_[i];
      const std::vector<ValueId>& operands = node.call.operands;
      std::erase_if(node.reads, [&](const PartialRead& read) { return !is_in_region(operands[read.operand]); });
      for (std::size_t j = 0; node.on_rows && j < node.on_rows->operands.size(); ++j) {
        const std::optional<PaddedLayout>& layout = node.on_rows->operands[j];
        if (!layout) continue;
        if (is_in_region(operands[j])) {
          regions_.join(i, producers_[operands[j]]);
        } else if (layout->place().sample_axis || layout->place().position_axis) {
          sources_.push_back({i, operands[j], *layout});
        }
      }
    }
    find_late_sources();
  }

  [[gnu::cold]] void find_late_sources() {
    std::vector<Index> last_nodes(nodes_.size());  // For each region.
    for (Index i = 0; i < std::ssize(nodes_); ++i) last_nodes[regions_.find(i)] = i;
    std::vector<Index> ends(graph_.types.size(), none);  // Of the regions that each value follows from, the latest.
    for (Index i = 0; i < std::ssize(nodes_); ++i) {
      Index end = nodes_[i].on_rows ? last_nodes[regions_.find(i)] : none;
      for (const ValueId operand : nodes_[i].call.operands)
        end = std::max(end, operand == no_value ? none : ends[operand]);
      for (const ValueId output : nodes_[i].call.outputs) ends[output] = end;
    }
    for (Source& source : sources_) source.is_late = ends[source.value] >= last_nodes[regions_.find(source.reader)];
  }

  /// Whether a late source is sure to have the sizes of an early one.
  bool has_known_sizes(const Source& late) {
    for (const auto axis_of : {&PaddedPlace::sample_axis, &PaddedPlace::position_axis}) {
      const std::optional<int> own = late.layout.place().*axis_of;
      const auto is_alike = [&](const Source& early) {
        const std::optional<int> other = early.layout.place().*axis_of;
        return !early.is_late && other && regions_.find(early.reader) == regions_.find(late.reader) &&
               is_same_size(graph_.sizes_of(early.value)[*other], graph_.sizes_of(late.value)[*own]);
      };
      if (own && std::ranges::none_of(sources_, is_alike)) return false;
    }
    return true;
  }

  /// Marks what the next sweep must leave alone, and says whether there was any.
  [[gnu::cold]] bool rule_out_any() {
    bool found = false;
    for (const Source& source : sources_) {
      if (!source.layout.is_simple()) found = nodes_[source.reader].stays_padded = true;
    }
    if (found) return true;

    // A region is worth having only if it has a product, and lengths or masks decide its rows.
    std::set<Index> with_products;
    std::set<Index> with_needs;
    for (Index i = 0; i < std::ssize(nodes_); ++i) {
      const OpCall& call = nodes_[i].call;
      if (nodes_[i].on_rows && multiplies(call)) with_products.insert(regions_.find(i));
      if (nodes_[i].on_rows && call.as<Attention>() && call.operands[AttentionSlot::first_mask] != no_value)
        with_needs.insert(regions_.find(i));
      for (const PartialRead& read : nodes_[i].reads) {
        if (!read.needs.empty()) with_needs.insert(region_of_value(call.operands[read.operand]));
      }
    }
    for (Index i = 0; i < std::ssize(nodes_); ++i) {
      const Index region = regions_.find(i);
      if (nodes_[i].on_rows && (!with_products.contains(region) || !with_needs.contains(region)))
        found = nodes_[i].stays_padded = true;
    }
    if (found) return true;

    for (const Source& source : sources_) {
      if (source.is_late && !has_known_sizes(source)) found = nodes_[source.reader].stays_padded = true;
    }
    return found;
  }

  const GraphData& graph_;
  std::vector<Index> producers_;  // For each value.
  std::vector<std::vector<const OpCall*>> readers_;
  std::vector<bool> may_mask_;
  std::vector<bool> is_tested_;
  std::vector<NodeFacts> nodes_;
  std::vector<Source> sources_;
  DisjointSets regions_{0};
};

}  // namespace jagrec::detail
