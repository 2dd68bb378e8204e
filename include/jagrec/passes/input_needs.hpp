#pragma once

#include <algorithm>
#include <cstdint>
#include <set>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "jagrec/ops/any_lookup.hpp"
#include "jagrec/ops/cast.hpp"
#include "jagrec/ops/elementwise_op.hpp"
#include "jagrec/ops/input_rules.hpp"
#include "jagrec/ops/map_ids.hpp"
#include "jagrec/ops/samples.hpp"

// Which keys of its arguments a graph's outputs depend on, so that a request may leave out the others.
namespace jagrec::detail {

/// How much of one value the outputs depend on.
struct Demand {
  /// With `keys`, the value is a part of a keyed batch.
  enum class Unit : std::uint8_t { nothing, keys, rows, columns, everything };

  Unit unit = Unit::nothing;
  Index extent = 0;                            // How many units the value has.
  std::set<std::pair<Index, Index>> ranges{};  // Of those, each as [begin, end).

  static Unit along(int axis) { return axis == 0 ? Unit::rows : Unit::columns; }

  void add(Index position) { ranges.emplace(position, position + 1); }

  /// Two readers that divide the value differently need everything.
  void add(const Demand& other) {
    if (other.unit == Unit::nothing) return;
    if (unit == Unit::nothing) {
      *this = other;
    } else if (unit == other.unit && extent == other.extent) {
      ranges.insert(other.ranges.begin(), other.ranges.end());
    } else {
      *this = {Unit::everything};
    }
  }

  /// This demand on a value of `count` such units: all of them, if its readers count in another way.
  Demand in(Unit own, Index count) const {
    if (unit == Unit::nothing) return {own, count};
    return unit == own && extent == count ? *this : Demand{own, count, {{0, count}}};
  }

  /// For each unit, whether a range has it.
  std::vector<bool> marks() const {
    std::vector<bool> marked(extent);
    for (Index next = 0; const auto& [begin, end] : ranges) {
      for (next = std::max(next, begin); next < end; ++next) marked[next] = true;
    }
    return marked;
  }
};

/// Follows demands from a graph's outputs back to its inputs. An op that it does not know needs all of its operands.
class NeedFinder {
 public:
  explicit NeedFinder(const Graph& graph)
      : graph_(graph), demands_(graph.types().size()), needs_(graph.input_spec().leaf_count()) {}

  [[gnu::cold]] std::vector<InputNeed> run() && {
    for (const ValueId output : graph_.outputs()) demands_[output] = {Unit::everything};
    for (auto node = graph_.nodes().rbegin(); node != graph_.nodes().rend(); ++node) {
      Demand demand;
      for (const ValueId output : node->outputs) demand.add(std::exchange(demands_[output], {}));
      if (demand.unit != Unit::nothing) visit(*node, demand);
    }
    describe(graph_.input_spec(), 0);
    return std::move(needs_);
  }

 private:
  using Unit = Demand::Unit;

  template <class... Ops>
  static bool is_any_of(const Node& node) {
    return ((node.op == Ops::name) || ...);
  }

  static bool is_elementwise(const Node& node) {
    return node.op == Cast::name || std::ranges::count(elementwise_rows, node.op, &ElementwiseRow::name) > 0;
  }

  /// `demand` is that of all the node's outputs together.
  [[gnu::cold]] void visit(const Node& node, const Demand& demand) {
    const std::span<const ValueId> operands = node.operands;
    if (const auto lookup = as_lookup(node)) return visit_lookup(lookup->plan, operands);
    if (node.op == PermuteKeys::name)
      return visit_permute(from_attribute<PermuteKeys>(node.attributes), operands, demand);
    if (node.op == Regroup::name) return visit_columns(from_attribute<Regroup>(node.attributes).plan(), operands);
    if (node.op == SliceColumns::name)
      return visit_columns(from_attribute<SliceColumns>(node.attributes).plan(), operands);
    if (is_any_of<ModuloIdsOp, TruncateBagsOp, FilterIdsOp, SelectKeysOp, CrossFeaturesOp>(node)) {
      return add(operands, demand_of_rules(node, demand));
    }
    if (node.op == MapIdsOp::name) return visit_map(from_attribute<MapIdsOp>(node.attributes), operands, demand);
    if (is_any_of<SliceSamples, JoinSamples, ExpandSamples, DeduplicateSamples>(node)) {
      return add(operands, demand.in(Unit::keys, node.attributes["key_count"].integer()));
    }
    if (node.op == PositionWeights::name) {
      add(operands.subspan(JaggedSlot::count), {Unit::everything});
      return add(operands.first(JaggedSlot::count),
                 demand.in(Unit::keys, node.attributes["plan"]["keys"].keys().size()));
    }
    if (is_any_of<LengthsToOffsets, OffsetsToLengths>(node)) return add(operands, demand);
    for (const ValueId operand : operands) {
      if (operand == no_value) continue;
      const bool lines_up =
          is_elementwise(node) && graph_.types()[operand].shape == graph_.types()[node.outputs[0]].shape;
      demands_[operand].add(lines_up ? demand : Demand{Unit::everything});
    }
  }

  void visit_lookup(const LookupPlan& plan, std::span<const ValueId> operands) {
    std::vector<Demand> batches;
    for (const LookupInput& input : plan.inputs()) batches.push_back({Unit::keys, input.keys.size()});
    for (const LookupFeature& feature : plan.features()) batches[feature.input].add(feature.key);
    add_each(operands, JaggedSlot::count, batches);
    add(operands.subspan(plan.table_operand(0)), {Unit::everything});
  }

