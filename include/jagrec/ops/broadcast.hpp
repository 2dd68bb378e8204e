#pragma once

#include <optional>
#include <span>
#include <string_view>

#include "jagrec/graph/backward.hpp"
#include "jagrec/graph/call.hpp"
#include "jagrec/ops/primitives.hpp"

namespace jagrec::detail {

/// NumPy's rule: shapes align at their last axes, and a size of 1 stretches.
[[gnu::noinline]] inline Dims broadcast_sizes(const Signature& types, const Dims& a, const Dims& b) {
  Dims sizes = a.rank() >= b.rank() ? a : b;
  const Dims& shorter = a.rank() >= b.rank() ? b : a;
  for (int axis = sizes.rank() - shorter.rank(); const Dim& other : shorter) {
    Dim& size = sizes[axis++];
    if (other.known() == 1 || is_same_size(size, other)) continue;
    if (size.known() != 1 && !may_be_same_size(size, other)) {
      types.fail("expected shapes that broadcast, got ", a, " and ", b);
    }
    if (size.known() == 1 || other.known()) {
      size = other;
    } else if (!size.known()) {
      size = unknown_size();  // Either symbol may turn out to be 1.
    }
  }
  return sizes;
}

/// Undoes a broadcast: sums the first operand down to the shape of the second.
struct SumTo {
  static constexpr std::string_view name = "jagrec.sum_to";
  static constexpr OpTraits traits{.is_pure = true};

  static void infer(const Signature& types) {
    types.expect_operands(2);
    const Shape& wide = types.expect(0, "a gradient", DType::float32);
    if (!may_equal(broadcast_sizes(types, types.sizes(0), types.sizes(1)).to_shape(), wide)) {
      types.fail("cannot sum ", wide, " down to ", types[1].shape);
    }
    types.add_output(DType::float32, types.sizes(1));
  }

  static std::optional<Index> view_start(std::span<const TensorRef> operands, const Shape& output) {
    return operands[0].shape.numel() == output.numel() ? std::optional<Index>(0) : std::nullopt;
  }
};

template <Eager B>
void kernel(const SumTo& /*op*/, const B& backend, const KernelCall& call) {
  sum_down(backend, call.scratch, call.operands[0], call.outputs[0], 1);
}

/// The gradient of an operand that may have been broadcast.
template <Eager B>
AnyTensor<Traced<B>> sum_to(const AnyTensor<Traced<B>>& gradient, const AnyTensor<Traced<B>>& operand) {
  const GraphData& graph = operand.backend().recording->graph;
  const ValueId value = state_of(gradient).trace.value;
  if (value != no_value && is_same_size(graph.sizes_of(value), graph.sizes_of(state_of(operand).trace.value))) {
    return gradient;
  }
  return call(SumTo{}, gradient, operand).front();
}

}  // namespace jagrec::detail
