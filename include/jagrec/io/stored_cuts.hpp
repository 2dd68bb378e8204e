#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "jagrec/io/stored_graph.hpp"
#include "jagrec/passes/narrow_reads.hpp"

// A lookup's node and its leaf each list all the keys of their batch, so many lookups in one batch would make a file
// grow as their product. The file therefore holds an equivalent graph, in which a `permute` before each lookup cuts out
// its own keys. Any reader can run that. One that knows the list of cuts takes them out again.
namespace jagrec::detail {

/// The cuts from one batch, as places among the stored nodes. The node after each is its lookup.
struct StoredCuts {
  Keys keys{};
  std::vector<Index> nodes{};
  JAGREC_FIELDS(keys, nodes)
};

/// Puts cuts into a stored graph, or takes them out.
class CutEditor {
 public:
  explicit CutEditor(StoredGraph& graph) : graph_(graph), leaves_(graph.nodes.size()) {
    for (Index end = 0; LeafCall& leaf : graph.leaves) {
      if (leaf.first_node < end || leaf.node_count < 1 || leaf.node_count > std::ssize(leaves_) - leaf.first_node) {
        fail("cuts", "expected leaves with nodes of their own, got ", leaf.node_count, " from node ", leaf.first_node);
      }
      end = leaf.first_node + leaf.node_count;
      std::fill_n(leaves_.begin() + leaf.first_node, leaf.node_count, &leaf);
    }
  }

  std::vector<StoredCuts> insert() && {
    ValueId next_value = source_count();
    for (const Node& node : graph_.nodes) next_value += std::ssize(node.outputs);
    std::vector<StoredCuts> cuts;
    std::map<ValueId, std::size_t> place_of_batch;
    for (const NarrowLookup& narrow : narrow_lookups(graph_.nodes)) {
      const auto batch = sole_batch_of(narrow.node, narrow.whole);
      if (!batch) continue;
      const std::size_t place = place_of_batch.try_emplace((*batch)[JaggedSlot::offsets], cuts.size()).first->second;
      if (place == cuts.size()) cuts.push_back({narrow.whole});
      if (cuts[place].keys != narrow.whole) continue;
      cuts[place].nodes.push_back(narrow.node + std::ssize(inserted_));
      Node& cut = inserted_[narrow.node] = {std::string(PermuteKeys::name), to_attribute(narrow.cut), *batch};
      while (std::ssize(cut.outputs) < JaggedSlot::count) cut.outputs.push_back(next_value++);
      redirect(narrow.node, cut.outputs, narrow.keys);
    }
    if (!cuts.empty()) renumber();
    expect_at_most("graph", max_graph_nodes, "nodes", std::ssize(graph_.nodes));
    return cuts;
  }

  /// Throws unless each is a cut of those keys, for the node after it alone.
  void remove(const std::vector<StoredCuts>& cuts) && {
    for (const auto& [whole, nodes] : cuts) {
      for (const Index node : nodes) {
        if (node < 0 || node >= std::ssize(graph_.nodes) - 1 || !is_cut(node, whole)) {
          fail("cuts", "expected a cut of the keys ", whole, " and then its lookup, got something else at node ", node);
        }
        redirect(node + 1, graph_.nodes[node].operands, whole);
        removed_[node] = true;
      }
    }
    renumber();
  }

 private:
  /// Where the jagged five are among a keyed batch's slots, which also have the lengths.
  static constexpr std::array<Index, JaggedSlot::count> leaf_slots{0, 1, 3, 4, 5};

  ValueId source_count() const { return std::ssize(graph_.parameters) + std::ssize(graph_.inputs); }

