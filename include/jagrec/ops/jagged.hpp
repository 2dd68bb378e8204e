#pragma once

#include <cstdint>
#include <string_view>

#include "jagrec/graph/call.hpp"

namespace jagrec::detail {

/// An op takes a keyed jagged batch as its first five operands. Weights, strides and inverse indices may be absent.
struct JaggedSlot {
  static constexpr Index values = 0;
  static constexpr Index weights = 1;
  static constexpr Index offsets = 2;
  static constexpr Index strides = 3;
  static constexpr Index inverse = 4;
  static constexpr Index count = 5;
};

/// What a pytree calls the two jagged types, and their slots, which are TorchRec's.
inline constexpr std::string_view jagged_type = "JaggedTensor";
inline constexpr std::string_view keyed_jagged_type = "KeyedJaggedTensor";

inline const Keys& jagged_slot_names() {
  static const Keys slots{"values", "weights", "lengths", "offsets"};
  return slots;
}

inline const Keys& keyed_jagged_slot_names() {
  static const Keys slots{"values", "weights", "lengths", "offsets", "stride_per_key_per_rank", "inverse_indices"};
  return slots;
}

/// The sizes of a jagged batch that follow from its shapes. Under a trace they may be dynamic.
struct JaggedSizes {
  Index values = 0;
  Index bags = 0;
  /// Rows of a lookup's output. For a variable batch without inverse indices, that takes equal bag counts.
  Index samples = 0;
};

/// `size` + `change`, unless the size is dynamic.
constexpr Index offset_size(Index size, Index change) { return size == dynamic ? dynamic : size + change; }

/// The size that two inputs must share, as far as either knows it. `what` says what it counts.
inline Index common_size(const Signature& types, std::string_view what, Index a, Index b) {
  if (!may_equal(a, b)) types.fail("expected inputs with the same number of ", what, ", got ", a, " and ", b);
  return a == dynamic ? b : a;
}

[[gnu::noinline]] inline const TensorType& expect_values(const Signature& types, Index operand) {
  const TensorType& values = types[operand];
  if (!values.present() || values.shape.rank() < 1) types.fail("expected values of [N] or [N, ...], got ", values);
  return values;
}

/// A graph's offsets have 64 bits. On the CPU a batch may keep the 32-bit ones that it was given, and a few ops read
/// those.
enum class OffsetWidth : std::uint8_t { wide, either };

/// Returns the number of bags.
[[gnu::noinline]] inline Index expect_offsets(const Signature& types, Index operand,
                                              OffsetWidth width = OffsetWidth::wide) {
  const bool is_narrow = width == OffsetWidth::either && !is_tracing(types) && types[operand].dtype == DType::int32;
  const Index offsets = types.expect(operand, "offsets", is_narrow ? DType::int32 : DType::int64, {dynamic})[0];
  if (offsets == 0) types.fail("expected offsets that start with 0, got none");
  return offset_size(offsets, -1);
}

/// Checks the types of the five jagged operands from `first` on.
[[gnu::noinline]] inline JaggedSizes expect_jagged(const Signature& types, Index key_count, Index first = 0,
                                                   OffsetWidth width = OffsetWidth::wide) {
  const TensorType& values = expect_values(types, first + JaggedSlot::values);
  if (key_count < 0 || key_count > max_elements) types.fail("expected 0 to 2^56 keys, got ", key_count);
  if (const TensorType& weights = types[first + JaggedSlot::weights]; weights.present()) {
    types.expect(first + JaggedSlot::weights, "a weight for each value, so weights", DType::float32,
                 weights.shape.rank() == 2 ? Shape{values.shape[0], dynamic} : Shape{values.shape[0]});
  }
  const Index bags = expect_offsets(types, first + JaggedSlot::offsets, width);

  const bool variable = types[first + JaggedSlot::strides].present();
  if (variable) types.expect(first + JaggedSlot::strides, "bags per key and rank", DType::int64, {key_count, dynamic});
  if (types[first + JaggedSlot::inverse].present()) {
    if (!variable) types.fail("expected a variable batch to go with inverse indices, got a fixed one");
    return {values.shape[0], bags,
            types.expect(first + JaggedSlot::inverse, "inverse indices", DType::int64, {key_count, dynamic})[1]};
  }
  if (bags == dynamic) return {values.shape[0], dynamic, dynamic};
  if (!variable && (key_count == 0 ? bags != 0 : bags % key_count != 0)) {
    types.fail("expected the same number of bags for each of ", key_count, " keys, got ", bags, " lengths");
  }
  return {values.shape[0], bags, key_count == 0 ? 0 : bags / key_count};
}

/// `JaggedSizes::samples` of a batch that has been checked, as a symbol where it is dynamic.
inline Dim symbolic_samples(const Signature& types, Index key_count, Index first = 0) {
  if (types[first + JaggedSlot::inverse].present()) return types.size(first + JaggedSlot::inverse, 1);
  return key_count == 0 ? 0 : (types.size(first + JaggedSlot::offsets, 0) - 1) / key_count;
}

/// Checks that the jagged values are ids.
inline void expect_ids(const Signature& types, Index first = 0) {
  const TensorType& ids = types[first + JaggedSlot::values];
  if ((ids.dtype != DType::int32 && ids.dtype != DType::int64) || ids.shape.rank() != 1) {
    types.fail("expected ids of int32[?] or int64[?], got ", ids);
  }
}

/// For an op that multiplies by the weights, where others only move them.
inline void expect_scalar_weights(const Signature& types, Index first = 0) {
  const TensorType& weights = types[first + JaggedSlot::weights];
  if (weights.shape.rank() > 1) types.fail("expected one weight for each id, got rows of weights: ", weights);
}

struct LengthsToOffsets {
  static constexpr std::string_view name = "lengths_to_offsets";
  static constexpr std::string_view summary = "0, and then the running sums of a vector of lengths.";

