#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "jagrec/graph/backward.hpp"
#include "jagrec/ops/jagged.hpp"
#include "jagrec/ops/reshape.hpp"

// Between jagged values of [N, ...], and padded ones of [bags, length, ...].
namespace jagrec::detail {

/// The operands are values, offsets, and optionally a padded tensor whose length to take.
struct PadBags {
  static constexpr std::string_view name = "to_padded_dense";
  static constexpr std::string_view summary =
      "From values, offsets and optionally a tensor whose length to take, a row of `length` for each bag. `padding` is "
      "the bits of an element.";
  /// Longer bags are cut. Without it or the third operand, that of the longest bag.
  std::optional<Index> length{};
  /// The bytes of the element to pad with, which no one type of attribute could hold exactly.
  std::uint64_t padding = 0;
  JAGREC_FIELDS(length, padding)

  void infer(const Signature& types) const {
    types.expect_operands(3);
    const TensorType& values = expect_values(types, 0);
    const Index bags = expect_offsets(types, 1);
    if (length && *length < 0) types.fail("expected a length of 0 or more, got ", *length);
    const Index columns = types[2].present() ? types[2].shape[1] : length.value_or(dynamic);
    types.add_kernel_sized_output({values.dtype, spliced(values.shape, 0, 1, Shape{bags, columns}).to_shape()});
    types.set_size(0, types.size(1, 0) - 1);
    if (types[2].present()) types.set_size(1, types.size(2, 1));
  }

  template <class B>
  static void gradient(Backward<B>& step);
};

/// The operands are a padded tensor and offsets.
struct UnpadBags {
  static constexpr std::string_view name = "from_dense_lengths";
  static constexpr std::string_view summary = "From padded rows and offsets, the values of the bags.";
  /// Whether a bag that is longer than the padded rows ends in zeros, or is an error.
  bool extends = false;
  JAGREC_FIELDS(extends)

  static void infer(const Signature& types) {
    types.expect_operands(2);
    const TensorType& dense = types[0];
    const Index bags = expect_offsets(types, 1);
    if (!dense.present() || dense.shape.rank() < 2 || !may_equal(dense.shape[0], bags)) {
      types.fail("expected a row for each of ", bags, " lengths, in [B, L, ...], got ", dense);
    }
    types.add_kernel_sized_output({dense.dtype, spliced(dense.shape, 0, 2, Shape{dynamic}).to_shape()});
  }

  template <class B>
  static void gradient(Backward<B>& step) {
    step.add(0, call_float(PadBags{}, step.output_gradient(), step.any_operand(1), step.any_operand(0)));
  }
};

template <class B>
void PadBags::gradient(Backward<B>& step) {
  step.add(0, call_float(UnpadBags{.extends = true}, step.output_gradient(), step.any_operand(1)));
}

JAGREC_INLINE void kernel(const PadBags& op, const Cpu& cpu, const KernelCall& call);
JAGREC_INLINE void kernel(const UnpadBags& op, const Cpu& cpu, const KernelCall& call);

}  // namespace jagrec::detail
