#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <string_view>
#include <utility>

#include "jagrec/ops/cast.hpp"
#include "jagrec/ops/rejections.hpp"

namespace jagrec::detail {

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
      for (Index i = 0; i < run; ++i) floats[i] = static_cast<float>(static_cast<const From*>(from)[done + i]);
    });
    with_floating_type(to_type, [&]<class To>(To /*tag*/) {
      for (Index i = 0; i < run; ++i) static_cast<To*>(to)[done + i] = static_cast<To>(floats[i]);
    });
  }
}

/// Whether `convert` would make a finite element infinite.
[[gnu::noinline]] inline bool any_overflows(DType from_type, const void* from, DType to_type, Index count) {
  if (!can_overflow(from_type, to_type)) return false;
  return with_floating_type(from_type, [&]<class From>(From /*tag*/) {
    constexpr Index block = 16;  // At -O2, g++ vectorises only loops of a known length.
    const auto* const elements = static_cast<const From*>(from);
    std::array<int, block> found{};
    Index i = 0;
    for (; i + block <= count; i += block) {
      for (Index j = 0; j < block; ++j) found[j] |= overflows(elements[i + j], to_type) ? 1 : 0;
    }
    for (; i < count; ++i) found[0] |= overflows(elements[i], to_type) ? 1 : 0;
    return found != std::array<int, block>{};
  });
}

/// The place and the value of the first such element, which must exist.
[[gnu::cold]] inline std::pair<Index, double> first_overflow(DType from_type, const void* from, DType to_type,
                                                             Index count) {
  return with_floating_type(from_type, [&]<class From>(From /*tag*/) {
    const auto* const elements = static_cast<const From*>(from);
    Index i = 0;
    while (i + 1 < count && !overflows(elements[i], to_type)) ++i;
    return std::pair<Index, double>(i, elements[i]);
  });
}

/// Throws, naming the first, if there is such an element. `position` is that of `from` in its tensor, for the message.
inline void check_convertible(std::string_view operation, DType from_type, const void* from, DType to_type, Index count,
                              Index position = 0) {
  if (!any_overflows(from_type, from, to_type, count)) return;
  const auto [place, value] = first_overflow(from_type, from, to_type, count);
  reject_overflow(operation, to_type, value, position + place);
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
    if (any_overflows(from.dtype, element_at(from, begin), to.dtype, end - begin)) {
      check_convertible(Cast::name, from.dtype, from.address, to.dtype, end);  // So that any thread names the first.
    }
    convert(from.dtype, element_at(from, begin), to.dtype, element_at(to, begin), end - begin);
  });
}

}  // namespace jagrec::detail
