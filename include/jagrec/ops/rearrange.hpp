#pragma once

#include <string_view>
#include <utility>
#include <vector>

#include "jagrec/graph/backward.hpp"
#include "jagrec/ops/jagged.hpp"

// What the ops that make a jagged batch out of the values of others have in common. Their operands are the jagged five
// of each input. Their outputs are values, weights and offsets, and then strides and inverse indices if those change.
namespace jagrec::detail {

/// Throws unless batch `input` has the optional slots of the first, and its types of values and weights.
[[gnu::noinline]] inline void expect_like_first(const Signature& types, Index input) {
  const Index first = input * JaggedSlot::count;
  const TensorType& values = types[JaggedSlot::values];
  types.expect(first + JaggedSlot::values, "values", values.dtype, values.shape.with_size(0, dynamic));
  for (const auto& [slot, what] :
       {std::pair(JaggedSlot::weights, "weights"), std::pair(JaggedSlot::strides, "a variable batch"),
        std::pair(JaggedSlot::inverse, "inverse indices")}) {
    if (types[first + slot].present() == types[slot].present()) continue;
    types.fail("expected ", what, " in all of the inputs or in none, got inputs 0 and ", input, ", which differ");
  }
  if (const TensorType& weights = types[JaggedSlot::weights]; weights.present()) {
    types.expect(first + JaggedSlot::weights, "weights", weights.dtype, weights.shape.with_size(0, dynamic));
  }
}

/// Adds values and weights like the first input's, and offsets, of sizes that the kernel decides.
[[gnu::noinline]] inline void add_bag_outputs(const Signature& types, DType offsets = DType::int64) {
  for (const Index slot : {JaggedSlot::values, JaggedSlot::weights}) {
    const TensorType& type = types[slot];
    types.add_kernel_sized_output(type.present() ? TensorType{type.dtype, type.shape.with_size(0, dynamic)} : type);
  }
  types.add_kernel_sized_output({offsets, {dynamic}});
}

/// Gives those values and weights `count` rows.
inline void allocate_values_and_weights(const KernelCall& call, Index count) {
  for (const Index slot : {JaggedSlot::values, JaggedSlot::weights}) {
    if (call.outputs[slot].present()) call.allocate(slot, call.operands[slot].shape.with_size(0, count));
  }
}

/// Adds strides and inverse indices, each if the first input has it.
[[gnu::noinline]] inline void add_variable_outputs(const Signature& types, Index keys, Index ranks, Index samples) {
  types.add_output(types[JaggedSlot::strides].present() ? TensorType{DType::int64, {keys, ranks}} : TensorType{});
  types.add_output(types[JaggedSlot::inverse].present() ? TensorType{DType::int64, {keys, samples}} : TensorType{});
}

/// The columns of the strides from operand `first` on, or 1 for a fixed batch.
inline Index rank_count(const Signature& types, Index first = 0) {
  const TensorType& strides = types[first + JaggedSlot::strides];
  return strides.present() ? strides.shape[1] : 1;
}

/// From the operands of `Forward` and the gradients of its values and weights, those of each input's values and
/// weights. Where one is absent, so are those that come from it.
template <class Forward>
struct RearrangeGradient {
  static constexpr std::string_view name = Forward::gradient_name;
  Forward forward;
  JAGREC_FIELDS(forward)

  static void infer(const Signature& types) {
    const Index gradients = types.operand_count() - 2;
    for (Index first = 0; first + JaggedSlot::count <= gradients; first += JaggedSlot::count) {
      for (const Index slot : {JaggedSlot::values, JaggedSlot::weights}) {
        types.add_output(types[gradients + slot].present() ? TensorType{DType::float32, types[first + slot].shape}
                                                           : TensorType{});
      }
    }
  }
};

/// The gradient rule of each of these ops.
template <class Forward, class B>
void rearrange_gradient(const Forward& op, Backward<B>& step) {
  const auto incoming = step.output_gradients();
  const auto gradients = call(RearrangeGradient<Forward>{op}, step.operands(), incoming[JaggedSlot::values],
                              incoming[JaggedSlot::weights]);
  for (Index i = 0; i < std::ssize(gradients); ++i) {
    if (gradients[i].type().present()) step.add(i / 2 * JaggedSlot::count + i % 2, gradients[i]);
  }
}

}  // namespace jagrec::detail
