#pragma once

#include <concepts>
#include <cstdint>
#include <limits>
#include <optional>
#include <utility>
#include <variant>

#include "jagrec/core/offsets.hpp"
#include "jagrec/core/plan_cache.hpp"
#include "jagrec/core/tensor.hpp"
#include "jagrec/ops/cast.hpp"
#include "jagrec/ops/columns.hpp"
#include "jagrec/ops/jagged.hpp"
#include "jagrec/ops/reshape.hpp"

// A batch's offsets, from the lengths or offsets of either width that a caller has.
namespace jagrec::detail {

/// Lengths or offsets as int64. It copies only those of int32.
template <Backend B>
Tensor<Index, B> widened(const AnyTensor<B>& sizes) {
  if constexpr (std::same_as<B, Cpu>) {
    if (sizes.dtype() != DType::int32) return Tensor<Index>(sizes);
    const AnyTensor<Cpu> packed = sizes.contiguous();
    auto wide = Tensor<Index>::empty(sizes.shape(), sizes.backend());
    copy_shifted(Integers(ref_of(packed)), sizes.numel(), 0, wide.mutable_data());
    state_of(wide).offsets_checked = state_of(sizes).offsets_checked;
    return wide;
  } else {
    return Tensor<Index, B>(converted(sizes, DType::int64));
  }
}

/// On the CPU they may have 32 bits, and are then widened once, when something first needs that.
template <Backend B>
class StoredOffsets {
 public:
  StoredOffsets() = default;
  StoredOffsets(Tensor<Index, B> wide) : stored_(std::move(wide)) {}

  StoredOffsets(Tensor<std::int32_t, B> narrow) {
    if constexpr (std::same_as<B, Cpu>) {
      stored_ = Narrow{std::move(narrow)};
    } else {
      stored_ = widened<B>(narrow);
    }
  }

  static StoredOffsets of(AnyTensor<B> offsets) {
    if constexpr (std::same_as<B, Cpu>) {
      if (offsets.dtype() == DType::int32) return Tensor<std::int32_t>(std::move(offsets));
    }
    return Tensor<Index, B>(std::move(offsets));
  }

  const AnyTensor<B>& stored() const {
    if (const auto* const wide = std::get_if<0>(&stored_)) return *wide;
    return std::get<1>(stored_).offsets;
  }

  const Tensor<Index, B>& wide() const {
    if constexpr (std::same_as<B, Cpu>) {
      if (const Narrow* const narrow = std::get_if<1>(&stored_))
        return narrow->wide.get_once([&] { return widened<B>(narrow->offsets); });
    }
    return std::get<0>(stored_);
  }

  void mark_checked() { state_of(const_cast<AnyTensor<B>&>(stored())).offsets_checked = Eager<B>; }

 private:
  struct Narrow {
    Tensor<std::int32_t, B> offsets;
    PlanCache<Tensor<Index, B>> wide{};
  };

  std::variant<Tensor<Index, B>, Narrow> stored_;
};

/// Not through `call`, so that only the backend's memory resource is asked for memory.
template <class T>
Tensor<T> sum_vector_of(const Tensor<T>& lengths) {
  auto offsets = Tensor<T>::empty(Shape{lengths.size(0) + 1}, lengths.backend());
  if (lengths.is_deferred()) fail(LengthsToOffsets::name, "expected elements, got a deferred tensor");
  write_offsets(ref_of(lengths), ref_of(offsets));
  state_of(offsets).offsets_checked = true;
  return offsets;
}

template <Backend B>
Tensor<Index, B> offsets_from(const Tensor<Index, B>& lengths) {
  if constexpr (std::same_as<B, Cpu>) {
    if (lengths.rank() == 1) return sum_vector_of(lengths);
  }
  return Tensor<Index, B>(call(LengthsToOffsets{}, lengths).front());
}

/// They keep 32 bits if they can count all of the `values`.
template <Backend B>
StoredOffsets<B> offsets_from(const Tensor<std::int32_t, B>& lengths, [[maybe_unused]] const TensorType& values) {
  if constexpr (std::same_as<B, Cpu>) {
    const bool fit = values.shape.rank() > 0 && values.shape[0] <= std::numeric_limits<std::int32_t>::max();
    if (lengths.rank() == 1 && fit) return sum_vector_of(lengths);
  }
  return offsets_from(widened<B>(lengths));
}

/// TorchRec leaves out the leading 0 where there are no bags.
template <class T, Backend B>
Tensor<T, B> with_leading_zero(Tensor<T, B> offsets) {
  if (offsets.type().shape != Shape{0}) return offsets;
  if constexpr (std::same_as<T, Index>) {
    return offsets_from(offsets);
  } else {
    return Tensor<T, B>::zeros({1}, offsets.backend());
  }
}

/// Offsets that a caller gave, who may have written to them since they were a batch's.
template <class T, Backend B>
Tensor<T, B> to_be_checked(Tensor<T, B> offsets) {
  state_of(offsets).offsets_checked = false;
  return with_leading_zero(std::move(offsets));
}

/// The offsets of a flattened jagged type, which has a slot for lengths and one for offsets, and may fill either.
template <Backend B>
Tensor<Index, B> offsets_from(const std::optional<Tensor<Index, B>>& lengths,
                              const std::optional<Tensor<Index, B>>& offsets) {
  if (!offsets) {
    if (!lengths) fail("unflatten", "expected lengths or offsets, got neither");
    return offsets_from(*lengths);
  }
  Tensor<Index, B> given = with_leading_zero(*offsets);
  if constexpr (Eager<B>) {
    if (lengths && offsets_from(*lengths).to_vector() != given.to_vector()) {
      fail("unflatten", "expected lengths and offsets that agree, got ", *lengths, " and ", *offsets);
    }
  }
  return given;
}

/// A keyed batch's lengths as a vector. They may come as a matrix of keys by samples.
template <class T, Backend B>
Tensor<T, B> flat_lengths(const Tensor<T, B>& lengths, Index key_count) {
  if (lengths.rank() != 2) return lengths;
  if (!may_equal(lengths.type().shape[0], key_count)) {
    fail("KeyedJaggedTensor", "expected a row of lengths for each of ", key_count, " keys, got ", lengths.type());
  }
  if constexpr (Eager<B>) {
    return lengths.reshape({dynamic});
  } else {
    // The copy makes each run count the rows, which a reshape does not.
    return Tensor<T, B>(call(Concat({.widths = {key_count}, .axis = 0}), lengths).front()).reshape({dynamic});
  }
}

}  // namespace jagrec::detail
