#pragma once

#include "jagrec/core/cpu.hpp"
#include "jagrec/core/tensor.hpp"
#include "jagrec/pytree/map.hpp"

namespace jagrec {
namespace detail {

inline Tensor<float> initialized_tensor(const Cpu& cpu, const Shape& shape, const Initializer& initializer) {
  Tensor<float> tensor = Tensor<float>::empty(shape, cpu);
  float* const elements = tensor.mutable_data();
  cpu.parallel_for(tensor.numel(), huge_page_bytes / sizeof(float), [&](Index begin, Index end, int /*worker*/) {
    const auto [stream, low, high] = initializer;
    for (Index i = begin; i < end; ++i) elements[i] = stream.uniform(i, low, high);
  });
  return tensor;
}

template <Eager B>
AnyTensor<B> materialize_tensor(const AnyTensor<B>& tensor, const B& backend) {
  if (!tensor.is_deferred()) return tensor;
  AnyTensor<B> made = initialized_tensor(backend, tensor.shape(), initializer_of(tensor));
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
