#pragma once

#if defined(__x86_64__)

#include <immintrin.h>

#include "jagrec/cpu/simd/portable.hpp"

#define JAGREC_AVX2 __attribute__((target("avx2,fma,f16c")))

namespace jagrec::detail {
namespace {
namespace avx2 {

/// The members of portable::Lanes, for eight floats.
struct Lanes {
  using Vector = __m256;
  using Bits = std::int32_t __attribute__((vector_size(32)));
  static constexpr Index count = 8;
  static constexpr int registers = 16;
  using Blocks = std::integer_sequence<int, 16, 12, 8, 6, 4, 2, 1>;
  // Adding straight from memory needs no spare register. With every size, a row of up to 128 floats takes one pass
  // over the ids, and not two: 1.3 to 1.7 times as fast in cache.
  using UnweightedBlocks = std::integer_sequence<int, 16, 15, 14, 13, 12, 11, 10, 9, 8, 7, 6, 5, 4, 3, 2, 1>;

  template <DataType Format>
  JAGREC_AVX2 static Vector load(const std::byte* from) {
    const auto* const block = reinterpret_cast<const __m128i_u*>(from);
    if constexpr (Format == DataType::fp32) {
      return _mm256_loadu_ps(reinterpret_cast<const float*>(from));
    } else if constexpr (Format == DataType::fp16) {
      return _mm256_cvtph_ps(_mm_loadu_si128(block));
    } else if constexpr (Format == DataType::bf16) {
      return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(_mm_loadu_si128(block)), 16));
    } else if constexpr (Format == DataType::int8) {
      return _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(_mm_loadl_epi64(block)));
    } else {
      const __m256i shifts = _mm256_setr_epi32(0, 4, 8, 12, 16, 20, 24, 28);
      const __m256i codes = _mm256_srlv_epi32(_mm256_set1_epi32(load_unaligned<int>(from)), shifts);
      return _mm256_cvtepi32_ps(_mm256_and_si256(codes, _mm256_set1_epi32(15)));
    }
  }

  // Only the x86 sets have the next two.

  JAGREC_AVX2 static Bits load_bytes(const std::byte* from) {
    return __builtin_bit_cast(Bits, _mm256_cvtepu8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i_u*>(from))));
  }

  /// From the even and the odd ones of sixteen numbers, the first eight and the last.
  JAGREC_AVX2 static void interleave(Vector& first, Vector& second) {
    const Vector low = _mm256_unpacklo_ps(first, second);
    const Vector high = _mm256_unpackhi_ps(first, second);
    first = _mm256_permute2f128_ps(low, high, 0x20);
    second = _mm256_permute2f128_ps(low, high, 0x31);
  }

  JAGREC_AVX2 static Quad load_half_pair(const std::byte* from) {
    return _mm_cvtph_ps(_mm_cvtsi32_si128(load_unaligned<int>(from)));
  }

  JAGREC_AVX2 static Vector load(const float* from) { return _mm256_loadu_ps(from); }
  JAGREC_AVX2 static Vector load_first(const float* from, Index lanes) {
    return _mm256_maskload_ps(from, first(lanes));
  }
  JAGREC_AVX2 static Vector broadcast(float number) { return _mm256_set1_ps(number); }
  JAGREC_AVX2 static Vector multiply_add(Vector a, Vector b, Vector c) { return _mm256_fmadd_ps(a, b, c); }
  JAGREC_AVX2 static Vector at_least(Vector x, Vector bound) { return _mm256_max_ps(bound, x); }
  JAGREC_AVX2 static Vector at_most(Vector x, Vector bound) { return _mm256_min_ps(bound, x); }
  JAGREC_AVX2 static Vector sqrt(Vector vector) { return _mm256_sqrt_ps(vector); }
  JAGREC_AVX2 static Bits to_integers(Vector vector) { return __builtin_bit_cast(Bits, _mm256_cvttps_epi32(vector)); }
  JAGREC_AVX2 static Vector to_floats(Bits bits) { return _mm256_cvtepi32_ps(__builtin_bit_cast(__m256i, bits)); }
  JAGREC_AVX2 static unsigned non_zero_lanes(Vector vector) {
    return static_cast<unsigned>(_mm256_movemask_ps(_mm256_cmp_ps(vector, Vector{}, _CMP_NEQ_UQ)));
  }
  JAGREC_AVX2 static Quad fold(Vector vector) {
    return _mm256_castps256_ps128(vector) + _mm256_extractf128_ps(vector, 1);
  }

  JAGREC_AVX2 static void store(float* to, Vector vector) { _mm256_storeu_ps(to, vector); }

  JAGREC_AVX2 static void store_first(float* to, Vector vector, Index lanes) {
    _mm256_maskstore_ps(to, first(lanes), vector);
  }

  JAGREC_AVX2 static void stream(float* to, Vector vector) { _mm256_stream_ps(to, vector); }

 private:
  JAGREC_AVX2 static __m256i first(Index lanes) {
    return _mm256_cmpgt_epi32(_mm256_set1_epi32(static_cast<int>(lanes)), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
  }
};

}  // namespace avx2
}  // namespace
}  // namespace jagrec::detail

#endif
