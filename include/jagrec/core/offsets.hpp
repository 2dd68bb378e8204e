#pragma once

// Loops over the offsets of bags, of 32 or 64 bits. Sums are unsigned, so that bad input wraps instead of overflowing.
// The vectors are the compiler's own, since g++ leaves loops of unknown length scalar at -O2.

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "jagrec/core/any_tensor.hpp"
#include "jagrec/core/unroll.hpp"

namespace jagrec::detail {

/// Points to ids or offsets of either width. Asking which for each one costs less than a widened copy would, and far
/// less code than a kernel for each.
class Integers {
 public:
  Integers() = default;
  Integers(const std::int64_t* first) : first_(first) {}
  Integers(const std::int32_t* first) : first_(first), is_narrow_(true) {}
  explicit Integers(const TensorRef& tensor) : first_(tensor.address), is_narrow_(tensor.dtype == DType::int32) {}

  /// Calls `body` with a pointer of the true type.
  template <class Body>
  [[gnu::always_inline]] auto visit(const Body& body) const {
    return is_narrow_ ? body(static_cast<const std::int32_t*>(first_)) : body(static_cast<const std::int64_t*>(first_));
  }

  [[gnu::always_inline]] Index operator[](Index i) const {
    return is_narrow_ ? static_cast<const std::int32_t*>(first_)[i] : static_cast<const std::int64_t*>(first_)[i];
  }

  Integers operator+(Index count) const {
    return visit([count](const auto* first) { return Integers(first + count); });
  }

  std::uintptr_t address() const { return reinterpret_cast<std::uintptr_t>(first_); }
  bool is_null() const { return first_ == nullptr; }

 private:
  const void* first_ = nullptr;
  bool is_narrow_ = false;
};

/// For a loop over ids or offsets that takes turns with reading rows, among which the processor's own prefetching loses
/// them.
[[gnu::always_inline]] inline void prefetch_far_after(const void* item) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<std::uintptr_t>(item) + 4096));
}

/// nvcc cannot compile a vector of zeros in a lambda, so the loops below are functions.
template <class T>
struct OffsetLanes {
  using Unsigned = std::make_unsigned_t<T>;
  using Vector [[gnu::vector_size(16)]] = Unsigned;
  static constexpr Index count = sizeof(Vector) / sizeof(T);

  static Vector load(const T* from) {
    Vector vector;
    std::memcpy(&vector, from, sizeof vector);
    return vector;
  }

  static void store(T* to, Vector vector) { std::memcpy(to, &vector, sizeof vector); }

  static T bits_of_any(Vector vector) {
    return static_cast<T>(vector[0] | vector[1] | vector[count - 2] | vector[count - 1]);
  }
};

/// Whether the `bags` + 1 offsets are at least 0, and none is less than the one before.
template <class T>
bool never_fall(const T* ends, Index bags) {
  using Lanes = OffsetLanes<T>;
  typename Lanes::Vector signs{};
  Index bag = 0;
  JAGREC_UNROLL_4 for (; bag + Lanes::count <= bags; bag += Lanes::count) {
    const auto next = Lanes::load(ends + bag + 1);
    signs |= next | (next - Lanes::load(ends + bag));
  }
  return ends[0] >= 0 && Lanes::bits_of_any(signs) >= 0 && std::is_sorted(ends + bag, ends + bags + 1);
}

inline bool never_fall(Integers offsets, Index bags) {
  return offsets.visit([bags](const auto* ends) { return never_fall(ends, bags); });
}

/// Whether each of the bags has one value.
template <class T>
bool is_one_hot(const T* ends, Index bags) {
  using Lanes = OffsetLanes<T>;
  const auto length = [&](Index begin, Index end) {
    return static_cast<std::uint64_t>(ends[end]) - static_cast<std::uint64_t>(ends[begin]);
  };
  if (length(0, bags) != static_cast<std::uint64_t>(bags)) return false;
  typename Lanes::Vector others{};
  Index bag = 0;
  for (; bag + 4 * Lanes::count <= bags;) {
    prefetch_far_after(ends + bag);
    JAGREC_UNROLL for (int i = 0; i < 4; ++i, bag += Lanes::count) others |=
        (Lanes::load(ends + bag + 1) - Lanes::load(ends + bag)) ^ 1U;
  }
  while (bag < bags && length(bag, bag + 1) == 1) ++bag;
  return bag == bags && Lanes::bits_of_any(others) == 0;
}

inline bool is_one_hot(Integers offsets, Index bags) {
  return offsets.visit([bags](const auto* ends) { return is_one_hot(ends, bags); });
}

/// The results must fit in a `T`.
template <class T>
void copy_shifted(Integers offsets, Index count, Index shift, T* to) {
  offsets.visit([=]<class From>(const From* from) {
    using Lanes = OffsetLanes<T>;
    Index i = 0;
    if constexpr (std::is_same_v<From, T>) {
      JAGREC_UNROLL_4 for (; i + Lanes::count <= count; i += Lanes::count)
          Lanes::store(to + i, Lanes::load(from + i) + static_cast<typename Lanes::Unsigned>(shift));
    }
    for (; i < count; ++i) to[i] = static_cast<T>(from[i] + shift);
  });
}

/// Writes `bags` + 1 offsets. False if a length is negative, or the total overflows.
template <class T>
bool sum_lengths(const T* lengths, Index bags, T* offsets) {
  using Lanes = OffsetLanes<T>;
  using Unsigned = typename Lanes::Unsigned;
  // The first total that overflows is negative.
  typename Lanes::Vector signs{};
  const auto add_singly = [&](Index begin, Index end) {
    for (Index bag = begin; bag < end; ++bag) {
      offsets[bag + 1] = static_cast<T>(static_cast<Unsigned>(offsets[bag]) + static_cast<Unsigned>(lengths[bag]));
      signs |= static_cast<Unsigned>(lengths[bag] | offsets[bag + 1]);
    }
  };
  offsets[0] = 0;
  Index bag = std::min(bags, Lanes::count);
  add_singly(0, bag);
  if (bag < bags) {
    // Each lane moves on by a vector's worth of bags, so no number need cross from one lane to another.
    auto totals = Lanes::load(offsets + 1);
    for (; bag + Lanes::count <= bags; bag += Lanes::count) {
      const auto own = Lanes::load(lengths + bag);
      auto window = own;
      JAGREC_UNROLL for (Index back = 1; back < Lanes::count; ++back) window += Lanes::load(lengths + bag - back);
      totals += window;
      signs |= own | totals;
      Lanes::store(offsets + bag + 1, totals);
    }
  }
  add_singly(bag, bags);
  return Lanes::bits_of_any(signs) >= 0;
}

}  // namespace jagrec::detail
