#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <vector>

#include "jagrec/core/function_ref.hpp"
#include "jagrec/core/table_format.hpp"
#include "jagrec/formats/convert.hpp"

// Between rows of floats and each DataType. Quantizing follows FBGEMM's arithmetic step by step, so that the bytes are
// the same.
namespace jagrec::detail {

/// A quantized row's numbers are code · scale + bias.
struct ScaleAndBias {
  float scale = 1;
  float bias = 0;
};

template <class T>
[[gnu::always_inline]] inline T load_unaligned(const std::byte* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

/// Reads two of `T`, which a row of odd width leaves unaligned.
template <class T>
[[gnu::always_inline]] inline ScaleAndBias load_scale_and_bias(const std::byte* from) {
  return {load_unaligned<T>(from), load_unaligned<T>(from + sizeof(T))};
}

template <class T>
void store_scale_and_bias(const ScaleAndBias& affine, std::byte* to) {
  const std::array pair{static_cast<T>(affine.scale), static_cast<T>(affine.bias)};
  std::memcpy(to, pair.data(), sizeof pair);
}

inline void quantize_row(DataType format, const float* numbers, Index width, std::byte* row) {
  const auto [least, greatest] = std::ranges::minmax(std::span(numbers, width));
  const float top_code = format == DataType::int4 ? 15 : 255;
  std::byte* const tail = row + number_bytes(format, width);
  ScaleAndBias affine{(greatest - least) / top_code, least};
  float codes_per_unit = top_code / (greatest - least + 1e-8F);
  if (format == DataType::int8_fp32_scale) {
    store_scale_and_bias<float>(affine, tail);
  } else {
    affine.bias = Float16(least);
    affine.scale = Float16((greatest - affine.bias) / top_code);
    if (affine.scale == 0) affine.scale = 1;
    codes_per_unit = 1 / affine.scale;
    store_scale_and_bias<Float16>(affine, tail);
  }
  for (Index i = 0; i < width; ++i) {
    const auto code =
        static_cast<std::byte>(std::lrint(std::clamp((numbers[i] - affine.bias) * codes_per_unit, 0.0F, top_code)));
    if (format != DataType::int4) {
      row[i] = code;
    } else {
      row[i / 2] = i % 2 == 0 ? code : row[i / 2] | code << 4U;
    }
  }
}

inline void encode_row(DataType format, const float* numbers, Index width, std::byte* row) {
  if (is_quantized(format)) return quantize_row(format, numbers, width, row);
  convert(DType::float32, numbers, storage_dtype(format), row, width);
}

inline void decode_row(DataType format, const std::byte* row, Index width, float* numbers) {
  if (!is_quantized(format)) return convert(storage_dtype(format), row, DType::float32, numbers, width);
  const std::byte* const tail = row + number_bytes(format, width);
  const auto [scale, bias] =
      format == DataType::int8_fp32_scale ? load_scale_and_bias<float>(tail) : load_scale_and_bias<Float16>(tail);
  for (Index i = 0; i < width; ++i) {
    const std::byte code = format == DataType::int4 ? row[i / 2] >> (i % 2 * 4) & std::byte{15} : row[i];
    numbers[i] = static_cast<float>(code) * scale + bias;
  }
}

/// A new tensor whose rows hold, in `format`, the `width` numbers that `fill(row, numbers)` gives each.
inline AnyTensor<Cpu> make_rows(const Cpu& cpu, const TensorType& type, DataType format, Index width,
                                FunctionRef<void(Index, float*)> fill) {
  AnyTensor<Cpu> tensor = AnyTensor<Cpu>::empty(type, cpu);
  auto* const rows = ref_of(tensor).data<std::byte>();
  const Index stride = row_bytes(format, width);
  // A task for each huge page, so that no two threads wait for the same one to be cleared.
  cpu.parallel_for(type.shape[0], static_cast<Index>(huge_page_bytes) / stride,
                   [&](Index begin, Index end, int /*worker*/) {
                     std::vector<float> numbers(width);
                     for (Index row = begin; row < end; ++row) {
                       fill(row, numbers.data());
                       encode_row(format, numbers.data(), width, rows + row * stride);
                     }
                   });
  return tensor;
}

}  // namespace jagrec::detail