  void visit_map(const MapIdsOp& op, std::span<const ValueId> operands, const Demand& demand) {
    Demand batch = demand.in(Unit::keys, op.keys().size());
    for (Index key = 0; key < op.keys().size(); ++key) {
      if (op.map_of(key) != MapIdsOp::no_map) batch.add(key);
    }
    add(operands.first(JaggedSlot::count), batch);
  }

  [[gnu::cold]] void visit_permute(const PermuteKeys& op, std::span<const ValueId> operands, const Demand& demand) {
    std::vector<Demand> batches;
    std::vector<Index> first_keys;
    for (Index first = 0; const Index count : op.key_counts) {
      batches.push_back({Unit::keys, count});
      first_keys.push_back(std::exchange(first, first + count));
    }
    const std::vector<bool> is_read = demand.in(Unit::keys, std::ssize(op.indices)).marks();
    for (Index i = 0; i < std::ssize(op.indices); ++i) {
      const Index input = std::ranges::upper_bound(first_keys, op.indices[i]) - first_keys.begin() - 1;
      if (is_read[i]) batches[input].add(op.indices[i] - first_keys[input]);
    }
    add_each(operands, JaggedSlot::count, batches);
  }

  void visit_columns(const ColumnPlan& plan, std::span<const ValueId> operands) {
    std::vector<Demand> matrices;
    matrices.reserve(plan.input_widths.size());
    for (const Index width : plan.input_widths) matrices.push_back({Demand::along(plan.axis), width});
    for (const ColumnBlock& block : plan.blocks) {
      matrices[block.input].ranges.emplace(block.input_column, block.input_column + block.width);
    }
    add_each(operands, 1, matrices);
  }

  /// An input module needs the keys that its rules read, as it does untraced, and those that it passes on to a reader.
  static Demand demand_of_rules(const Node& node, const Demand& demand) {
    const Keys& keys = node.attributes["keys"].keys();
    const Attribute::List rules = node.attributes["rules"].list();
    const bool crosses = node.op == CrossFeaturesOp::name;
    Demand own{Unit::keys, keys.size()};
    for (const Attribute& rule : rules) {
      own.add(keys.index_of(rule[crosses ? "first" : "key"].string()));
      if (crosses) own.add(keys.index_of(rule["second"].string()));
    }
    if (node.op == SelectKeysOp::name) return own;
    for (const auto& [begin, end] : demand.in(Unit::keys, keys.size() + (crosses ? std::ssize(rules) : 0)).ranges) {
      if (begin < keys.size()) own.ranges.emplace(begin, std::min(end, keys.size()));
    }
    return own;
  }

  void add(std::span<const ValueId> values, const Demand& demand) {
    for (const ValueId value : values) {
      if (value != no_value) demands_[value].add(demand);
    }
  }

  /// Each demand is on the next `count` operands.
  void add_each(std::span<const ValueId> operands, Index count, const std::vector<Demand>& demands) {
    for (Index i = 0; i < std::ssize(demands); ++i) add(operands.subspan(i * count, count), demands[i]);
  }

  /// That of `count` inputs together, from `first` on.
  Demand demand_of_inputs(Index first, Index count) const {
    Demand demand;
    for (const Demand& own : std::span(demands_).subspan(graph_.parameter_paths().size() + first, count))
      demand.add(own);
    return demand;
  }

  /// Fills in the needs of a part of the arguments, whose first leaf is input `first`.
  void describe(const pytree::Spec& spec, Index first) {
    if (spec.type == keyed_jagged_type && spec.leaf_count() > 0) {
      needs_[first].keys = needed_keys(spec.context.keys(), demand_of_inputs(first, spec.leaf_count()));
    } else if (spec.type == "KeyedTensor" && spec.leaf_count() > 0) {
      needs_[first].keys = needed_keys(from_attribute<ColumnLayout>(spec.context), demand_of_inputs(first, 1));
    }
    // A tuple has names if it was Python's: the arguments of `forward`, a namedtuple or a dataclass.
    const bool goes_by_name = spec.type == "dict" || (spec.type == "tuple" && !spec.names.empty());
    for (const pytree::Spec& child : spec.children) {
      const Index count = child.leaf_count();
      describe(child, first);
      if (goes_by_name && demand_of_inputs(first, count).unit == Unit::nothing) {
        for (InputNeed& need : std::span(needs_).subspan(first, count)) need.is_optional = true;
      }
      first += count;
    }
  }

  static Keys needed_keys(const Keys& keys, const Demand& demand) {
    const std::vector<bool> is_read = demand.in(Unit::keys, keys.size()).marks();
    std::vector<std::string> names;
    for (Index key = 0; key < keys.size(); ++key) {
      if (is_read[key]) names.push_back(keys[key]);
    }
    return {std::move(names)};
  }

  static Keys needed_keys(const ColumnLayout& layout, const Demand& demand) {
    const std::vector<Index>& starts = layout.offsets();
    Demand keys{Unit::keys, layout.keys().size()};
    for (const auto& [begin, end] : demand.in(Demand::along(layout.key_dim()), layout.total_width()).ranges) {
      if (begin == end) continue;
      keys.ranges.emplace(std::ranges::upper_bound(starts, begin) - starts.begin() - 1,
                          std::ranges::lower_bound(starts, end) - starts.begin());
    }
    return needed_keys(layout.keys(), keys);
  }

  const Graph& graph_;
  std::vector<Demand> demands_;  // For each value.
  std::vector<InputNeed> needs_;
};

/// What a graph needs of each of its inputs.
inline std::vector<InputNeed> input_needs(const Graph& graph) {
  const std::vector<InputNeed>& settled = data_of(graph).input_needs;
  return settled.empty() ? NeedFinder(graph).run() : settled;
}

}  // namespace jagrec::detail
