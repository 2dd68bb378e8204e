#pragma once

// Rows as the modules of torchrec.quant hold them: bytes whatever the format, with any scale and bias before the codes,
// and zeros up to a multiple of 16. jagrec's have the scale and bias after the codes, and no padding.

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <optional>
#include <vector>

#include "jagrec/formats/row_codec.hpp"

namespace jagrec::detail {

constexpr bool torchrec_has(DataType format) { return format != DataType::bf16 && format != DataType::int8_fp32_scale; }

inline constexpr Index torchrec_row_alignment = 16;

constexpr Index torchrec_row_bytes(DataType format, Index width) {
  return (row_bytes(format, width) + torchrec_row_alignment - 1) / torchrec_row_alignment * torchrec_row_alignment;
}

/// `theirs` has room for `torchrec_row_bytes`.
inline void row_to_torchrec(DataType format, Index width, const std::byte* ours, std::byte* theirs) {
  std::byte* const end =
      std::rotate_copy(ours, ours + number_bytes(format, width), ours + row_bytes(format, width), theirs);
  std::fill(end, theirs + torchrec_row_bytes(format, width), std::byte{0});
}

inline void row_from_torchrec(DataType format, Index width, const std::byte* theirs, std::byte* ours) {
  const Index size = row_bytes(format, width);
  std::rotate_copy(theirs, theirs + size - number_bytes(format, width), theirs + size, ours);
}

/// Says which layouts and formats a matrix of bytes can be in, from what holds for every row that a quantizer makes:
/// its scale and bias are finite, the scale is positive or the row constant, and any padding is zero. Codes that are
/// taken for a scale fail that in about half of the rows.
class RowEvidence {
 public:
  /// `bytes` is contiguous, and its table has `width` numbers in a row. It takes a few thousand rows from each end, and
  /// passes over those that repeat the last, as untrained ones may.
  RowEvidence(const AnyTensor<Cpu>& bytes, Index width) : pitch_(bytes.size(1)), width_(width) {
    constexpr Index rows_at_each_end = 4096;
    const auto take = [&](Index place) {
      const std::byte* const row = ref_of(bytes).data<const std::byte>() + place * pitch_;
      if (rows_.empty() || !std::equal(row, row + pitch_, rows_.back())) rows_.push_back(row);
    };
    Index first = 0;
    Index end = pitch_ == 0 ? 0 : bytes.size(0);
    while (first < end && std::ssize(rows_) < rows_at_each_end) take(first++);
    while (first < end && std::ssize(rows_) < 2 * rows_at_each_end) take(--end);
  }

  /// For a quantized format.
  bool allows_ours(DataType format) const {
    if (pitch_ != row_bytes(format, width_)) return false;
    return std::ranges::all_of(rows_, [&](const std::byte* row) {
      const std::byte* const tail = row + number_bytes(format, width_);
      return is_valid(
          format == DataType::int8_fp32_scale ? load_scale_and_bias<float>(tail) : load_scale_and_bias<Float16>(tail),
          row, tail);
    });
  }

  /// The format that TorchRec could have made these rows in. Two may share a size: at a width of 16, int8 and fp16 both
  /// take 32 bytes, of which int8 leaves the last 12 zero. So it is the one with the fewest bits; or `expected`, if the
  /// rows mean the same in that.
  std::optional<DataType> torchrec_format(DataType expected) const {
    const bool means_the_same = are_zero_from(is_quantized(expected) ? half_scale_and_bias_bytes : 0);
    if (means_the_same && allows_torchrec(expected)) return expected;
    for (const DataType format : {DataType::int4, DataType::int8, DataType::fp16, DataType::fp32}) {
      if (allows_torchrec(format)) return format;
    }
    return std::nullopt;
  }

  /// Whether TorchRec's rows in `format` seem to be those of a narrower table, and to end in its padding.
  bool ends_in_padding(DataType format) const {
    constexpr Index rows_that_rule_out_chance = 24;
    const Index narrower = width_ - (format == DataType::int4 ? 2 : 1);
    if (std::ssize(rows_) < rows_that_rule_out_chance || narrower < 1) return false;
    return torchrec_row_bytes(format, narrower) == pitch_ && are_zero_from(row_bytes(format, narrower)) &&
           !are_zero_from(half_scale_and_bias_bytes);
  }

  /// Zeros mean the same in every layout.
  bool is_all_zero() const { return are_zero_from(0); }

 private:
  static constexpr Index half_scale_and_bias_bytes = 2 * sizeof(Float16);

  static bool is_valid(const ScaleAndBias& affine, const std::byte* codes, const std::byte* end) {
    const auto [scale, bias] = affine;
    if (scale == 0 && !are_zero(codes, end)) return false;
    // The range of a constant row is taken from its rounded bias, and so may be a little below zero.
    return std::isfinite(scale) && std::isfinite(bias) && scale >= -std::abs(bias) / 1024;
  }

  static bool are_zero(const std::byte* first, const std::byte* end) {
    return std::all_of(first, end, [](std::byte byte) { return byte == std::byte{0}; });
  }

  bool are_zero_from(Index byte) const {
    return std::ranges::all_of(
        rows_, [&](const std::byte* row) { return are_zero(row + std::min(byte, pitch_), row + pitch_); });
  }

  bool allows_torchrec(DataType format) const {
    if (!torchrec_has(format)) return false;
    const Index size = row_bytes(format, width_);
    if ((pitch_ != torchrec_row_bytes(format, width_) && pitch_ != size) || !are_zero_from(size)) return false;
    return !is_quantized(format) || std::ranges::all_of(rows_, [&](const std::byte* row) {
      return is_valid(load_scale_and_bias<Float16>(row), row + half_scale_and_bias_bytes, row + size);
    });
  }

  Index pitch_;
  Index width_;
  std::vector<const std::byte*> rows_;
};

}  // namespace jagrec::detail
