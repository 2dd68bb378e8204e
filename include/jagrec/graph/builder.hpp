#pragma once

#include <concepts>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "jagrec/graph/canonicalize.hpp"
#include "jagrec/graph/exported.hpp"
#include "jagrec/graph/leaf.hpp"
#include "jagrec/graph/traced.hpp"
#include "jagrec/pytree/flatten.hpp"
#include "jagrec/pytree/map.hpp"

namespace jagrec {

/// Makes a model node by node, for an importer that knows its ops only by name. Its values are traced tensors, so the
/// library's functions and modules work on them too.
///
///     GraphBuilder builder(builtin_ops());
///     const auto x = builder.input("x", Tensor<float>::zeros({1, 13}));
///     const auto weight = builder.parameters("weight", Tensor<float>::zeros({4, 13}));
///     const auto logits = builder.call("linear", {x, weight, {}});
///     const auto scores = builder.call("jagrec.softmax", logits, {{"axis", Attribute(Index{1})}});
///     const Exported<> model = builder.finish(scores.front());
template <Eager B = Cpu>
class GraphBuilder {
 public:
  using Value = AnyTensor<Traced<B>>;

  /// `ops` are those that `call` knows.
  explicit GraphBuilder(const OpTable<B>& ops) : backend_{std::make_shared<detail::Recording>()} {
    backend_.recording->ops = detail::ops_of(ops);
    backend_.recording->graph.input_spec.type = "tuple";
  }

  GraphBuilder(const GraphBuilder&) = delete;
  GraphBuilder& operator=(const GraphBuilder&) = delete;

  /// For the functions that make a tensor from nothing, such as `arange`.
  const Traced<B>& backend() const { return backend_; }

  /// Makes the tensors of `tree`, which is a tensor, a module or any other pytree, weights of the model, with paths
  /// that begin with `path`. Returns the tree with values in their place. No elements are copied. Calls
  /// of its leaf modules are recorded as such.
  template <class Tree>
  detail::Rebound<Tree, Traced<B>> parameters(std::string_view path, const Tree& tree) {
    const auto add = [&](const detail::Path& place, const AnyTensor<B>& tensor) {
      if (!tensor.is_contiguous()) {
        detail::fail("trace", "expected contiguous parameters, got a view of columns at ", place.str());
      }
      Value value = add_source(place, tensor.type(), parameter_values_);
      backend_.recording->graph.parameter_paths.push_back(place.str());
      parameters_.push_back(tensor);
      return value;
    };
    detail::Rebound<Tree, Traced<B>> traced = detail::map_distinct_leaves<Traced<B>>(tree, add, {.root = path});
    detail::announce_leaves(backend_, traced, {.root = path});
    return traced;
  }

  /// Adds the model's next argument, which will be like `example`, as for `trace`. Its path is `args.name`, or with an
  /// empty name its position. Returns the example with values in place of its tensors.
  template <class Tree>
  detail::Rebound<Tree, Traced<B>> input(std::string_view name, const Tree& example) {
    pytree::Spec& arguments = recording().graph.input_spec;
    input_names_.push_back(name.empty() ? detail::text(input_names_.size()) : std::string(name));
    has_names_ = has_names_ || !name.empty();
    arguments.children.push_back(pytree::spec(example));
    const auto add = [&](const detail::Path& place, const AnyTensor<B>& tensor) {
      return add_input(place, detail::state_of(tensor));
    };
    const std::string path = detail::join_path(detail::input_root, input_names_.back());
    return detail::map_leaves<Traced<B>>(example, add, {.root = path});
  }

  /// Adds a node, and returns its outputs. An empty Value stands for an optional operand that is left out, and
  /// attributes that are left out have their defaults. Throws if the op is unknown, or its shape rule refuses.
  std::vector<Value> call(std::string_view op, const std::vector<Value>& operands,
                          const Attribute::Record& attributes = {}) {
    Node node{std::string(op), attributes.size() > 0 ? Attribute(attributes) : Attribute()};
    for (const Value& operand : operands) node.operands.push_back(detail::traced_value(op, backend_, operand));
    return detail::traced_tensors(backend_, recording().add_node(std::move(node)).outputs);
  }

  /// The model that returns `result`, a pytree of values. Nodes that it does not need are dropped. It may be called
  /// once.
  template <class Result>
  Exported<B> finish(const Result& result) {
    static_assert(std::same_as<detail::BackendOf<Result>, Traced<B>>,
                  "a traced model must return tensors computed from its fields and arguments");
    std::vector<Value> outputs;
    recording().graph.output_spec = detail::flatten_into(result, outputs);
    return finish_with(outputs);
  }

 private:
  detail::Recording& recording() const {
    if (is_finished_) detail::fail("GraphBuilder", "expected a builder that has not finished");
    return *backend_.recording;
  }

  Value add_source(const detail::Path& path, const TensorType& type, std::vector<ValueId>& sources) {
    if (!type.present()) detail::fail("trace", "expected a tensor at ", path.str(), ", got none");
    return detail::traced_tensor(backend_, sources.emplace_back(recording().add_value(type)));
  }

  /// Unless the example's hints say otherwise, batch sizes and id counts are free, while widths are as in the example.
  Value add_input(const detail::Path& path, const detail::TensorState& example) {
    const std::vector<SizeHint> hints = example.trace.hints ? example.trace.hints->hints : std::vector<SizeHint>();
    TensorType type = example.type;
    if (type.shape.rank() > 0) type.shape = type.shape.with_size(example.trace.batch_axis, dynamic);
    for (const SizeHint& hint : hints) {
      type.shape = type.shape.with_size(hint.axis, hint.kind == SizeKind::static_size ? hint.size.min : dynamic);
    }
    Value value = add_source(path, type, input_values_);
    for (SizeHint hint : hints) {
      hint.input = std::ssize(example_types_);
      recording().add_hint(input_values_.back(), hint);
    }
    example_types_.push_back({example.type});
    return value;
  }

  Exported<B> finish_with(const std::vector<Value>& outputs) {
    detail::GraphData& graph = recording().graph;
    if (has_names_) graph.input_spec.names = input_names_;
    graph.input_spec.names.expect_unique("GraphBuilder", "input names");
    detail::HintChecker("trace", graph.input_spec, example_types_)
        .check(graph.hints, detail::first_hint_with_name(graph.hints));
    graph.outputs.clear();
    for (const Value& output : outputs) {
      if (!output.type().present()) detail::fail("trace", "expected the model to return tensors, got an absent one");
      graph.outputs.push_back(detail::traced_value("trace", backend_, output));
    }
    is_finished_ = true;
    std::vector<ValueId> sources = parameter_values_;
    sources.insert(sources.end(), input_values_.begin(), input_values_.end());
    detail::Canonicalizer(graph).run(sources);
    return {std::move(*backend_.recording), std::move(parameters_)};
  }

  Traced<B> backend_;
  std::vector<AnyTensor<B>> parameters_;
  std::vector<ValueId> parameter_values_;
  std::vector<ValueId> input_values_;
  std::vector<TensorRef> example_types_;
  std::vector<std::string> input_names_;
  bool has_names_ = false;
  bool is_finished_ = false;
};

}  // namespace jagrec
