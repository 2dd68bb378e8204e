#pragma once

#include "jagrec/core/cpu.hpp"
#include "jagrec/core/tensor.hpp"
#include "jagrec/cpu/row_codec.hpp"
#include "jagrec/pytree/map.hpp"

namespace jagrec {
namespace detail {

inline AnyTensor<Cpu> initialized_tensor(const Cpu& cpu, const TensorType& type, const Initializer& initializer) {
  return make_rows(cpu, type, initializer.format, initializer.width, [&](Index row, float* numbers) {
    const Initializer own = initializer;  // A copy, which the writes below cannot alias.
    for (Index i = 0; i < own.width; ++i) numbers[i] = own.number(row, i);
  });
}

template <Eager B>
AnyTensor<B> materialize_tensor(const AnyTensor<B>& tensor, const B& backend) {
  if (!tensor.is_deferred()) return tensor;
  const Initializer& initializer = initializer_of(tensor);
  const bool is_zero = initializer.width == 0;
  AnyTensor<B> made =
      is_zero ? AnyTensor<B>::empty(tensor.type(), backend) : initialized_tensor(backend, tensor.type(), initializer);
  if (is_zero) backend.fill_zero(state_of(made).address, tensor.type().bytes());
  state_of(made).frozen = tensor.is_frozen();
  return made;
}

}  // namespace detail

/// The model with its deferred weights allocated, at the values that they would have had if they had not been
/// deferred. Weights that were shared still are.
template <class Model, class B = detail::BackendOf<Model>>
Model materialize(const Model& model, const B& backend = {}) {
  return detail::map_distinct_leaves<B>(
      model, [&](const detail::Path&, const AnyTensor<B>& leaf) { return detail::materialize_tensor(leaf, backend); });
}

}  // namespace jagrec
