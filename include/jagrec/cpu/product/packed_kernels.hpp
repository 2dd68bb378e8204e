#pragma once

// Products with a weight that was packed beforehand, in any format.

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <limits>
#include <span>

#include "jagrec/cpu/elementwise_kernels.hpp"
#include "jagrec/cpu/product/kernels.hpp"
#include "jagrec/cpu/product/packed_product.hpp"
#include "jagrec/cpu/simd/narrow_products.hpp"

#define JAGREC_KERNELS "jagrec/cpu/product/packed_tiles.inc"
#include "jagrec/cpu/simd/for_each_set.inc"

#define JAGREC_KERNELS "jagrec/cpu/product/packed_rows.inc"
#include "jagrec/cpu/simd/for_each_set.inc"

namespace jagrec::detail {

/// The fastest kernel for a format that `set` allows. With `extends`, it may use whichever of that set's extensions the
/// processor has. Every kernel for int8 gives the same sums.
inline PackedKernel packed_kernel(InstructionSet set, DType dtype, [[maybe_unused]] bool extends = true) {
  constexpr int signed_codes = 128;
#if defined(__x86_64__)
  if (set == InstructionSet::avx512) {
    if (dtype == DType::float32) return avx512::kernel_of<avx512::FloatWords>(set);
    if (dtype == DType::bfloat16) {
      if (extends && avx512::BFloat16Pairs::is_supported()) return avx512::kernel_of<avx512::BFloat16Pairs>(set);
      return avx512::kernel_of<avx512::BFloat16Words>(set);
    }
    if (extends && avx512::Vnni::is_supported()) return avx512::kernel_of<avx512::Vnni>(set);
  }
  if (set != InstructionSet::portable) {
    if (dtype == DType::float32) return avx2::kernel_of<avx2::FloatWords>(set);
    if (dtype == DType::bfloat16) return avx2::kernel_of<avx2::BFloat16Words>(set);
    if (extends && avx2::Vnni::is_supported()) return avx2::kernel_of<avx2::Vnni>(set);
    return avx2::kernel_of<avx2::SignedBytes>(set, signed_codes);
  }
#elif defined(__aarch64__)
  if (set == InstructionSet::neon) {
    if (dtype == DType::float32) return neon::kernel_of<neon::FloatWords>(set);
    if (dtype == DType::bfloat16) return neon::kernel_of<neon::BFloat16Words>(set);
    if (extends && neon::DotProduct::is_supported()) return neon::kernel_of<neon::DotProduct>(set, signed_codes);
  }
#endif
  if (dtype == DType::float32) return portable::kernel_of<portable::FloatWords>(set);
  if (dtype == DType::bfloat16) return portable::kernel_of<portable::BFloat16Words>(set);
  return portable::kernel_of<portable::ByteWords>(set, signed_codes);
}

}  // namespace jagrec::detail
