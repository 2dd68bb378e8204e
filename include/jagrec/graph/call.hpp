#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>
#include <tuple>
#include <utility>
#include <vector>

#include "jagrec/core/tensor.hpp"
#include "jagrec/graph/op.hpp"
#include "jagrec/graph/queue_order.hpp"
#include "jagrec/graph/step.hpp"
#include "jagrec/graph/traced.hpp"
#include "jagrec/pytree/containers.hpp"
#include "jagrec/pytree/traits.hpp"

namespace jagrec {

/// Holds the functions of tensors that release 1 lacked. They are called as `jagrec::gelu`, but their arguments do not
/// find them, so they cannot take the place of a `gelu` that a program wrote for itself.
namespace no_adl {}
using namespace no_adl;

namespace detail {

/// The operands of one call. Null stands for an absent one.
template <Backend B>
using OperandList = std::vector<const AnyTensor<B>*>;

template <Backend B, class T>
void append_operand(OperandList<B>& list, const T& operand) {
  if constexpr (TensorLeaf<T>) {
    static_assert(std::same_as<typename T::BackendType, B>,
                  "an op's operands must share a backend: in a model, give every tensor the B of the model");
    list.push_back(operand.type().present() ? &operand : nullptr);
  } else if constexpr (is_instance<T, std::optional>) {
    if (operand) {
      append_operand(list, *operand);
    } else {
      list.push_back(nullptr);
    }
  } else if constexpr (is_instance<T, std::tuple>) {
    std::apply([&](const auto&... item) { (append_operand(list, item), ...); }, operand);
  } else {
    for (const auto& item : operand) append_operand(list, item);
  }
}

template <Eager B>
std::vector<AnyTensor<B>> call_eagerly(const OpInterface& interface, const void* op, const B& backend,
                                       const OperandList<B>& operands) {
  std::vector<TensorRef> refs;
  std::vector<AnyTensor<B>> packed;
  QueueOrder<B> order(backend);
  refs.reserve(operands.size());
  for (const AnyTensor<B>* operand : operands) {
    if (operand != nullptr && operand->is_deferred()) {
      fail(interface.name, "expected operands with elements, got a deferred ", operand->type(),
           "; materialize the model first");
    }
    if (operand != nullptr && !operand->is_contiguous()) operand = &packed.emplace_back(operand->clone());
    if (operand != nullptr) order.add(*operand);
    refs.push_back(operand != nullptr ? ref_of(*operand) : TensorRef{});
  }
  std::vector<TensorRef> outputs;
  const Step step(interface, op, refs, outputs);
  std::vector<AnyTensor<B>> results(outputs.size());
  if (step.make_view()) {
    const AnyTensor<B>& whole = operands[0]->is_contiguous() ? *operands[0] : packed.front();
    const TensorState& state = state_of(whole);
    TensorState view{.type = outputs[0],
                     .address = outputs[0].address,
                     .owner = state.owner,
                     .read_only = state.read_only,
                     .storage = state.storage};
    view.parameter.frozen = state.parameter.frozen;
    results[0] = {view, whole.backend()};
    return results;
  }
  const auto allocate = [&](Index output, const TensorType& type) {
    return state_of(results[output] = AnyTensor<B>::empty(type, backend)).address;
  };
  Scratch scratch;
  order.start();
  step.run(&backend, scratch, allocate);
  order.finish();
  return results;
}

JAGREC_PRECOMPILED(std::vector<AnyTensor<Cpu>> call_eagerly(const OpInterface&, const void*, const Cpu&,
                                                            const OperandList<Cpu>&));

/// For an op whose operands are all constants, and so know of no trace: its outputs, which are constants too.
template <Eager B>
std::vector<AnyTensor<Traced<B>>> call_on_constants(const OpInterface& interface, const void* op,
                                                    const OperandList<Traced<B>>& operands) {
  std::vector<AnyTensor<B>> tensors(operands.size());
  OperandList<B> list(operands.size());
  for (std::size_t i = 0; i < operands.size(); ++i) {
    if (operands[i] == nullptr) continue;
    if (!is_constant(*operands[i])) fail(interface.name, "expected an operand that belongs to a trace");
    tensors[i] = transfer(AnyTensor<Cpu>(state_of(*operands[i]), {}), B{});
    list[i] = &tensors[i];
  }
  std::vector<AnyTensor<Traced<B>>> results;
  for (const AnyTensor<B>& output : call_eagerly(interface, op, B{}, list)) {
    const AnyTensor<Cpu> elements = transfer(output, Cpu{});
    results.emplace_back(state_of(elements), Traced<B>{});
  }
  return results;
}

template <Eager B>
std::vector<AnyTensor<Traced<B>>> record_call(const OpDefinition& definition, const void* op,
                                              const Attribute& attributes, Traced<B> backend,
                                              const OperandList<Traced<B>>& operands) {
  for (const auto* operand : operands) {
    if (!backend.recording && operand != nullptr) backend = operand->backend();
  }
  if (!backend.recording) return call_on_constants(definition, op, operands);
  Node node{.op = std::string(definition.name), .attributes = attributes};
  for (const auto* operand : operands) {
    node.operands.push_back(operand != nullptr ? traced_value(definition.name, backend, *operand) : no_value);
  }
  backend.recording->ops.add(definition);
  return traced_tensors(backend, backend.recording->add_node(std::move(node)).outputs);
}

template <Op T, Backend B>
std::vector<AnyTensor<B>> dispatch(const T& op, const B& backend, const OperandList<B>& operands) {
  if constexpr (Eager<B>) {
    return call_eagerly(interface_of<T, B>, &op, backend, operands);
  } else {
    return record_call(definition_of<T, typename B::EagerBackend>, &op, to_attribute(op), backend, operands);
  }
}

template <class First, class... Rest>
OperandList<BackendOf<First>> list_operands(const First& first, const Rest&... rest) {
  OperandList<BackendOf<First>> operands;
  append_operand(operands, first);
  (append_operand(operands, rest), ...);
  return operands;
}

template <Backend B>
const B& first_backend(std::string_view op, const OperandList<B>& operands) {
  for (const AnyTensor<B>* operand : operands) {
    if (operand != nullptr) return operand->backend();
  }
  fail(op, "expected at least one tensor, got none");
}

}  // namespace detail

/// Runs `op`, or records it under a trace, and returns its outputs. Each operand is a tensor, an optional tensor, or a
/// tuple or vector of those. The op runs with the backend value of the first tensor, so put the batch first.
template <Op T, class First, class... Rest>
std::vector<AnyTensor<detail::BackendOf<First>>> call(const T& op, const First& first, const Rest&... rest) {
  const auto operands = detail::list_operands(first, rest...);
  return detail::dispatch(op, detail::first_backend(T::name, operands), operands);
}

namespace detail {

/// `call`, for an op with one float output.
template <Op T, class First, class... Rest>
Tensor<float, BackendOf<First>> call_float(const T& op, const First& first, const Rest&... rest) {
  return Tensor<float, BackendOf<First>>(std::move(call(op, first, rest...).front()));
}

/// Outputs that all hold `T`.
template <Element T, Backend B>
std::vector<Tensor<T, B>> typed(std::vector<AnyTensor<B>> outputs) {
  std::vector<Tensor<T, B>> tensors;
  tensors.reserve(outputs.size());
  for (AnyTensor<B>& output : outputs) tensors.emplace_back(std::move(output));
  return tensors;
}

template <Element T, Backend B>
std::optional<Tensor<T, B>> if_present(const AnyTensor<B>& tensor) {
  return tensor.type().present() ? std::optional(tensor.template as<T>()) : std::nullopt;
}

}  // namespace detail
}  // namespace jagrec
