#pragma once

#include <concepts>
#include <tuple>

#include "jagrec/graph/builder.hpp"

namespace jagrec {

/// Records what `model(arguments...)` computes. The model and the arguments are pytrees templated on their backend;
/// they are copied onto `Traced<B>`, so no element is read, nothing is changed, and a deferred model will do.
///
/// The graph serves any arguments with the same structure and element types, at any batch size and in any key order.
/// A plain tensor's batch axis is its first; `mark_dynamic` and its kin say otherwise. Whatever in the arguments is not
/// a tensor is fixed at its value here.
template <class Model, class... Arguments>
auto trace(const Model& model, const Arguments&... arguments) {
  using B = detail::BackendOf<std::tuple<Model, Arguments...>>;
  GraphBuilder<B> builder{OpTable<B>()};
  const auto traced_model = builder.parameters("", model);
  // Braces evaluate left to right, which a call's arguments do not.
  const std::tuple<detail::Rebound<Arguments, Traced<B>>...> inputs{builder.input("", arguments)...};
  static_assert(std::invocable<decltype(traced_model)&, const detail::Rebound<Arguments, Traced<B>>&...>,
                "trace cannot call this model with these arguments: make it a template on B, with a const operator() "
                "whose parameters have that B");
  return builder.finish(std::apply(traced_model, inputs));
}

}  // namespace jagrec
