#pragma once

#include <concepts>
#include <memory>
#include <tuple>
#include <utility>
#include <vector>

#include "jagrec/graph/canonicalize.hpp"
#include "jagrec/graph/exported.hpp"
#include "jagrec/graph/leaf.hpp"
#include "jagrec/graph/traced.hpp"
#include "jagrec/pytree/flatten.hpp"
#include "jagrec/pytree/map.hpp"

namespace jagrec {
namespace detail {

/// An input's type in the graph. Unless its hints say otherwise, batch sizes and id counts are free, while widths are
/// as in the example. The hints are added to `hints`.
inline TensorType generalize(const TensorState& example, Index input, std::vector<SizeHint>& hints) {
  TensorType type = example.type;
  if (type.shape.rank() > 0) type.shape = type.shape.with_size(example.batch_axis, dynamic);
  if (!example.hints) return type;
  for (const SizeHint& hint : example.hints->hints) {
    type.shape = type.shape.with_size(hint.axis, hint.kind == SizeKind::static_size ? hint.size.min : dynamic);
    hints.emplace_back(hint).input = input;
  }
  return type;
}

}  // namespace detail

/// Records what `model(arguments...)` computes. The model and the arguments are pytrees templated on their backend;
/// they are copied onto `Traced<B>`, so no element is read, nothing is changed, and a deferred model will do.
///
/// The graph serves any arguments with the same structure and element types, at any batch size and in any key order.
/// A plain tensor's batch axis is its first; `mark_dynamic` and its kin say otherwise. Whatever in the arguments is not
/// a tensor is fixed at its value here.
template <class Model, class... Arguments>
auto trace(const Model& model, const Arguments&... arguments) {
  using B = detail::BackendOf<std::tuple<Model, Arguments...>>;
  const Traced<B> backend{std::make_shared<detail::Recording<B>>()};
  detail::GraphData& graph = backend.recording->graph;
  const auto add_source = [&](const detail::Path& path, const TensorType& type) {
    if (!type.present()) detail::fail("trace", "expected a tensor at ", path.str(), ", got none");
    return detail::traced_tensor(backend, backend.recording->add_value(type));
  };

  std::vector<AnyTensor<B>> parameters;
  const auto traced_model =
      detail::map_distinct_leaves<Traced<B>>(model, [&](const detail::Path& path, const AnyTensor<B>& parameter) {
        if (!parameter.is_contiguous()) {
          detail::fail("trace", "expected contiguous parameters, got a view of columns at ", path.str());
        }
        graph.parameter_paths.push_back(path.str());
        parameters.push_back(parameter);
        return add_source(path, parameter.type());
      });
  detail::announce_leaves(backend, traced_model, {});

  const std::tuple<Arguments...> examples(arguments...);
  graph.input_spec = pytree::spec(examples);
  std::vector<TensorRef> example_types;
  const auto add_input = [&](const detail::Path& path, const AnyTensor<B>& example) {
    example_types.push_back({example.type()});
    return add_source(path, detail::generalize(detail::state_of(example), std::ssize(example_types) - 1, graph.hints));
  };
  const auto inputs = detail::map_leaves<Traced<B>>(examples, add_input, {.root = detail::input_root});
  detail::HintChecker("trace", graph.input_spec, example_types)
      .check(graph.hints, detail::first_namesakes(graph.hints));

  std::vector<AnyTensor<Traced<B>>> outputs;
  static_assert(std::invocable<decltype(traced_model)&, const detail::Rebound<Arguments, Traced<B>>&...>,
                "trace cannot call this model with these arguments: make it a template on B, with a const operator() "
                "whose parameters have that B");
  const auto result = std::apply(traced_model, inputs);
  static_assert(std::same_as<detail::BackendOf<std::remove_const_t<decltype(result)>>, Traced<B>>,
                "a traced model must return tensors computed from its fields and arguments");
  graph.output_spec = detail::flatten_into(result, outputs);
  for (const auto& output : outputs) {
    if (!output.type().present()) detail::fail("trace", "expected the model to return tensors, got an absent one");
    graph.outputs.push_back(detail::traced_value("trace", backend, output));
  }
  detail::canonicalize(graph);
  return Exported<B>(std::move(*backend.recording), std::move(parameters));
}

}  // namespace jagrec
