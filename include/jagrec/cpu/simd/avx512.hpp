#pragma once

#if defined(__x86_64__)

#include <immintrin.h>

#include "jagrec/core/unroll.hpp"
#include "jagrec/cpu/simd/avx2.hpp"

#define JAGREC_AVX512 __attribute__((target("avx512f,avx2,fma,f16c")))

namespace jagrec::detail {
namespace {
namespace avx512 {

/// The members of portable::Lanes, for sixteen floats.
struct Lanes {
  using Vector = __m512;
  using Bits = std::int32_t __attribute__((vector_size(64)));
  static constexpr Index count = 16;
  static constexpr int registers = 32;
  using Blocks = std::integer_sequence<int, 8, 6, 4, 3, 2, 1>;
  using UnweightedBlocks = std::integer_sequence<int, 8, 7, 6, 5, 4, 3, 2, 1>;

  // The masked forms give the same instructions as the plain ones, in which g++ 12 sees an uninitialised variable.
  template <DataType Format>
  JAGREC_AVX512 static Vector load(const std::byte* from) {
    constexpr __mmask16 all = 0xFFFF;
    if constexpr (Format == DataType::fp32) {
      return _mm512_loadu_ps(from);
    } else if constexpr (Format == DataType::fp16) {
      return _mm512_maskz_cvtph_ps(all, _mm256_loadu_si256(reinterpret_cast<const __m256i_u*>(from)));
    } else if constexpr (Format == DataType::bf16) {
      const __m256i halves = _mm256_loadu_si256(reinterpret_cast<const __m256i_u*>(from));
      return _mm512_castsi512_ps(_mm512_maskz_slli_epi32(all, _mm512_maskz_cvtepu16_epi32(all, halves), 16));
    } else if constexpr (Format == DataType::int8) {
      const __m128i codes = _mm_loadu_si128(reinterpret_cast<const __m128i_u*>(from));
      return _mm512_maskz_cvtepi32_ps(all, _mm512_maskz_cvtepu8_epi32(all, codes));
    } else {
      // Each lane gets its own code in its low four bits, which is all that the permutation reads of an index.
      const __m512i words = _mm512_mask_set1_epi32(_mm512_set1_epi32(load_unaligned<int>(from)), 0xFF00,
                                                   load_unaligned<int>(from + sizeof(int)));
      const __m512i shifts = _mm512_setr_epi32(0, 4, 8, 12, 16, 20, 24, 28, 0, 4, 8, 12, 16, 20, 24, 28);
      const __m512 values = _mm512_setr_ps(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
      return _mm512_maskz_permutexvar_ps(all, _mm512_maskz_srlv_epi32(all, words, shifts), values);
    }
  }

  JAGREC_AVX512 static Bits load_bytes(const std::byte* from) {
    const __m128i bytes = _mm_loadu_si128(reinterpret_cast<const __m128i_u*>(from));
    return __builtin_bit_cast(Bits, _mm512_maskz_cvtepu8_epi32(0xFFFF, bytes));
  }

  JAGREC_AVX512 static void interleave(Vector& first, Vector& second) {
    const __m512i low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
    const Vector evens = first;
    first = _mm512_permutex2var_ps(evens, low, second);
    second = _mm512_permutex2var_ps(evens, _mm512_add_epi32(low, _mm512_set1_epi32(8)), second);
  }

  JAGREC_AVX512 static Quad load_half_pair(const std::byte* from) { return avx2::Lanes::load_half_pair(from); }

  JAGREC_AVX512 static Vector load(const float* from) { return _mm512_loadu_ps(from); }
  JAGREC_AVX512 static Vector load_first(const float* from, Index lanes) {
    return _mm512_maskz_loadu_ps(first(lanes), from);
  }
  JAGREC_AVX512 static Vector broadcast(float number) { return _mm512_set1_ps(number); }
  JAGREC_AVX512 static Vector multiply_add(Vector a, Vector b, Vector c) { return _mm512_fmadd_ps(a, b, c); }
  JAGREC_AVX512 static Vector at_least(Vector x, Vector bound) { return _mm512_maskz_max_ps(0xFFFF, bound, x); }
  JAGREC_AVX512 static Vector at_most(Vector x, Vector bound) { return _mm512_maskz_min_ps(0xFFFF, bound, x); }
  JAGREC_AVX512 static Vector sqrt(Vector vector) { return _mm512_maskz_sqrt_ps(0xFFFF, vector); }

  JAGREC_AVX512 static Bits to_integers(Vector vector) {
    return __builtin_bit_cast(Bits, _mm512_maskz_cvttps_epi32(0xFFFF, vector));
  }

  JAGREC_AVX512 static Vector to_floats(Bits bits) {
    return _mm512_maskz_cvtepi32_ps(0xFFFF, __builtin_bit_cast(__m512i, bits));
  }

  JAGREC_AVX512 static unsigned non_zero_lanes(Vector vector) {
    return _mm512_cmp_ps_mask(vector, Vector{}, _CMP_NEQ_UQ);
  }

  JAGREC_AVX512 static Quad fold(Vector vector) {
    const __m512d pairs = _mm512_castps_pd(vector);
    return avx2::Lanes::fold(_mm256_castpd_ps(_mm512_maskz_extractf64x4_pd(0xFF, pairs, 0)) +
                             _mm256_castpd_ps(_mm512_maskz_extractf64x4_pd(0xFF, pairs, 1)));
  }

  /// Lane i has the sum of vector i's lanes: that of its `fold`, as (a + b) + (c + d).
  [[gnu::always_inline]] JAGREC_AVX512 static Vector sum_each(const Vector (&vectors)[16]) {
    constexpr __mmask16 all = 0xFFFF;
    Vector folds[4];
    JAGREC_UNROLL for (int i = 0; i < 4; ++i) {
      Vector halves[2];
      JAGREC_UNROLL for (int j = 0; j < 2; ++j) {
        const Vector a = vectors[8 * j + i];
        const Vector b = vectors[8 * j + 4 + i];
        halves[j] = _mm512_maskz_shuffle_f32x4(all, a, b, 0x44) + _mm512_maskz_shuffle_f32x4(all, a, b, 0xEE);
      }
      folds[i] = _mm512_maskz_shuffle_f32x4(all, halves[0], halves[1], 0x88) +
                 _mm512_maskz_shuffle_f32x4(all, halves[0], halves[1], 0xDD);
    }
    return add_neighbours(add_neighbours(folds[0], folds[1]), add_neighbours(folds[2], folds[3]));
  }

  JAGREC_AVX512 static void store(float* to, Vector vector) { _mm512_storeu_ps(to, vector); }

  JAGREC_AVX512 static void store_first(float* to, Vector vector, Index lanes) {
    _mm512_mask_storeu_ps(to, first(lanes), vector);
  }

  JAGREC_AVX512 static void stream(float* to, Vector vector) { _mm512_stream_ps(to, vector); }

 private:
  JAGREC_AVX512 static Vector add_neighbours(Vector a, Vector b) {
    return _mm512_maskz_shuffle_ps(0xFFFF, a, b, 0x88) + _mm512_maskz_shuffle_ps(0xFFFF, a, b, 0xDD);
  }

  static __mmask16 first(Index lanes) { return static_cast<__mmask16>((1U << lanes) - 1); }
};

}  // namespace avx512
}  // namespace
}  // namespace jagrec::detail

#endif
