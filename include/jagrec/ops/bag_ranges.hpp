#pragma once

#include <array>
#include <string_view>

#include "jagrec/ops/jagged.hpp"
#include "jagrec/ops/primitives.hpp"

namespace jagrec::detail {

struct RowRange {
  Index begin;
  Index end;

  constexpr Index size() const { return end - begin; }
};

/// Which rows each bag has, for kernels of both backends. A GPU reports bad offsets later, so this stays in bounds
/// whatever they are.
struct BagRanges {
  /// Null if every bag has as many rows as the others.
  const Index* offsets;
  Index count;
  Index rows;

  /// Throws, on behalf of `operation`, unless the offsets rise from 0 to `rows`.
  template <Eager B>
  static BagRanges checked(const B& backend, std::string_view operation, const TensorRef& offsets, Index rows) {
    std::array<TensorRef, JaggedSlot::count> slots{};
    slots[JaggedSlot::values].shape = {rows};
    slots[JaggedSlot::offsets] = offsets;
    check_jagged(backend, operation, slots, 1, /*offsets_checked=*/false);
    return {offsets.data<const Index>(), offsets.shape[0] - 1, rows};
  }

  JAGREC_HOST_DEVICE RowRange operator[](Index bag) const {
    if (offsets == nullptr) return {rows / count * bag, rows / count * (bag + 1)};
    const Index begin = within(offsets[bag], 0, rows);
    return {begin, within(offsets[bag + 1], begin, rows)};
  }

  /// There must be a bag.
  JAGREC_HOST_DEVICE Index bag_of(Index row) const {
    if (offsets == nullptr) return row / (rows / count);
    Index low = 0;
    for (Index high = count; high - low > 1;) {
      const Index middle = low + (high - low) / 2;
      (offsets[middle] <= row ? low : high) = middle;
    }
    return low;
  }
};

/// Throws, on behalf of `operation`, unless each bag's count is from 0 to its length. A GPU throws later.
JAGREC_INLINE void check_counts(const Cpu& cpu, std::string_view operation, const Index* counts, const BagRanges& bags);

}  // namespace jagrec::detail
