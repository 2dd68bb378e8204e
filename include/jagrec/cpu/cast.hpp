#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <optional>
#include <string_view>

#include "jagrec/ops/cast.hpp"
#include "jagrec/ops/rejections.hpp"

namespace jagrec::detail {

/// At -O2, g++ vectorises only loops whose length it knows.
inline constexpr Index elements_per_block = 16;

template <class From, class To>
void convert_elements(const From* __restrict from, To* __restrict to, Index count) {
  Index i = 0;
  for (; i + elements_per_block <= count; i += elements_per_block) {
    for (Index j = 0; j < elements_per_block; ++j) to[i + j] = static_cast<To>(from[i + j]);
  }
  for (; i < count; ++i) to[i] = static_cast<To>(from[i]);
}

/// Whether a number's magnitude, as a float, is `limit` or more.
template <class From>
bool any_reaches(const From* elements, Index count, float limit) {
  const auto reaches = [=](Index i) { return std::abs(static_cast<float>(elements[i])) >= limit ? 1 : 0; };
  int found = 0;
  Index i = 0;
  for (; i + elements_per_block <= count; i += elements_per_block) {
    for (Index j = 0; j < elements_per_block; ++j) found |= reaches(i + j);
  }
  for (; i < count; ++i) found |= reaches(i);
  return found != 0;
}

/// Copies `count` elements, whose types must be convertible. Two floating types meet at float, as in PyTorch.
[[gnu::noinline]] inline void convert(DType from_type, const void* from, DType to_type, void* to, Index count) {
  if (count == 0) return;
  if (from_type == to_type) {
    std::memcpy(to, from, count * size_of(to_type));
    return;
  }
  if (to_type == DType::int64) {
    std::copy_n(static_cast<const std::int32_t*>(from), count, static_cast<Index*>(to));
    return;
  }
  std::array<float, 256> floats;
  for (Index done = 0; done < count; done += std::ssize(floats)) {
    const Index run = std::min(count - done, std::ssize(floats));
    with_floating_type(from_type, [&]<class From>(From /*tag*/) {
      convert_elements(static_cast<const From*>(from) + done, floats.data(), run);
    });
    with_floating_type(
        to_type, [&]<class To>(To /*tag*/) { convert_elements(floats.data(), static_cast<To*>(to) + done, run); });
  }
}

struct Overflow {
  Index position;
  double value;
};

/// The first finite element that `convert` would make infinite.
[[gnu::noinline]] inline std::optional<Overflow> find_overflow(DType from_type, const void* from, DType to_type,
                                                               Index count) {
  if (!can_overflow(from_type, to_type)) return std::nullopt;
  return with_floating_type(from_type, [&]<class From>(From /*tag*/) -> std::optional<Overflow> {
    const auto* const elements = static_cast<const From*>(from);
    if (!any_reaches(elements, count, least_overflowing(to_type))) return std::nullopt;
    for (Index i = 0; i < count; ++i) {
      if (overflows(elements[i], to_type)) return Overflow{i, elements[i]};
    }
    return std::nullopt;
  });
}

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

/// The address of an element of a tensor of any type.
inline std::byte* element_at(const TensorRef& tensor, Index position) {
  return tensor.data<std::byte>() + position * size_of(tensor.dtype);
}

inline void kernel(const Cast& /*op*/, const Cpu& cpu, const KernelCall& call) {
  const TensorRef& from = call.operands[0];
  const TensorRef& to = call.outputs[0];
  cpu.parallel_for(to.present() ? to.shape.numel() : 0, elements_per_task, [&](Index begin, Index end, int /*worker*/) {
    if (find_overflow(from.dtype, element_at(from, begin), to.dtype, end - begin)) {
      check_convertible(Cast::name, from.dtype, from.address, to.dtype, end);  // So that any thread names the first.
    }
    convert(from.dtype, element_at(from, begin), to.dtype, element_at(to, begin), end - begin);
  });
}

}  // namespace jagrec::detail