  static void infer(const Signature& types) {
    types.expect_operands(1);
    types.add_output({DType::int64, {offset_size(types.expect(0, "lengths", DType::int64, {dynamic})[0], 1)}});
    types.set_size(0, types.size(0, 0) + 1);
  }
};

struct OffsetsToLengths {
  static constexpr std::string_view name = "offsets_to_lengths";
  static constexpr std::string_view summary = "The differences of a vector of offsets.";

  static void infer(const Signature& types) {
    types.expect_operands(1);
    types.add_output({DType::int64, {expect_offsets(types, 0)}});
    types.set_size(0, types.size(0, 0) - 1);
  }
};

/// The offsets of one bag that holds all of the operand's values.
struct OneBagOffsets {
  static constexpr std::string_view name = "from_dense";
  static constexpr std::string_view summary = "The offsets of one bag that holds all the rows of x.";

  static void infer(const Signature& types) {
    types.expect_operands(1);
    expect_values(types, 0);
    types.add_output({DType::int64, {2}});
  }
};

JAGREC_INLINE void kernel(const LengthsToOffsets& op, const Cpu& cpu, const KernelCall& call);
JAGREC_INLINE void kernel(const OffsetsToLengths& op, const Cpu& cpu, const KernelCall& call);
JAGREC_INLINE void kernel(const OneBagOffsets& op, const Cpu& cpu, const KernelCall& call);

/// Checks the contents of a batch where it enters the library. It allocates nothing.
JAGREC_INLINE void check_jagged(const Cpu& cpu, std::string_view operation, std::span<const TensorRef> slots,
                                Index key_count, bool offsets_checked);

/// From a vector of lengths, offsets of the same type. Throws for a negative length, or a total that is too great.
JAGREC_INLINE void write_offsets(const TensorRef& lengths, const TensorRef& offsets);

}  // namespace jagrec::detail
