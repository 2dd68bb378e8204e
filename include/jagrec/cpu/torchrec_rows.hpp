#pragma once

// Rows as the modules of torchrec.quant hold them: bytes whatever the format, with any scale and bias before the codes,
// and zeros up to a multiple of 16. jagrec's have the scale and bias after the codes, and no padding.

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <optional>

#include "jagrec/cpu/row_codec.hpp"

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
/// its scale and bias are finite, the scale is not negative, and any padding is zero. Codes that are taken for a scale
/// fail that in about half of the rows. It reads the first and the last few thousand.
class RowEvidence {
 public:
  /// `bytes` is contiguous, and its table has `width` numbers in a row.
  RowEvidence(const AnyTensor<Cpu>& bytes, Index width)
      : bytes_(ref_of(bytes).data<const std::byte>()), rows_(bytes.size(0)), pitch_(bytes.size(1)), width_(width) {}

  /// For a quantized format.
  bool allows_ours(DataType format) const {
    if (pitch_ != row_bytes(format, width_)) return false;
    return holds_for_rows([&](const std::byte* row) {
      const std::byte* const tail = row + number_bytes(format, width_);
      return is_valid(format == DataType::int8_fp32_scale ? load_scale_and_bias<float>(tail)
                                                          : load_scale_and_bias<Float16>(tail));
    });
  }

  bool allows_torchrec(DataType format) const {
    if (!torchrec_has(format) || pitch_ < row_bytes(format, width_)) return false;
    return holds_for_rows([&](const std::byte* row) {
      return are_zero(row + row_bytes(format, width_), row + pitch_) &&
             (!is_quantized(format) || is_valid(load_scale_and_bias<Float16>(row)));
    });
  }

  /// The format with the fewest bits that TorchRec could have padded to this size. Two may share one: at a width of 16,
  /// int8 and fp16 both take 32 bytes, of which int8 leaves the last 12 zero.
  std::optional<DataType> torchrec_format() const {
    for (const DataType format : {DataType::int4, DataType::int8, DataType::fp16, DataType::fp32}) {
      const bool has_size = pitch_ == torchrec_row_bytes(format, width_) || pitch_ == row_bytes(format, width_);
      if (has_size && allows_torchrec(format)) return format;
    }
    return std::nullopt;
  }

  /// Zeros mean the same in every layout. This reads all the rows, if it must.
  bool is_all_zero() const { return are_zero(bytes_, bytes_ + rows_ * pitch_); }

 private:
  static bool is_valid(const ScaleAndBias& affine) {
    const auto [scale, bias] = affine;
    // The range of a constant row is taken from its rounded bias, and so may be a little below zero.
    return std::isfinite(scale) && std::isfinite(bias) && scale >= -std::abs(bias) / 1024;
  }

  static bool are_zero(const std::byte* first, const std::byte* end) {
    return std::all_of(first, end, [](std::byte byte) { return byte == std::byte{0}; });
  }

  bool holds_for_rows(FunctionRef<bool(const std::byte*)> test) const {
    constexpr Index rows_at_each_end = 4096;
    for (Index i = 0; i < std::min(rows_, rows_at_each_end); ++i) {
      if (!test(bytes_ + i * pitch_) || !test(bytes_ + (rows_ - 1 - i) * pitch_)) return false;
    }
    return true;
  }

  const std::byte* bytes_;
  Index rows_;
  Index pitch_;
  Index width_;
};

}  // namespace jagrec::detail
