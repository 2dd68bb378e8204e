#pragma once

#include <concepts>
#include <cstddef>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include "jagrec/graph/graph.hpp"

namespace jagrec {

/// Another framework's recorder, or anything else that follows a graph: an interpreter, an exporter, a cost model.
///
///     struct Exporter {
///       using Value = std::string;   // stands for a tensor; Value{} for an absent one
///       std::vector<Value> call(const Node& node, std::span<const Value> operands);        // one for each output
///       std::vector<Value> call(const LeafCall& leaf, std::span<const Value> operands);    // optional
///     };
template <class T>
concept Tracer = std::semiregular<typename T::Value> &&
                 requires(T& tracer, const Node& node, std::span<const typename T::Value> operands) {
                   { tracer.call(node, operands) } -> std::same_as<std::vector<typename T::Value>>;
                 };

/// Calls `tracer` for each node of `graph`, in order, and returns the values of the graph's outputs. `parameters`
/// follow `parameter_paths()`, and `inputs` the leaves of `input_spec()`. A tracer that takes a LeafCall gets each
/// leaf whole, in place of its nodes. Throws if a list, or what the tracer returns, has the wrong length.
template <Tracer T, class Value = typename T::Value>
std::vector<Value> replay(const Graph& graph, T& tracer, const std::vector<typename T::Value>& parameters,
                          const std::vector<typename T::Value>& inputs) {
  const auto expect_count = [](std::string_view what, std::size_t expected, std::size_t count) {
    if (count != expected) detail::fail("replay", "expected ", expected, " values for ", what, ", got ", count);
  };
  expect_count("the parameters", graph.parameter_paths().size(), parameters.size());
  expect_count("the inputs", graph.input_spec().leaf_count(), inputs.size());
  std::vector<Value> values = parameters;
  values.insert(values.end(), inputs.begin(), inputs.end());
  values.resize(graph.types().size());

  const auto gather = [&](const std::vector<ValueId>& ids) {
    std::vector<Value> gathered;
    gathered.reserve(ids.size());
    for (const ValueId id : ids) gathered.push_back(id == no_value ? Value{} : values[id]);
    return gathered;
  };
  const auto visit = [&](const auto& step, std::string_view name) {
    const std::vector<Value> operands = gather(step.operands);
    std::vector<Value> results = tracer.call(step, std::span(operands));
    expect_count(name, step.outputs.size(), results.size());
    for (std::size_t i = 0; i < results.size(); ++i) values[step.outputs[i]] = std::move(results[i]);
  };
  [[maybe_unused]] auto leaf = graph.leaves().begin();
  for (Index node = 0; node < std::ssize(graph.nodes());) {
    if constexpr (requires { tracer.call(*leaf, std::span<const Value>()); }) {
      if (leaf != graph.leaves().end() && leaf->first_node == node) {
        visit(*leaf, leaf->name());
        node += leaf->node_count;
        ++leaf;
        continue;
      }
    }
    visit(graph.nodes()[node], graph.nodes()[node].op);
    ++node;
  }
  return gather(graph.outputs());
}

}  // namespace jagrec