  /// The jagged five that a lookup is given. Nothing if its leaf does more with them than this lookup.
  std::optional<std::vector<ValueId>> sole_batch_of(Index lookup, const Keys& keys) const {
    std::vector<ValueId> batch = batch_read_by(graph_.nodes[lookup]);
    const LeafCall* const leaf = leaves_[lookup];
    if (leaf == nullptr) return batch;
    const std::vector<pytree::Spec>& arguments = leaf->input_spec.children;
    if (leaf->node_count != 1 || arguments.size() != 1 || arguments[0].type != keyed_jagged_type ||
        arguments[0].context != Attribute(keys) || std::ssize(leaf->operands) <= leaf_slots.back()) {
      return std::nullopt;
    }
    for (Index slot = 0; slot < JaggedSlot::count; ++slot) {
      const ValueId given = leaf->operands[leaf_slots[slot]];
      if ((batch[slot] != no_value && batch[slot] != given) || std::ranges::count(leaf->outputs, given) > 0)
        return std::nullopt;
      batch[slot] = given;
    }
    return batch;
  }

  bool is_cut(Index node, const Keys& whole) const {
    const Node& cut = graph_.nodes[node];
    const Node& next = graph_.nodes[node + 1];
    const auto lookup = as_lookup(next);
    if (cut.op != PermuteKeys::name || leaves_[node] != nullptr || std::ssize(cut.operands) != JaggedSlot::count ||
        std::ssize(cut.outputs) != JaggedSlot::count || !lookup || lookup->plan.inputs().size() != 1 ||
        std::ssize(next.operands) < JaggedSlot::count) {
      return false;
    }
    const Keys& keys = lookup->plan.inputs().front().keys;
    PermuteKeys expected{{whole.size()}};
    for (const std::string& key : keys) expected.indices.push_back(whole.index_of(key, "cuts"));
    const auto is_from_cut = [](ValueId read, ValueId made) { return read == no_value || read == made; };
    const auto batch = sole_batch_of(node + 1, keys);
    return cut.attributes == to_attribute(expected) && batch && std::ranges::equal(*batch, cut.outputs, is_from_cut);
  }

  /// Gives a lookup, and its leaf, another batch.
  void redirect(Index lookup, const std::vector<ValueId>& batch, const Keys& keys) {
    Node& node = graph_.nodes[lookup];
    read_batch_from(node, batch);
    set_batch_keys(node, as_lookup(node).value(), keys);
    LeafCall* const leaf = leaves_[lookup];
    if (leaf == nullptr) return;
    leaf->input_spec.children[0].context = Attribute(keys);
    for (Index slot = 0; slot < JaggedSlot::count; ++slot) {
      if (ValueId& operand = leaf->operands[leaf_slots[slot]]; operand != no_value) operand = batch[slot];
    }
  }

  /// Lists the nodes anew, and numbers their values in that order.
  void renumber() {
    std::map<ValueId, ValueId> numbers;
    const auto look_up = [&](std::vector<ValueId>& values) {
      for (ValueId& value : values) {
        if (value < source_count()) continue;
        if (!numbers.contains(value)) fail("cuts", "expected an earlier value that is not a cut's, got %", value);
        value = numbers[value];
      }
    };
    std::vector<Node> nodes;
    const auto append = [&](Node& node) {
      look_up(node.operands);
      for (ValueId& output : node.outputs) {
        output = numbers.try_emplace(output, source_count() + std::ssize(numbers)).first->second;
      }
      nodes.push_back(std::move(node));
    };
    for (Index i = 0; i < std::ssize(graph_.nodes); ++i) {
      if (inserted_.contains(i)) append(inserted_[i]);
      if (leaves_[i] != nullptr && (i == 0 || leaves_[i - 1] != leaves_[i])) leaves_[i]->first_node = std::ssize(nodes);
      if (!removed_[i]) append(graph_.nodes[i]);
    }
    graph_.nodes = std::move(nodes);
    for (LeafCall& leaf : graph_.leaves) {
      look_up(leaf.operands);
      look_up(leaf.outputs);
    }
    look_up(graph_.outputs);
  }

  StoredGraph& graph_;
  std::vector<LeafCall*> leaves_;   // For each node; null if it is in none.
  std::map<Index, Node> inserted_;  // Before the node in that place.
  std::vector<bool> removed_ = std::vector<bool>(graph_.nodes.size());
};

}  // namespace jagrec::detail
