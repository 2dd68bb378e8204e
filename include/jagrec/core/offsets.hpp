#pragma once

// Loops over the offsets of bags. Sums are unsigned, so that bad input wraps instead of overflowing. The vectors are
// the compiler's own, since g++ leaves loops of unknown length scalar at -O2.

#include <algorithm>
#include <cstdint>
#include <cstring>

#include "jagrec/core/dtype.hpp"
#include "jagrec/core/unroll.hpp"

namespace jagrec::detail {

using TwoOffsets = std::uint64_t __attribute__((vector_size(16)));

inline TwoOffsets load_two(const Index* offsets) {
  TwoOffsets two;
  std::memcpy(&two, offsets, sizeof two);
  return two;
}

/// Whether the `bags` + 1 offsets are at least 0, and none is less than the one before.
inline bool never_fall(const Index* offsets, Index bags) {
  TwoOffsets signs{};
  Index bag = 0;
  JAGREC_UNROLL_4 for (; bag + 2 <= bags; bag += 2) {
    const TwoOffsets ends = load_two(offsets + bag + 1);
    signs |= ends | (ends - load_two(offsets + bag));
  }
  return offsets[0] >= 0 && static_cast<Index>(signs[0] | signs[1]) >= 0 && offsets[bag] <= offsets[bags];
}

/// Whether each of the bags has one value.
inline bool is_one_hot(const Index* offsets, Index bags) {
  if (offsets[bags] - offsets[0] != bags) return false;
  TwoOffsets others{};
  Index bag = 0;
  JAGREC_UNROLL_4 for (; bag + 2 <= bags; bag += 2) others |=
      (load_two(offsets + bag + 1) - load_two(offsets + bag)) ^ 1U;
  return (others[0] | others[1]) == 0;
}

inline void copy_shifted(const Index* from, Index count, Index shift, Index* to) {
  Index i = 0;
  JAGREC_UNROLL_4 for (; i + 2 <= count; i += 2) {
    const TwoOffsets shifted = load_two(from + i) + static_cast<std::uint64_t>(shift);
    std::memcpy(to + i, &shifted, sizeof shifted);
  }
  if (i < count) to[i] = from[i] + shift;
}

/// Writes `bags` + 1 offsets. False if a length is negative, or the total overflows.
inline bool sum_lengths(const Index* lengths, Index bags, Index* offsets) {
  std::uint64_t total = offsets[0] = 0;
  std::uint64_t bits = 0;
  const auto add = [&](Index bag) {
    bits |= static_cast<std::uint64_t>(lengths[bag]);
    total += static_cast<std::uint64_t>(lengths[bag]);
    offsets[bag + 1] = static_cast<Index>(total);
  };
  Index bag = 0;
  for (; bag + 8 <= bags; bag += 8) {
    JAGREC_UNROLL for (Index i = 0; i < 8; ++i) add(bag + i);
  }
  for (; bag < bags; ++bag) add(bag);
  // Few and short bags cannot overflow. Otherwise the first total that does is negative.
  if ((bits | static_cast<std::uint64_t>(bags)) < std::uint64_t{1} << 31U) return true;
  return static_cast<Index>(bits) >= 0 && std::none_of(offsets, offsets + bags + 1, [](Index end) { return end < 0; });
}

}  // namespace jagrec::detail
