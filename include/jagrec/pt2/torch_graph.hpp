#pragma once

#include <map>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "jagrec/pt2/archive.hpp"

namespace jagrec::detail::pt2 {

/// One call in PyTorch's graph.
struct FxNode {
  /// Without its overload, and for an op that works in place that of the one which does not: `aten.add`.
  std::string op{};
  std::string overload{};
  bool is_in_place = false;
  /// By name, in order. One that has its default is left out.
  Attribute::Record arguments{};
  /// The name of each result, with those of a list one after another. Empty for a None.
  std::vector<std::string> results{};
  /// What tells the names within an inlined graph from those outside it. `results` have it already.
  std::string scope{};
  std::string module{};
  std::string traceback{};

  /// The names that its arguments refer to.
  std::vector<std::string> reads() const {
    std::vector<std::string> names;
    for (const Attribute& argument : arguments.values()) {
      for (const Attribute& item : items_of(argument)) {
        if (const std::string name = name_in(item); !name.empty()) names.push_back(scope + name);
      }
    }
    return names;
  }
};

/// The op of a node that stands for all those of one call of a module that has `ir_metadata`. Its `signature` is
/// the call's.
inline constexpr std::string_view preserved_call_op = "torchrec.preserved_call";

/// An archive's graph as one list of nodes.
class TorchGraph {
 public:
  TorchGraph(const Archive& archive, const Dict<std::string>& module_metadata) : archive_(archive) {
    const Attribute& module = archive.program()["graph_module"];
    add_graph(module["graph"], "");
    add_preserved_calls(module["module_call_graph"], module_metadata);
  }

  const std::vector<FxNode>& nodes() const { return nodes_; }

  /// A tensor's TensorMeta, or null.
  Attribute tensor_meta(const std::string& name) const { return value_or_null(tensors_, name); }

  /// A size's SymInt, or null.
  Attribute size_meta(const std::string& name) const { return value_or_null(sizes_, name); }

  /// For each node, whether `needed` depends on it. That set gains all that those nodes read.
  std::vector<bool> find_needed(std::set<std::string>& needed) const {
    std::vector<bool> is_needed(nodes_.size());
    std::set<std::string> provided;  // By a later node, as a preserved call's results are.
    for (std::size_t i = nodes_.size(); i-- > 0;) {
      for (const std::string& result : nodes_[i].results) {
        if (needed.contains(result) && provided.insert(result).second) is_needed[i] = true;
      }
      if (!is_needed[i]) continue;
      for (const std::string& name : nodes_[i].reads()) needed.insert(name);
    }
    return is_needed;
  }

 private:
  using Metas = std::map<std::string, Attribute>;

  static Attribute value_or_null(const Metas& metas, const std::string& name) {
    return metas.contains(name) ? metas.at(name) : Attribute();
  }

  static Attribute::List all_items(const Attribute& arguments) {
    Attribute::List items;
    for (const Attribute& argument : arguments.list()) {
      for (const Attribute& item : items_of(argument)) items.push_back(item);
    }
    return items;
  }

  void add_graph(const Attribute& graph, const std::string& scope) {
    for (const auto& [name, meta] : graph["tensor_values"].record()) tensors_[scope + name] = meta;
    for (const auto& [name, meta] : graph["sym_int_values"].record()) sizes_[scope + name] = meta;
    for (const Attribute& stored : graph["nodes"].list()) {
      FxNode node = read_node(stored, scope);
      if (node.op == "higher_order.wrap_with_set_grad_enabled") {
        inline_graph(node);
      } else {
        nodes_.push_back(std::move(node));
      }
    }
  }

  FxNode read_node(const Attribute& stored, const std::string& scope) const {
    FxNode node{.op = stored["target"].string(), .scope = scope};
    if (constexpr std::string_view prefix = "torch.ops."; node.op.starts_with(prefix)) {
      node.op.erase(0, prefix.size());
      if (const std::size_t dot = node.op.rfind('.'); dot != node.op.find('.')) {
        node.overload = node.op.substr(dot + 1);
        node.op.erase(dot);
      }
    }
    if (node.op.starts_with("aten.__i") && node.op != "aten.__invert__") {
      node.is_in_place = true;
      node.op.erase(node.op.find('i'), 1);
    } else if (node.op.starts_with("aten.") && node.op.ends_with('_') && !node.op.ends_with("__")) {
      node.is_in_place = true;
      node.op.pop_back();
    }

    std::vector<std::string> names;
    Attribute::List arguments;
    for (const Attribute& input : stored["inputs"].list()) {
      names.push_back(input["name"].string().empty() ? text(names.size()) : input["name"].string());
      arguments.push_back(input["arg"]);
    }
    node.arguments = {std::move(names), std::move(arguments)};
    for (const Attribute& item : all_items(stored["outputs"])) {
      node.results.push_back(name_in(item).empty() ? "" : scope + name_in(item));
    }
    if (const Attribute stack = field_or_null(stored["metadata"], "nn_module_stack"); !stack.is_null()) {
      node.module = archive_.own_path(innermost_module(stack.string()));
    }
    if (const Attribute trace = field_or_null(stored["metadata"], "stack_trace"); !trace.is_null()) {
      node.traceback = trace.string();
    }
    return node;
  }

