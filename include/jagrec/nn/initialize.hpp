#pragma once

#include "jagrec/formats/initialize.hpp"
#include "jagrec/pytree/map.hpp"

namespace jagrec {

/// The model with its deferred weights allocated, at the values that they would have had if they had not been
/// deferred. Weights that were shared still are.
template <class Model, class B = detail::BackendOf<Model>>
Model materialize(const Model& model, const B& backend = {}) {
  return detail::map_distinct_leaves<B>(
      model, [&](const detail::Path&, const AnyTensor<B>& leaf) { return detail::materialize_tensor(leaf, backend); });
}

}  // namespace jagrec
