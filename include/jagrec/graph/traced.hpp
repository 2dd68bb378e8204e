#pragma once

#include <cstddef>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "jagrec/core/any_tensor.hpp"
#include "jagrec/graph/graph.hpp"
#include "jagrec/graph/op.hpp"

namespace jagrec {
namespace detail {

/// A pytree whose leaves are values of a graph.
struct TracedTree {
  pytree::Spec spec{};
  std::vector<ValueId> values{};

  bool operator==(const TracedTree& other) const { return values == other.values && spec == other.spec; }

  std::size_t hash() const {
    std::size_t seed = spec.hash();
    for (const ValueId value : values) seed = combine_hashes(seed, value);
    return seed;
  }
};

/// A leaf module of the model that is being traced. Its address only tells it from others that are the same in all
/// else.
struct KnownModule {
  std::string path;
  std::string_view name;
  const void* address;
  TracedTree tree;
};

/// Under the hashes of their trees, so that a call is not compared with every module of a large model.
using KnownModules = std::map<std::size_t, std::vector<KnownModule>>;

/// A graph under construction, and the ops that it has used.
template <Eager B>
struct Recording {
  // Not an aggregate: g++ 12 crashes on default member initializers here in a program that has two backends.
  Recording() = default;
  Recording(GraphData start, OpTable<B> known) : graph(std::move(start)), ops(std::move(known)) {}

  GraphData graph;
  OpTable<B> ops;
  KnownModules modules;
  std::vector<ValueId> kept;  // See `keep`.

  ValueId add_value(const TensorType& type) {
    graph.types.push_back(type);
    return std::ssize(graph.types) - 1;
  }

  /// Appends a node. Its op's shape rule checks the operands and gives it its outputs.
  const Node& add_node(Node node) {
    std::vector<TensorRef> operands;
    for (const ValueId operand : node.operands) {
      if (operand < no_value || operand >= std::ssize(graph.types)) {
        fail(node.op, "expected operands among the ", graph.types.size(), " earlier values, got %", operand);
      }
      operands.push_back({operand == no_value ? TensorType{} : graph.types[operand]});
    }
    std::vector<TensorRef> outputs;
    instantiate(ops, node).infer(Signature(node.op, operands, outputs, /*tracing=*/true));
    node.outputs.clear();
    for (const TensorRef& output : outputs) node.outputs.push_back(add_value(output));
    return graph.nodes.emplace_back(std::move(node));
  }
};

}  // namespace detail

/// The backend on which `trace` runs a model: ops add nodes to a graph that `B` will run. Its tensors have a type but
/// no data, and code that reads their elements or sizes does not compile.
template <Eager B>
struct Traced {
  using EagerBackend = B;
  std::shared_ptr<detail::Recording<B>> recording{};
};

namespace detail {

/// The tensor that stands for a value of the recording.
template <Eager B>
AnyTensor<Traced<B>> traced_tensor(const Traced<B>& backend, ValueId value) {
  if (value == no_value || !backend.recording->graph.types[value].present()) return {};
  return {{.type = backend.recording->graph.types[value], .value = value}, backend};
}

/// The inverse of `traced_tensor`. Throws for a tensor that is not of this recording.
template <Eager B>
ValueId traced_value(std::string_view operation, const Traced<B>& backend, const AnyTensor<Traced<B>>& tensor) {
  if (tensor.type().present() && (!backend.recording || tensor.backend().recording != backend.recording)) {
    fail(operation, "expected a tensor of this trace, got a ", tensor.type(), " from elsewhere");
  }
  return state_of(tensor).value;
}

/// For a gradient rule that involves other ranks: the node that made `tensor` runs even if this rank has no use for it,
/// and in the order of these calls.
template <Eager B>
void keep(const AnyTensor<Traced<B>>& tensor) {
  tensor.backend().recording->kept.push_back(state_of(tensor).value);
}

}  // namespace detail
}  // namespace jagrec
