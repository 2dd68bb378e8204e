#pragma once

#include <jagrec/graph/backward.hpp>
#include <jagrec/graph/call.hpp>
#include <string_view>

namespace acme {

/// An op that the library does not have: factor · x².
struct ScaledSquare {
  static constexpr std::string_view name = "acme.scaled_square";
  float factor = 1;
  JAGREC_FIELDS(factor)

  static void infer(const jagrec::Signature& types) {
    types.expect_operands(1);
    types.add_output({jagrec::DType::float32, types.expect(0, "an operand", jagrec::DType::float32)});
  }

  template <class B>
  void gradient(jagrec::Backward<B>& step) const {
    step.add(0, step.output_gradient() * step.operand(0) * (2 * factor));
  }
};

inline void kernel(const ScaledSquare& op, const jagrec::Cpu& /*cpu*/, const jagrec::KernelCall& call) {
  const auto* x = call.operands[0].data<const float>();
  for (jagrec::Index i = 0; i < call.outputs[0].shape.numel(); ++i)
    call.outputs[0].data<float>()[i] = op.factor * x[i] * x[i];
}

template <class B>
jagrec::Tensor<float, B> scaled_square(const jagrec::Tensor<float, B>& x, float factor) {
  return jagrec::call(ScaledSquare{factor}, x).front().template as<float>();
}

}  // namespace acme
