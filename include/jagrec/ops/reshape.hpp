#pragma once

#include <concepts>
#include <string_view>

#include "jagrec/graph/backward.hpp"
#include "jagrec/graph/call.hpp"

namespace jagrec::detail {

/// The first operand's elements in the shape of the second.
struct ReshapeLike {
  static constexpr std::string_view name = "reshape_like";

  static void infer(const Signature& types) {
    types.expect_operands(2);
    if (!may_equal(types[0].shape.numel(), types[1].shape.numel())) {
      types.fail("expected as many elements as in ", types[1], ", got ", types[0]);
    }
    types.add_output({types[0].dtype, types[1].shape});
  }
};

struct Reshape {
  static constexpr std::string_view name = "reshape";
  Shape shape{};
  JAGREC_FIELDS(shape)

  void infer(const Signature& types) const {
    types.expect_operands(1);
    if (!types[0].present()) types.fail("expected a tensor, got none");
    types.add_output({types[0].dtype, resolve_reshape(types[0].shape, shape)});
  }

  template <class B>
  static void gradient(Backward<B>& step) {
    step.add(0, call_float(ReshapeLike{}, step.output_gradient(), step.operand(0)));
  }
};

/// A copy, which every backend can do.
template <class T, Eager B>
  requires std::same_as<T, Reshape> || std::same_as<T, ReshapeLike>
void kernel(const T& /*op*/, const B& backend, const KernelCall& call) {
  backend.copy_rows(call.outputs[0].address, call.operands[0].address, 1, call.outputs[0].bytes(), 0);
}

/// What Tensor::reshape does under a trace.
template <Eager B>
AnyTensor<Traced<B>> record_reshape(RecordedView /*tag*/, const AnyTensor<Traced<B>>& x, const Shape& shape) {
  return call(Reshape{shape}, x).front();
}

}  // namespace jagrec::detail