  /// The body of a `with torch.no_grad()`. The call's arguments are the mode, the graph, and then that graph's own.
  void inline_graph(const FxNode& call) {
    const Attribute::List& arguments = call.arguments.values();
    const Attribute& body = call.arguments["1"]["as_graph"]["graph"];
    const Attribute::List inputs = all_items(body["inputs"]);
    const Attribute::List outputs = all_items(body["outputs"]);
    if (inputs.size() + 2 != arguments.size() || outputs.size() > call.results.size()) {
      fail(call.op, "expected the inputs and the outputs of its graph");
    }
    const std::string scope = text(++inlined_count_, ':');
    const auto add_alias = [&](const Attribute& from, const std::string& from_scope, const std::string& to) {
      nodes_.push_back({.op = "aten.alias", .arguments = {{"self", from}}, .results = {to}, .scope = from_scope});
    };
    for (std::size_t i = 0; i < inputs.size(); ++i) add_alias(arguments[i + 2], call.scope, scope + name_in(inputs[i]));
    add_graph(body, scope);
    for (std::size_t i = 0; i < outputs.size(); ++i) add_alias(outputs[i], scope, call.results[i]);
  }

  /// Puts a node for each outermost such call after the last that gives one of its results, which is then not needed.
  void add_preserved_calls(const Attribute& calls, const Dict<std::string>& module_metadata) {
    std::map<std::string, std::size_t> producers;
    for (std::size_t i = 0; i < nodes_.size(); ++i) {
      for (const std::string& result : nodes_[i].results) producers[result] = i;
    }
    std::multimap<std::size_t, FxNode> added;
    std::set<std::string> preserved;
    const auto is_within_one = [&](std::string path) {
      while (path.find('.') != std::string::npos) {
        if (preserved.contains(path.erase(path.rfind('.')))) return true;
      }
      return false;
    };
    for (const Attribute& call : calls.list()) {
      const std::string path = call["fqn"].string().substr(0, call["fqn"].string().find('@'));
      expect_at_most("module_call_graph", max_path_bytes, "bytes in a path", std::ssize(path));
      const Attribute& signature = call["signature"];
      if (path.empty() || signature.is_null() || !module_metadata.contains(path) || is_within_one(path)) continue;
      preserved.insert(path);
      FxNode node{.op = std::string(preserved_call_op), .module = path};
      node.arguments = {{"inputs", Attribute(Attribute::Record{{"as_optional_tensors", signature["inputs"]}})},
                        {"signature", Attribute(Attribute::Record{{"as_signature", signature}})}};
      const std::vector<std::string> read = node.reads();
      std::size_t place = 0;
      for (const std::string& name : read) place = std::max(place, producers[name]);
      for (const Attribute& item : all_items(signature["outputs"])) {
        // What the module passes on, or computes for a batch as a cache, keeps the node that it has.
        const Attribute meta = tensor_meta(name_in(item));
        const bool is_own =
            !meta.is_null() && is_floating(type_of(meta).dtype) && std::ranges::find(read, name_in(item)) == read.end();
        node.results.push_back(is_own ? name_in(item) : "");
        if (is_own) place = std::max(place, producers[name_in(item)]);
      }
      added.emplace(place, std::move(node));
    }
    std::vector<FxNode> merged;
    for (std::size_t i = 0; i < nodes_.size(); ++i) {
      merged.push_back(std::move(nodes_[i]));
      for (auto [next, end] = added.equal_range(i); next != end; ++next) merged.push_back(std::move(next->second));
    }
    nodes_ = std::move(merged);
  }

  const Archive& archive_;
  std::vector<FxNode> nodes_;
  Metas tensors_;
  Metas sizes_;
  Index inlined_count_ = 0;
};

}  // namespace jagrec::detail::pt2
