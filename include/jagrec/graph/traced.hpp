#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "jagrec/core/any_tensor.hpp"
#include "jagrec/graph/constant.hpp"
#include "jagrec/graph/recording.hpp"

namespace jagrec {

/// The backend on which `trace` runs a model: ops add nodes to a graph that `B` will run. Its tensors have a type but
/// no data, and their sizes are symbolic, so code that reads their elements or branches on their sizes does not
/// compile.
template <Eager B>
struct Traced {
  using EagerBackend = B;
  std::shared_ptr<detail::Recording> recording{};
};

namespace detail {

/// The tensor that stands for a value of the recording.
template <Eager B>
AnyTensor<Traced<B>> traced_tensor(const Traced<B>& backend, ValueId value) {
  if (value == no_value) return {};
  if (value >= std::ssize(backend.recording->graph.types))
    fail("trace", "expected a tensor of a trace that has not ended");
  if (!backend.recording->graph.types[value].present()) return {};
  return {{.type = backend.recording->graph.types[value], .trace = {.value = value}}, backend};
}

template <Eager B>
std::vector<AnyTensor<Traced<B>>> traced_tensors(const Traced<B>& backend, const std::vector<ValueId>& values) {
  std::vector<AnyTensor<Traced<B>>> tensors;
  tensors.reserve(values.size());
  for (const ValueId value : values) tensors.push_back(traced_tensor(backend, value));
  return tensors;
}

/// Whether the model made it from elements, in its forward. It holds those on the host, and has no value yet.
template <Eager B>
bool is_constant(const AnyTensor<Traced<B>>& tensor) {
  return state_of(tensor).owner != nullptr;
}

/// The inverse of `traced_tensor`. A constant is recorded here. Throws for a tensor of another recording.
template <Eager B>
ValueId traced_value(std::string_view operation, const Traced<B>& backend, const AnyTensor<Traced<B>>& tensor) {
  if (backend.recording && is_constant(tensor)) {
    backend.recording->ops.add(definition_of<TensorConstant, B>);
    const Attribute attributes = to_attribute(TensorConstant(ref_of(tensor)));
    return backend.recording->add_node({std::string(TensorConstant::name), attributes}).outputs.front();
  }
  if (tensor.type().present() && (!backend.recording || tensor.backend().recording != backend.recording)) {
    fail(operation, "expected a tensor of this trace, got a ", tensor.type(), " from elsewhere");
  }
  return state_of(tensor).trace.value;
}

/// For a gradient rule that involves other ranks: the node that made `tensor` runs even if this rank has no use for it,
/// and in the order of these calls.
template <Eager B>
void keep(const AnyTensor<Traced<B>>& tensor) {
  tensor.backend().recording->kept.push_back(state_of(tensor).trace.value);
}

}  // namespace detail
}  // namespace jagrec
