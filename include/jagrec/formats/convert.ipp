#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <cstring>

#include "jagrec/formats/convert.hpp"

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

JAGREC_INLINE void convert(DType from_type, const void* from, DType to_type, void* to, Index count) {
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

JAGREC_INLINE std::optional<Overflow> find_overflow(DType from_type, const void* from, DType to_type, Index count) {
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

}  // namespace jagrec::detail
