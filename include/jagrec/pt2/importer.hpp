#pragma once

#include <functional>
#include <map>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "jagrec/pt2/inputs.hpp"
#include "jagrec/pt2/lowerings.hpp"
#include "jagrec/pt2/mutation.hpp"

namespace jagrec::detail::pt2 {

/// Every op that could not be lowered, grouped by op and reason, with the places that use it.
class Refusals {
 public:
  void add(const FxNode& node, const std::string& reason) {
    const std::string line = source_line(node.traceback);
    const std::string place =
        text("in ", node.module.empty() ? "the model's own forward" : node.module, line.empty() ? "" : ", at ", line);
    constexpr std::size_t longest = 400;  // Each may quote the file.
    const std::string op = text(node.op, node.is_in_place ? "_" : "", node.overload.empty() ? "" : ".", node.overload);
    places_[text(op.substr(0, longest), ": ", reason.substr(0, longest))].insert(place.substr(0, longest));
  }

  void throw_if_any() const {
    if (places_.empty()) return;
    constexpr std::size_t most_places = 10;
    std::string report = text(places_.size(), places_.size() == 1 ? " op" : " ops", " cannot be imported:");
    for (const auto& [problem, places] : places_) {
      report += text("\n  ", problem);
      for (std::size_t shown = 0; const std::string& place : places) {
        if (shown++ < most_places) report += text("\n    ", place);
      }
      if (places.size() > most_places) report += text("\n    and in ", places.size() - most_places, " more places");
    }
    fail("", report);
  }

 private:
  std::map<std::string, std::set<std::string>> places_;
};

/// Lowers the nodes that an archive's outputs need, in order. So assertions, which give nothing, are dropped.
class Importer {
 public:
  /// The user's lowerings, by an op's name with or without its overload.
  using OwnRules = std::map<std::string, std::function<Results(Call&)>>;

  Importer(Archive& archive, const OpTable<Cpu>& ops, const LeafTable<Cpu>& leaves, OwnRules own_rules)
      : metadata_(archive.module_metadata()),
        graph_(archive, metadata_),
        draft_(ops),
        import_{archive, graph_, metadata_, leaves, draft_},
        own_rules_(std::move(own_rules)) {}

  Exported<Cpu> run() && {
    const Attribute& module = import_.archive.program()["graph_module"];
    InputBuilder(import_).add(read_inputs(module));
    const Attribute::List results = read_outputs(module["signature"]["output_specs"]);
    std::set<std::string> outputs;
    for (const Attribute& result : results) outputs.insert(name_in(result));
    outputs.erase("");
    std::set<std::string> needed = outputs;
    const std::vector<bool> is_needed = graph_.find_needed(needed);

    refuse_state(module["signature"]["output_specs"], is_needed, outputs, needed);
    for (std::size_t i = 0; i < is_needed.size(); ++i) {
      if (is_needed[i]) lower(graph_.nodes()[i], needed);
    }
    refusals_.throw_if_any();

    const auto tensor = [&](const Attribute& item) { return output_named(name_in(item)); };
    const TreespecReader reader(field_or_null(module, "treespec_namedtuple_fields"));
    const Tree result = TreeBuilder(results, tensor).build(reader.read_root(import_.archive.signature()["out_spec"]));
    if (result.leaves.empty()) fail("outputs", "expected the model to return a tensor, got none");
    draft_.graph().output_spec = result.spec;
    return draft_.finish(result.leaves);
  }

 private:
  /// Notes which of the graph's inputs are weights, and returns the others.
  Attribute::List read_inputs(const Attribute& module) {
    const Attribute::List inputs = module["graph"]["inputs"].list();
    const Attribute::List specs = module["signature"]["input_specs"].list();
    if (inputs.size() != specs.size()) fail("input_specs", "expected ", inputs.size(), ", got ", specs.size());
    Attribute::List arguments;
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      const std::string& kind = tag_of(specs[i]);
      if (kind == "user_input" || kind == "constant_input") arguments.push_back(inputs[i]);
      if (kind == "parameter" || kind == "buffer" || kind == "tensor_constant") {
        import_.weight_paths[name_in(inputs[i])] = import_.archive.own_path(specs[i][kind][kind + "_name"].string());
      }
    }
    return arguments;
  }

  static Attribute::List read_outputs(const Attribute& specs) {
    Attribute::List results;
    for (const Attribute& spec : specs.list()) {
      if (tag_of(spec) == "user_output") results.push_back(member_of(spec)["arg"]);
    }
    return results;
  }

