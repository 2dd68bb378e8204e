#pragma once

// The instructions that multiply the narrow numbers within each 32-bit lane, and add their products to that lane of a
// sum. Vectors of floats carry all of their bits. The extensions are written in assembly, so that they share their base
// set's kernels: an intrinsic would need a function with a target of its own.

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

#include "jagrec/cpu/simd/sets.hpp"

namespace jagrec::detail {
namespace {

#if defined(__x86_64__)

namespace avx2 {

/// Signed bytes. With the signs moved to one side, no pair of products overflows 16 bits.
struct SignedBytes {
  JAGREC_AVX2 static __m256 add(__m256 sum, __m256 inputs, __m256 weights) {
    const __m256i codes = _mm256_castps_si256(weights);
    const __m256i pairs =
        _mm256_maddubs_epi16(_mm256_abs_epi8(codes), _mm256_sign_epi8(_mm256_castps_si256(inputs), codes));
    const __m256i fours = _mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
    return _mm256_castsi256_ps(_mm256_add_epi32(_mm256_castps_si256(sum), fours));
  }
};

/// Unsigned inputs, and signed weights.
struct Vnni {
  static bool is_supported() {
    // Older compilers cannot ask by name. The answer is kept, since asking stalls a virtual machine.
    static const bool answer = [] {
      unsigned eax = 0;
      unsigned ebx = 0;
      unsigned ecx = 0;
      unsigned edx = 0;
      return __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) != 0 && (eax & (1U << 4U)) != 0;
    }();
    return answer;
  }

  JAGREC_AVX2 static __m256 add(__m256 sum, __m256 inputs, __m256 weights) {
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(inputs), "x"(weights));
    return sum;
  }
};

}  // namespace avx2

namespace avx512 {

/// As avx2::Vnni.
struct Vnni {
  static bool is_supported() { return __builtin_cpu_supports("avx512vnni"); }

  JAGREC_AVX512 static __m512 add(__m512 sum, __m512 inputs, __m512 weights) {
    asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(inputs), "v"(weights));
    return sum;
  }
};

struct BFloat16Pairs {
  static bool is_supported() { return __builtin_cpu_supports("avx512bf16"); }

  JAGREC_AVX512 static __m512 add(__m512 sum, __m512 inputs, __m512 weights) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(inputs), "v"(weights));
    return sum;
  }
};

}  // namespace avx512

#elif defined(__aarch64__)

namespace neon {

/// Signed bytes.
struct DotProduct {
  static bool is_supported() {
#if defined(__linux__)
    return (::getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0;
#elif defined(__ARM_FEATURE_DOTPROD)
    return true;
#else
    return false;
#endif
  }

  static float32x4_t add(float32x4_t sum, float32x4_t inputs, float32x4_t weights) {
#if !defined(__ARM_FEATURE_DOTPROD)
    // `sdot`, by its encoding. To name it takes an `.arch`, which would drop the user's extensions from there on.
    asm(".irp n,0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31\n"
        ".set .Ljagrec_v\\n, \\n\n"
        ".endr\n"
        ".inst 0x4E809400 + .Ljagrec_%0 + (.Ljagrec_%1 << 5) + (.Ljagrec_%2 << 16)"
        : "+w"(sum)
        : "w"(inputs), "w"(weights));
#else
    asm("sdot %0.4s, %1.16b, %2.16b" : "+w"(sum) : "w"(inputs), "w"(weights));
#endif
    return sum;
  }
};

}  // namespace neon

#endif

}  // namespace
}  // namespace jagrec::detail
