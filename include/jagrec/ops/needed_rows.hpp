#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "jagrec/ops/attention_op.hpp"
#include "jagrec/ops/reshape.hpp"

// The ops with which a plan for serving drops a model's padding. They are never stored, and only the CPU runs them.
namespace jagrec::detail {

/// Which of a tensor's axes have the samples and the positions, if any.
struct PaddedPlace {
  std::optional<int> sample_axis{};
  std::optional<int> position_axis{};
  JAGREC_FIELDS(sample_axis, position_axis)
};

/// What an operand of NeededRows says.
enum class NeedKind : std::uint8_t {
  sizes,           ///< How many samples and positions there are, unless it is broadcast.
  offsets,         ///< Each sample's length.
  positions,       ///< A row of positions for each sample.
  flat_positions,  ///< Numbers that count through all samples' positions.
  nonzeros,        ///< The positions where it is not 0.
  zeros,           ///< Those where it is.
  keys,            ///< Those that this mask of an attention does not hide.
  self_attention,  ///< With the next operand, two masks by which a position needs others.
  second_mask
};

constexpr auto enum_names(NeedKind /*tag*/) {
  return std::to_array<std::string_view>({"sizes", "offsets", "positions", "flat_positions", "nonzeros", "zeros",
                                          "keys", "self_attention", "second_mask"});
}

struct RowNeed {
  NeedKind kind = NeedKind::sizes;
  PaddedPlace place{};
  JAGREC_FIELDS(kind, place)
};

/// Finds how many of its first positions each sample needs, from the lengths, masks and indices that the model itself
/// computes. The outputs are the offsets of those rows, each row's place among all samples' positions, and an empty
/// tensor of [samples, positions, 0].
struct NeededRows {
  static constexpr std::string_view name = "jagrec.needed_rows";
  static constexpr OpTraits traits{.is_pure = true};
  /// One for each operand.
  std::vector<RowNeed> needs{};
  /// What every sample needs.
  Index least = 0;
  JAGREC_FIELDS(needs, least)

  void infer(const Signature& types) const {
    Dims sizes{1, 1, 0};
    for (Index i = 0; i < std::ssize(needs); ++i) {
      if (needs[i].kind != NeedKind::sizes) continue;
      const auto size_at = [&](std::optional<int> axis) { return axis ? types.size(i, *axis) : Dim(1); };
      sizes = broadcast_sizes(types, sizes,
                              {size_at(needs[i].place.sample_axis), size_at(needs[i].place.position_axis), 0});
    }
    types.add_output(DType::int64, {sizes[0] + 1});
    types.add_kernel_sized_output({DType::int64, {dynamic}});
    types.add_output(DType::uint8, sizes);
  }
};

/// From x and the last two outputs of NeededRows, the row of x for each needed row. x starts with an axis of samples,
/// one of positions, or both, as `place` says. Either may be broadcast.
struct TakeRows {
  static constexpr std::string_view name = "jagrec.take_rows";
  static constexpr OpTraits traits{.is_pure = true};
  PaddedPlace place{};
  JAGREC_FIELDS(place)

  int leading_axes() const { return (place.sample_axis ? 1 : 0) + (place.position_axis ? 1 : 0); }

  void infer(const Signature& types) const {
    const auto fits = [&](std::optional<int> axis, int of_all) {
      return !axis || types[0].shape[*axis] == 1 || may_equal(types[0].shape[*axis], types[2].shape[of_all]);
    };
    if (!fits(place.sample_axis, 0) || !fits(place.position_axis, 1)) {
      types.fail("expected shapes that broadcast, got ", types[0].shape, " beside ", types[2].shape[0], " samples of ",
                 types[2].shape[1], " positions");
    }
    types.add_output(types[0].dtype, spliced(types.sizes(0), 0, leading_axes(), Dims{types.size(1, 0)}));
  }
};

JAGREC_INLINE void kernel(const NeededRows& op, const Cpu& cpu, const KernelCall& call);
JAGREC_INLINE void kernel(const TakeRows& op, const Cpu& cpu, const KernelCall& call);

}  // namespace jagrec::detail