  /// Refuses the writes that a graph without state would lose. One to a weight that no output depends on is harmless.
  void refuse_state(const Attribute& output_specs, const std::vector<bool>& is_needed,
                    const std::set<std::string>& outputs, const std::set<std::string>& needed) {
    std::map<std::string, std::string> weights = import_.weight_paths;
    std::erase_if(weights, [&](const auto& weight) { return !needed.contains(weight.first); });
    for (const auto& [node, reason] : find_lost_writes(graph_.nodes(), is_needed, outputs, weights)) {
      refusals_.add(graph_.nodes()[node], reason);
    }
    std::set<std::string> paths;
    for (const auto& [name, path] : weights) paths.insert(path);
    for (const Attribute& spec : output_specs.list()) {
      const std::string& kind = tag_of(spec);
      if (kind != "buffer_mutation" && kind != "parameter_mutation") continue;
      const std::string field = kind == "buffer_mutation" ? "buffer_name" : "parameter_name";
      const std::string path = import_.archive.own_path(spec[kind][field].string());
      if (paths.contains(path))
        refusals_.add({.op = kind}, text("it changes ", path, ", and a program keeps no state"));
    }
  }

  void lower(const FxNode& node, const std::set<std::string>& needed) {
    try {
      const Results results = apply_rule(node);
      for (std::size_t i = 0; i < node.results.size(); ++i) {
        if (node.results[i].empty() || !needed.contains(node.results[i])) continue;
        if (i >= results.items.size()) fail("", "jagrec does not compute its result ", i);
        import_.bind(node.results[i], conformed(results.items[i], graph_.tensor_meta(node.results[i])));
      }
    } catch (const Error& error) {
      if (error.kind() != ErrorKind::bad_request) throw;  // A weight that cannot be read is not the op's fault.
      expect_at_most("graph", max_graph_nodes, "nodes", std::ssize(draft_.graph().nodes) + 1);
      refusals_.add(node, error.what());
      for (const std::string& result : node.results) add_stand_in(result);
    }
  }

  Results apply_rule(const FxNode& node) {
    Call call(import_, node);
    for (const std::string& name : {text(node.op, '.', node.overload), node.op}) {
      if (own_rules_.contains(name)) return own_rules_.at(name)(call);
    }
    if (!table_.rules().contains(node.op)) {
      const bool may_decompose = node.op.starts_with("aten.") && !import_.archive.is_from_jagrec_export();
      fail("", "jagrec has no lowering for it", may_decompose ? "; run_decompositions() may replace it" : "");
    }
    Results results = table_.rules().at(node.op)(call);
    if (const Keys unread(call.unread()); !unread.empty())
      fail("", "jagrec has no lowering for its arguments ", unread);
    return results;
  }

  /// With the element type and the fixed sizes that PyTorch found, but for float32 in place of float64.
  static Lowered conformed(const Lowered& result, const Attribute& meta) {
    if (meta.is_null()) {
      if (!result.size && result.tensor.rank() != 0) fail("", "expected a number, got ", result.tensor.type());
      return result;
    }
    const TensorType wanted = type_of(meta);
    Value x = result.tensor;
    if (!may_equal(x.type().shape, wanted.shape)) fail("", "expected a result of ", wanted, ", got ", x.type());
    if (x.dtype() != wanted.dtype) x = convert(x, wanted.dtype == DType::float64 ? DType::float32 : wanted.dtype);
    Dims sizes = x.sizes();
    for (int axis = 0; axis < sizes.rank(); ++axis) {
      if (wanted.shape[axis] != dynamic) sizes[axis] = wanted.shape[axis];
    }
    return reshape(x, sizes);
  }

  /// For the result of an op that was refused, so that the ops after it can be tried too.
  void add_stand_in(const std::string& name) {
    TensorType type{DType::int64, {}};
    try {
      if (const Attribute meta = graph_.tensor_meta(name); !meta.is_null()) type = type_of(meta);
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): that is what the op was refused for.
    }
    import_.lowered[name] = draft_.add_source(type);
  }

  Value output_named(const std::string& name) {
    const Lowered result = import_.find(name);
    if (result.size) return scalar_of(draft_, *result.size);
    const Attribute meta = graph_.tensor_meta(name);
    return meta.is_null() ? result.tensor : cast(result.tensor, type_of(meta).dtype);
  }

  Dict<std::string> metadata_;
  TorchGraph graph_;
  Draft draft_;
  Import import_;
  OwnRules own_rules_;
  Lowerings table_ = builtin_lowerings();
  Refusals refusals_;
};

}  // namespace jagrec::detail::pt2
