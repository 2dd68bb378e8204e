#pragma once

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <utility>

#include "jagrec/core/instruction_set.hpp"
#include "jagrec/cpu/pooling/bag_run.hpp"

#define JAGREC_UNROLL _Pragma("GCC unroll 8")

namespace jagrec::detail {
// Internal linkage: otherwise a file built with wider -m flags could lend its copy of the AVX2 kernel, or of the
// choice between kernels, to the whole program, and crash it on a processor that lacks them.
namespace {

enum class RowKind : std::uint8_t {
  plain,    // Unweighted, and whole vectors. A shorter loop keeps more rows in flight: 8% on mlperf.
  general,  // Any weights, and any width that fits the registers.
  wide      // Any weights, and a block of columns at a time.
};

namespace portable {
#define JAGREC_TARGET

/// `Count` floats in the compiler's own vector type, which it lowers to whatever the target has.
template <class VectorType, int Count>
struct GenericLanes {
  using Vector = VectorType;
  static constexpr Index count = Count;
  static constexpr bool has_plain_kernels = false;  // Not worth every user's compile time.

  static Vector load(const float* from) {
    Vector vector;
    std::memcpy(&vector, from, sizeof vector);
    return vector;
  }
  static Vector multiply_add(Vector a, float b, Vector c) { return a * b + c; }
  static void store(float* to, Vector vector) { std::memcpy(to, &vector, sizeof vector); }
  static void stream(float* to, Vector vector) { store(to, vector); }
  static void finish_streaming() {}
};

using FourFloats = float __attribute__((vector_size(16)));
using Lanes = GenericLanes<FourFloats, 4>;
using OneLane = GenericLanes<float, 1>;

#include "jagrec/cpu/pooling/pool_bags.inc"
#undef JAGREC_TARGET
}  // namespace portable

#if defined(__x86_64__)

namespace avx2 {
#define JAGREC_TARGET __attribute__((target("avx2,fma")))

struct Lanes {
  using Vector = __m256;
  static constexpr Index count = 8;
  static constexpr bool has_plain_kernels = true;

  JAGREC_TARGET static Vector load(const float* from) { return _mm256_loadu_ps(from); }
  JAGREC_TARGET static Vector multiply_add(Vector a, float b, Vector c) {
    return _mm256_fmadd_ps(a, _mm256_set1_ps(b), c);
  }
  JAGREC_TARGET static void store(float* to, Vector vector) { _mm256_storeu_ps(to, vector); }
  JAGREC_TARGET static void stream(float* to, Vector vector) { _mm256_stream_ps(to, vector); }
  JAGREC_TARGET static void finish_streaming() { _mm_sfence(); }
};

#include "jagrec/cpu/pooling/pool_bags.inc"
#undef JAGREC_TARGET
}  // namespace avx2

namespace avx512 {
#define JAGREC_TARGET __attribute__((target("avx512f,avx2,fma")))

struct Lanes {
  using Vector = __m512;
  static constexpr Index count = 16;
  static constexpr bool has_plain_kernels = true;

  JAGREC_TARGET static Vector load(const float* from) { return _mm512_loadu_ps(from); }
  JAGREC_TARGET static Vector multiply_add(Vector a, float b, Vector c) {
    return _mm512_fmadd_ps(a, _mm512_set1_ps(b), c);
  }
  JAGREC_TARGET static void store(float* to, Vector vector) { _mm512_storeu_ps(to, vector); }
  JAGREC_TARGET static void stream(float* to, Vector vector) { _mm512_stream_ps(to, vector); }
  JAGREC_TARGET static void finish_streaming() { _mm_sfence(); }
};

#include "jagrec/cpu/pooling/pool_bags.inc"
#undef JAGREC_TARGET
}  // namespace avx512

#elif defined(__aarch64__)

namespace neon {
#define JAGREC_TARGET

struct Lanes {
  using Vector = float32x4_t;
  static constexpr Index count = 4;
  static constexpr bool has_plain_kernels = true;

  static Vector load(const float* from) { return vld1q_f32(from); }
  static Vector multiply_add(Vector a, float b, Vector c) { return vfmaq_n_f32(c, a, b); }
  static void store(float* to, Vector vector) { vst1q_f32(to, vector); }
  static void stream(float* to, Vector vector) { store(to, vector); }
  static void finish_streaming() {}
};

#include "jagrec/cpu/pooling/pool_bags.inc"
#undef JAGREC_TARGET
}  // namespace neon

#endif

/// The kernel with the widest vectors that `set` allows and the run's rows fill.
inline PoolKernel select_pool_kernel([[maybe_unused]] InstructionSet set, const BagRun& run) {
#if defined(__x86_64__)
  if (set >= InstructionSet::avx512 && run.width >= avx512::Lanes::count) return avx512::kernel_for<avx512::Lanes>(run);
  if (set >= InstructionSet::avx2 && run.width >= avx2::Lanes::count) return avx2::kernel_for<avx2::Lanes>(run);
#elif defined(__aarch64__)
  if (set == InstructionSet::neon && run.width >= neon::Lanes::count) return neon::kernel_for<neon::Lanes>(run);
#endif
  if (run.width >= portable::Lanes::count) return portable::kernel_for<portable::Lanes>(run);
  return portable::kernel_of_size<portable::OneLane, RowKind::general, 1, portable::Lanes::count - 1>(run.width);
}

}  // namespace
}  // namespace jagrec::detail

#undef JAGREC_UNROLL
