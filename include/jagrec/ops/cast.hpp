#pragma once

#include <concepts>
#include <string_view>

#include "jagrec/formats/elements.hpp"
#include "jagrec/graph/backward.hpp"
#include "jagrec/graph/call.hpp"

namespace jagrec {
namespace detail {

struct Cast {
  static constexpr std::string_view name = "cast";
  static constexpr std::string_view summary = "Each element of x as `dtype`.";
  static constexpr OpTraits traits{.is_pure = true};
  DType dtype = DType::float32;
  JAGREC_FIELDS(dtype)

  void infer(const Signature& types) const {
    types.expect_operands(1);
    if (dtype == DType::none) types.fail("expected an element type, got none");
    types.add_output(dtype, types.sizes(0));
  }

  template <class B>
  static void gradient(Backward<B>& step) {
    step.add(0, step.output_gradient());
  }
};

JAGREC_INLINE void kernel(const Cast& op, const Cpu& cpu, const KernelCall& call);

/// `x` itself if it holds `dtype` already.
template <Backend B>
AnyTensor<B> converted(const AnyTensor<B>& x, DType dtype) {
  return x.dtype() == dtype ? x : call(Cast{dtype}, x).front();
}

}  // namespace detail

/// A copy in another element type: `cast<Float16>(x)`, `cast<float>(mask)`. A float is rounded to the nearest of a
/// floating type, and toward zero for an integer type. Whatever is not zero is true. Throws for a finite number that
/// would become infinite, and for one that an integer type cannot hold.
template <Element To, Element From, Backend B>
Tensor<To, B> cast(const Tensor<From, B>& x) {
  return Tensor<To, B>(call(detail::Cast{dtype_of<To>}, x).front());
}

}  // namespace jagrec
