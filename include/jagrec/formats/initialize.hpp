#pragma once

#include "jagrec/core/cpu.hpp"
#include "jagrec/core/tensor.hpp"
#include "jagrec/formats/row_codec.hpp"

namespace jagrec::detail {

inline AnyTensor<Cpu> initialized_tensor(const Cpu& cpu, const TensorType& type, const Initializer& initializer) {
  return make_rows(cpu, type, initializer.format, initializer.width, [&](Index row, float* numbers) {
    const Initializer own = initializer;  // A copy, which the writes below cannot alias.
    for (Index i = 0; i < own.width; ++i) numbers[i] = own.number(row, i);
  });
}

/// These compile, since clang instantiates the default member initializers of a model's traced type, which never run.
template <Backend B>
  requires(!Eager<B>)
AnyTensor<B> initialized_tensor(const B& /*backend*/, const TensorType& type, const Initializer& /*initializer*/) {
  fail("trace", "cannot make a weight of ", type, " in a forward: keep modules in the model's fields");
}

template <Backend B>
  requires(!Eager<B>)
AnyTensor<B> materialize_tensor(const AnyTensor<B>& tensor, const B& backend) {
  return initialized_tensor(backend, tensor.type(), zero_initializer());
}

template <Eager B>
AnyTensor<B> materialize_tensor(const AnyTensor<B>& tensor, const B& backend) {
  if (!tensor.is_deferred()) return tensor;
  const Initializer& initializer = initializer_of(tensor);
  const bool is_zero = initializer.width == 0;
  AnyTensor<B> made =
      is_zero ? AnyTensor<B>::empty(tensor.type(), backend) : initialized_tensor(backend, tensor.type(), initializer);
  if (is_zero) backend.fill_zero(state_of(made).address, tensor.type().bytes());
  state_of(made).parameter.frozen = tensor.is_frozen();
  return made;
}

}  // namespace jagrec::detail
