#pragma once

#include "jagrec/cuda/elements.cuh"

// Four floats of a row, which is the most that a thread moves at once.
namespace jagrec::detail::device {

inline constexpr int quad_size = 4;

struct Quad {
  float numbers[quad_size];

  __device__ void add(float scale, const Quad& term) {
#pragma unroll
    for (int i = 0; i < quad_size; ++i) numbers[i] += scale * term.numbers[i];
  }
};

/// Reads and writes the quads of rows. If `IsWhole`, each lies inside its row and is aligned, and moves in one piece.
template <bool IsWhole>
struct QuadAccess {
  Index width;

  __device__ Quad load(const float* row, Index column) const {
    if constexpr (IsWhole) {
      // A plain read would be a generic load, since the compiler cannot tell that `row` is in global memory.
      const float4 whole = __ldca(reinterpret_cast<const float4*>(row + column));
      return {{whole.x, whole.y, whole.z, whole.w}};
    } else {
      return load_each(row, DType::float32, column);
    }
  }

  __device__ void store(float* row, Index column, const Quad& quad) const {
    if constexpr (IsWhole) {
      const float* const numbers = quad.numbers;
      __stwb(reinterpret_cast<float4*>(row + column), float4{numbers[0], numbers[1], numbers[2], numbers[3]});
    } else {
#pragma unroll
      for (int i = 0; i < quad_size; ++i) {
        if (column + i < width) row[column + i] = quad.numbers[i];
      }
    }
  }

  /// Past the row's end there are zeros.
  __device__ Quad load_each(const void* row, DType dtype, Index column) const {
    Quad quad{};
#pragma unroll
    for (int i = 0; i < quad_size; ++i) quad.numbers[i] = column + i < width ? load_float(row, column + i, dtype) : 0;
    return quad;
  }
};

}  // namespace jagrec::detail::device
