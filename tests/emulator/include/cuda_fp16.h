#pragma once

#include "cuda_runtime.h"

// NOLINTBEGIN(bugprone-reserved-identifier): these are CUDA's names.

struct __half {
  unsigned short bits;
};

inline __half __ushort_as_half(unsigned short bits) { return {bits}; }

inline float __half2float(__half value) {
  const unsigned sign = (value.bits & 0x8000U) << 16;
  const unsigned magnitude = (value.bits & 0x7FFFU) << 13;
  if ((value.bits & 0x7C00U) == 0x7C00U) return __uint_as_float(sign | 0x7F800000U | magnitude);
  // The product moves the exponent's bias from 15 to 127, and normalises subnormal numbers.
  return __uint_as_float(sign | magnitude) * 0x1p112F;
}

// NOLINTEND(bugprone-reserved-identifier)
