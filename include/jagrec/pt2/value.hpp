#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "jagrec/graph/sized_call.hpp"
#include "jagrec/io/limits.hpp"
#include "jagrec/passes/rewrite.hpp"
#include "jagrec/pytree/map.hpp"

namespace jagrec::detail::pt2 {

class Draft;

using TracedTensor = AnyTensor<Traced<Cpu>>;

/// A tensor of the graph that an import builds. Unlike a traced Tensor, its element type is not part of its C++ type,
/// so a lowering is written and compiled once. The default value stands for None.
struct Value {
  Draft* owner = nullptr;
  ValueId id = no_value;

  bool present() const { return id != no_value; }

  /// This and all that follow throw for None.
  Draft& draft() const {
    if (!present()) fail("", "expected a tensor, got None");
    return *owner;
  }

  inline TensorType type() const;
  inline TracedTensor traced() const;
  DType dtype() const { return type().dtype; }
  int rank() const { return type().shape.rank(); }

  /// `position`, counted from the front. Throws if it is out of range.
  int axis(int position) const { return axis_from_front("", position, rank()); }

  Dim size(int position) const { return traced().size(axis(position)); }
  Dims sizes() const { return traced().shape(); }

  /// For a lowering that repeats something along an axis. Throws if its size is free.
  Index fixed_size(int position) const {
    if (!size(position).known()) fail("", "expected a fixed size at axis ", axis(position), ", got ", type());
    return *size(position).known();
  }
};

using Values = std::vector<Value>;

/// The graph that an import builds, and what it remembers of where values came from.
class Draft {
 public:
  /// A fixed range along one axis of another value.
  struct Part {
    Value whole;
    int axis;
    Index start;
    Index end;
  };

  explicit Draft(const OpTable<Cpu>& ops) : rewrite_(Exported<Cpu>(Recording{.ops = ops_of(ops)}, {})) {}
  Draft(const Draft&) = delete;
  Draft& operator=(const Draft&) = delete;

  const Traced<Cpu>& backend() const { return rewrite_.backend(); }
  GraphData& graph() const { return rewrite_.graph(); }

  Value value_of(const TracedTensor& tensor) { return {this, traced_value("lowering", backend(), tensor)}; }

  /// A value that no node gives.
  Value add_source(const TensorType& type) { return {this, backend().recording->add_value(type)}; }

  Value add_input(const TensorType& type, const std::vector<SizeHint>& hints = {}) {
    const Value input = add_source(type);
    for (SizeHint hint : hints) {
      hint.input = std::ssize(rewrite_.inputs());
      check_hint("range_constraints", hint, type);
      backend().recording->add_hint(input.id, hint);
    }
    rewrite_.inputs().push_back(input.id);
    return input;
  }

  /// A tensor that has been added before keeps its value and its path.
  Value add_weight(const std::string& path, const AnyTensor<Cpu>& tensor) {
    if (weight_by_path_.contains(path)) return weight_by_path_.at(path);
    const auto [entry, is_new] = weight_by_identity_.try_emplace(identity_of(tensor));
    if (is_new) {
      entry->second = add_source(tensor.type());
      weight_paths_[entry->second.id] = path;
      rewrite_.parameters().push_back({path, tensor, entry->second.id});
    }
    return weight_by_path_[path] = entry->second;
  }

  /// Empty unless it is a weight.
  std::string path_of(Value value) const { return weight_paths_.contains(value.id) ? weight_paths_.at(value.id) : ""; }

  /// Adds a node. Throws if its op's shape rule refuses.
  Values call(std::string_view op, const Values& operands, const Attribute& attributes = {}) {
    expect_at_most("graph", max_graph_nodes, "nodes", std::ssize(graph().nodes) + 1);
    Node node{std::string(op), attributes};
    for (const Value& operand : operands) node.operands.push_back(operand.id);
    Values outputs;
    for (const ValueId output : backend().recording->add_node(std::move(node)).outputs) {
      outputs.push_back({this, graph().types[output].present() ? output : no_value});
    }
    return outputs;
  }

  template <class T>
  Value apply(const T& op, const Values& operands) {
    return call(T::name, operands, to_attribute(op)).front();
  }

  /// As above, for an op whose sizes were bound by `sized`.
  template <class T>
  Value apply(const T& op, const SizedCall<Traced<Cpu>>& sized) {
    Values operands;
    for (const TracedTensor& operand : sized.operands()) operands.push_back(value_of(operand));
    return apply(op, operands);
  }

  /// Drops the nodes and the weights that the outputs do not need.
  Exported<Cpu> finish(const Values& outputs) {
    for (const Value& output : outputs) graph().outputs.push_back(output.id);
    Rewrite<Cpu> pruned(std::move(rewrite_).finish());
    const GraphData& kept = pruned.graph();
    std::set<ValueId> read(kept.outputs.begin(), kept.outputs.end());
    for (const Node& node : kept.nodes) read.insert(node.operands.begin(), node.operands.end());
    for (const LeafCall& leaf : kept.leaves) read.insert(leaf.operands.begin(), leaf.operands.end());
    std::erase_if(pruned.parameters(), [&](const auto& weight) { return !read.contains(weight.value); });
    return std::move(pruned).finish();
  }

  /// So that joining all the parts of a value gives that value.
  std::map<ValueId, Part> parts;
  /// A batch's own int64 offsets, by the lengths that were computed from them.
  std::map<ValueId, Value> offsets_by_lengths;
  /// A batch's own int64 tensors, by their copies in the model's narrower type.
  std::map<ValueId, Value> wide_by_narrow;
  /// So that a number is one node, and a scalar that is used as a size is one symbol.
  std::map<std::string, Value> numbers;
  std::map<ValueId, Value> size_carriers;

 private:
  Rewrite<Cpu> rewrite_;
  std::map<std::string, Value> weight_by_path_;
  std::map<std::string, Value> weight_by_identity_;
  std::map<ValueId, std::string> weight_paths_;
};

inline TensorType Value::type() const { return draft().graph().types[id]; }
inline TracedTensor Value::traced() const { return traced_tensor(draft().backend(), id); }

}  // namespace jagrec::detail::pt2
