#pragma once

#include <cstddef>
#include <optional>
#include <string_view>

#include "jagrec/core/any_tensor.hpp"
#include "jagrec/core/linkage.hpp"

// Conversions that weights and ids undergo on the host: between the floating types, and from int32 to int64.
namespace jagrec::detail {

constexpr bool is_convertible(DType from, DType to) {
  return from == to || (is_floating(from) && is_floating(to)) || (from == DType::int32 && to == DType::int64);
}

/// Whether the floating type `to` has less range than `from`. BFloat16's ends just below float's.
constexpr bool can_overflow(DType from, DType to) {
  return from != to && is_floating(from) && from != DType::float16 && to != DType::float64 &&
         (from != DType::bfloat16 || to != DType::float32);
}

[[noreturn]] inline void reject_overflow(std::string_view operation, DType to, double value, Index position) {
  fail(operation, "expected numbers that ", to, " can hold, got ", value, " at element ", position);
}

/// Copies `count` elements, whose types must be convertible. Two floating types meet at float, as in PyTorch.
JAGREC_INLINE void convert(DType from_type, const void* from, DType to_type, void* to, Index count);

struct Overflow {
  Index position;
  double value;
};

/// The first finite element that `convert` would make infinite.
JAGREC_INLINE std::optional<Overflow> find_overflow(DType from_type, const void* from, DType to_type, Index count);

/// Throws if there is such an element. `position` is that of `from` in its tensor, for the message.
inline void check_convertible(std::string_view operation, DType from_type, const void* from, DType to_type, Index count,
                              Index position = 0) {
  if (const std::optional<Overflow> found = find_overflow(from_type, from, to_type, count)) {
    reject_overflow(operation, to_type, found->value, position + found->position);
  }
}

/// `check_convertible`, and then `convert`.
inline void convert_checked(std::string_view operation, DType from_type, const void* from, DType to_type, void* to,
                            Index count, Index position = 0) {
  check_convertible(operation, from_type, from, to_type, count, position);
  convert(from_type, from, to_type, to, count);
}

}  // namespace jagrec::detail

#ifndef JAGREC_SEPARATE_COMPILATION
#include "jagrec/formats/convert.ipp"
#endif
