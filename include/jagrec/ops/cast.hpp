#pragma once

#include <string_view>

#include "jagrec/graph/backward.hpp"
#include "jagrec/graph/call.hpp"

namespace jagrec {
namespace detail {

constexpr bool is_convertible(DType from, DType to) {
  return from == to || (is_floating(from) && is_floating(to)) || (from == DType::int32 && to == DType::int64);
}

/// Whether `to` has less range than `from`. BFloat16's ends just below float's.
constexpr bool can_overflow(DType from, DType to) {
  return from != to && is_floating(from) && from != DType::float16 && to != DType::float64 &&
         (from != DType::bfloat16 || to != DType::float32);
}

inline void expect_convertible(const Signature& types, DType from, DType to) {
  if (!is_convertible(from, to)) {
    types.fail("expected to convert between floating types or from int32 to int64, got ", from, " to ", to);
  }
}

struct Cast {
  static constexpr std::string_view name = "cast";
  DType dtype = DType::float32;
  JAGREC_FIELDS(dtype)

  void infer(const Signature& types) const {
    types.expect_operands(1);
    expect_convertible(types, types[0].dtype, dtype);
    types.add_output({dtype, types[0].shape});
  }

  template <class B>
  static void gradient(Backward<B>& step) {
    step.add(0, step.output_gradient());
  }
};

}  // namespace detail

/// A copy in another floating type, rounded to nearest: `cast<Float16>(x)`. It also widens 32-bit ids, lengths and
/// offsets: `cast<Index>(lengths)`. Throws for a finite number that would become infinite.
template <Element To, Element From, Backend B>
  requires(detail::is_convertible(dtype_of<From>, dtype_of<To>))
Tensor<To, B> cast(const Tensor<From, B>& x) {
  return Tensor<To, B>(call(detail::Cast{dtype_of<To>}, x).front());
}

}  // namespace jagrec
