#pragma once

#include <cmath>
#include <jagrec/jagrec.hpp>

namespace acme {

/// From ages and a rate, exp(-rate · age).
struct DecayOp {
  static constexpr std::string_view name = "acme.decay";

  static void infer(const jagrec::Signature& types) {
    types.expect_operands(2);
    types.expect(1, "a rate", jagrec::DType::float32, {});
    types.add_output({jagrec::DType::float32, types.expect(0, "ages", jagrec::DType::float32)});
  }

  template <class B>
  static void gradient(jagrec::Backward<B>& step) {
    const auto of_exponent = -step.output_gradient() * step.output();
    step.add(0, of_exponent * step.operand(1));
    step.add(1, jagrec::sum(of_exponent * step.operand(0)));
  }
};

inline void kernel(const DecayOp& /*op*/, const jagrec::Cpu& /*cpu*/, const jagrec::KernelCall& call) {
  const float rate = *call.operands[1].data<const float>();
  for (jagrec::Index i = 0; i < call.outputs[0].shape.numel(); ++i)
    call.outputs[0].data<float>()[i] = std::exp(-rate * call.operands[0].data<const float>()[i]);
}

/// Takes a batch whose weights are ages, and makes older ids count for less, at a learned rate.
template <class B>
struct Decay {
  static constexpr std::string_view leaf_name = "acme.Decay";
  jagrec::Tensor<float, B> rate;
  JAGREC_FIELDS(rate)

  auto operator()(const jagrec::KeyedJaggedTensor<jagrec::Index, B>& ids) const {
    return jagrec::as_leaf(*this, std::tie(ids), [&] {
      return ids.with_weights(jagrec::call(DecayOp{}, ids.weights(), rate).front().template as<float>());
    });
  }
};

}  // namespace acme
