#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <tuple>
#include <utility>
#include <vector>

#include "jagrec/core/tensor.hpp"
#include "jagrec/graph/op.hpp"
#include "jagrec/graph/traced.hpp"
#include "jagrec/pytree/containers.hpp"
#include "jagrec/pytree/traits.hpp"

namespace jagrec {
namespace detail {

/// The operands of one call. Null stands for an absent one.
template <Backend B>
using OperandList = std::vector<const AnyTensor<B>*>;

template <Backend B, class T>
void append_operand(OperandList<B>& list, const T& operand) {
  if constexpr (Leaf<T>) {
    static_assert(std::same_as<typename T::BackendType, B>,
                  "an op's operands must share a backend: under a trace, keep every tensor in the model's fields");
    list.push_back(operand.type().present() ? &operand : nullptr);
  } else if constexpr (is_instance<T, std::optional>) {
    operand ? append_operand(list, *operand) : list.push_back(nullptr);
  } else if constexpr (is_instance<T, std::tuple>) {
    std::apply([&](const auto&... item) { (append_operand(list, item), ...); }, operand);
  } else {
    for (const auto& item : operand) append_operand(list, item);
  }
}

/// Operands as kernels take them: contiguous, and with their elements at hand.
template <Eager B>
class OperandRefs {
 public:
  OperandRefs(std::string_view op, const OperandList<B>& operands) {
    refs_.reserve(operands.size());
    for (const AnyTensor<B>* operand : operands) {
      if (operand != nullptr && operand->is_deferred()) {
        fail(op, "expected operands with elements, got a deferred ", operand->type(), "; materialize the model first");
      }
      if (operand != nullptr && !operand->is_contiguous()) operand = &packed_.emplace_back(operand->clone());
      refs_.push_back(operand != nullptr ? ref_of(*operand) : TensorRef{});
    }
  }

  std::span<const TensorRef> get() const { return refs_; }

 private:
  std::vector<TensorRef> refs_;
  std::vector<AnyTensor<B>> packed_;
};

template <Op T, Eager B>
std::vector<AnyTensor<B>> dispatch(const T& op, const B& backend, const OperandList<B>& operands) {
  const OperandRefs<B> refs(T::name, operands);
  std::vector<TensorRef> outputs;
  op.infer(Signature(T::name, refs.get(), outputs, /*tracing=*/false));

  std::vector<AnyTensor<B>> results;
  results.reserve(outputs.size());
  for (TensorRef& output : outputs) {
    results.push_back(output.present() ? AnyTensor<B>::empty(output, backend) : AnyTensor<B>());
    output = ref_of(results.back());
  }
  Scratch scratch;
  run_kernel(op, backend, {refs.get(), outputs, scratch});
  for (std::size_t i = 0; i < outputs.size(); ++i) state_of(results[i]).type.shape = outputs[i].shape;
  return results;
}

template <Op T, Eager B>
std::vector<AnyTensor<Traced<B>>> dispatch(const T& op, const Traced<B>& backend,
                                           const OperandList<Traced<B>>& operands) {
  if (!backend.recording) fail(T::name, "expected a first operand that belongs to a trace");
  Node node{.op = std::string(T::name), .attributes = to_attribute(op)};
  for (const auto* operand : operands) {
    node.operands.push_back(operand != nullptr ? traced_value(T::name, backend, *operand) : no_value);
  }
  backend.recording->ops.template add<T>();
  std::vector<AnyTensor<Traced<B>>> results;
  for (const ValueId output : backend.recording->add_node(std::move(node), op).outputs) {
    results.push_back(traced_tensor(backend, output));
  }
  return results;
}

}  // namespace detail

/// Runs `op`, or records it under a trace, and returns its outputs. Each operand is a tensor, an optional tensor, or a
/// tuple or vector of those. The op runs with the backend value of the first tensor, so put the batch first.
template <Op T, class First, class... Rest>
std::vector<AnyTensor<detail::BackendOf<First>>> call(const T& op, const First& first, const Rest&... rest) {
  using B = detail::BackendOf<First>;
  detail::OperandList<B> operands;
  detail::append_operand(operands, first);
  (detail::append_operand(operands, rest), ...);
  for (const AnyTensor<B>* operand : operands) {
    if (operand != nullptr) return detail::dispatch(op, operand->backend(), operands);
  }
  detail::fail(T::name, "expected at least one tensor, got none");
}

namespace detail {

/// `call`, for an op with one float output.
template <Op T, class First, class... Rest>
Tensor<float, BackendOf<First>> call_float(const T& op, const First& first, const Rest&... rest) {
  return Tensor<float, BackendOf<First>>(std::move(call(op, first, rest...).front()));
}

template <Element T, Backend B>
std::optional<Tensor<T, B>> if_present(const AnyTensor<B>& tensor) {
  return tensor.type().present() ? std::optional(tensor.template as<T>()) : std::nullopt;
}

}  // namespace detail
}  // namespace jagrec
