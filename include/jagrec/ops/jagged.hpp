#pragma once

#include <algorithm>
#include <string_view>
#include <utility>
#include <vector>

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

/// The sizes of a jagged batch that follow from its shapes. Under a trace they may be dynamic.
struct JaggedSizes {
  Index values = 0;
  Index bags = 0;
  /// Rows of a lookup's output. For a variable batch without inverse indices, that takes equal bag counts.
  Index samples = 0;
};

/// Checks the types of the five jagged operands.
inline JaggedSizes expect_jagged(const Signature& types, Index key_count) {
  const TensorType& values = types[JaggedSlot::values];
  if (!values.present() || values.shape.rank() < 1 || values.shape.rank() > 2) {
    types.fail("expected values of [N] or [N, D], got ", values);
  }
  if (types[JaggedSlot::weights].present()) {
    types.expect(JaggedSlot::weights, "a weight for each value, so weights", DType::float32, {values.shape[0]});
  }
  const Index offsets = types.expect(JaggedSlot::offsets, "offsets", DType::int64, {dynamic})[0];
  if (offsets == 0) types.fail("expected offsets that start with 0, got none");
  const Index bags = offsets == dynamic ? dynamic : offsets - 1;

  const bool variable = types[JaggedSlot::strides].present();
  if (variable) types.expect(JaggedSlot::strides, "bags per key and rank", DType::int64, {key_count, dynamic});
  if (types[JaggedSlot::inverse].present()) {
    if (!variable) types.fail("expected a variable batch to go with inverse indices, got a fixed one");
    return {values.shape[0], bags,
            types.expect(JaggedSlot::inverse, "inverse indices", DType::int64, {key_count, dynamic})[1]};
  }
  if (bags == dynamic) return {values.shape[0], dynamic, dynamic};
  if (!variable && (key_count == 0 ? bags != 0 : bags % key_count != 0)) {
    types.fail("expected the same number of bags for each of ", key_count, " keys, got ", bags, " lengths");
  }
  return {values.shape[0], bags, key_count == 0 ? 0 : bags / key_count};
}

/// Checks that the jagged values are ids.
inline void expect_ids(const Signature& types) {
  const TensorType& ids = types[JaggedSlot::values];
  if ((ids.dtype != DType::int32 && ids.dtype != DType::int64) || ids.shape.rank() != 1) {
    types.fail("expected ids of int32[?] or int64[?], got ", ids);
  }
}

/// `size` + `change`, unless the size is dynamic.
constexpr Index offset_size(Index size, Index change) { return size == dynamic ? dynamic : size + change; }

struct LengthsToOffsets {
  static constexpr std::string_view name = "lengths_to_offsets";

  static void infer(const Signature& types) {
    types.expect_operands(1);
    types.add_output({DType::int64, {offset_size(types.expect(0, "lengths", DType::int64, {dynamic})[0], 1)}});
  }
};

struct OffsetsToLengths {
  static constexpr std::string_view name = "offsets_to_lengths";

  static void infer(const Signature& types) {
    types.expect_operands(1);
    const Index offsets = types.expect(0, "offsets", DType::int64, {dynamic})[0];
    if (offsets == 0) types.fail("expected offsets that start with 0, got none");
    types.add_output({DType::int64, {offset_size(offsets, -1)}});
  }
};

/// A jagged batch with the keys at `indices`, which may repeat some and leave others out. It has all five slots.
class PermuteKeys {
 public:
  static constexpr std::string_view name = "permute";

  struct Attributes {
    Index key_count = 0;
    std::vector<Index> indices{};
    JAGREC_FIELDS(key_count, indices)
  };

  explicit PermuteKeys(Attributes attributes) : attributes_(std::move(attributes)) {
    std::vector<Index> sorted = attributes_.indices;
    std::sort(sorted.begin(), sorted.end());
    if (Shape{attributes_.key_count}.numel() < 0) fail(name, "expected 0 or more keys, got ", attributes_.key_count);
    for (Index i = 0, repeats = 0; i < std::ssize(sorted); ++i) {
      if (sorted[i] < 0 || sorted[i] >= attributes_.key_count) {
        fail(name, "expected positions among ", attributes_.key_count, " keys, got ", sorted[i]);
      }
      repeats = i > 0 && sorted[i] == sorted[i - 1] ? repeats + 1 : 1;
      most_repeats_ = std::max(most_repeats_, repeats);
    }
  }

  const Attributes& attributes() const { return attributes_; }

  void infer(const Signature& types) const {
    types.expect_operands(JaggedSlot::count);
    const JaggedSizes sizes = expect_jagged(types, attributes_.key_count);
    const auto with_rows = [&](Index slot, Index rows) {
      return types[slot].present() ? TensorType{types[slot].dtype, types[slot].shape.with_size(0, rows)} : TensorType{};
    };
    const Index most_values = Shape{sizes.values, most_repeats_}.numel();
    types.add_bounded_output(with_rows(JaggedSlot::values, most_values));
    types.add_bounded_output(with_rows(JaggedSlot::weights, most_values));
    types.add_bounded_output({DType::int64, {offset_size(Shape{sizes.bags, most_repeats_}.numel(), 1)}});
    types.add_output(with_rows(JaggedSlot::strides, std::ssize(attributes_.indices)));
    types.add_output(with_rows(JaggedSlot::inverse, std::ssize(attributes_.indices)));
  }

 private:
  Attributes attributes_;
  Index most_repeats_ = 0;
};

}  // namespace jagrec::detail
