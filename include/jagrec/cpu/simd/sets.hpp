#pragma once

// The vector operations of each instruction set. for_each_set.inc compiles a kernel over them.

#include "jagrec/core/instruction_set.hpp"
#include "jagrec/core/unroll.hpp"
#include "jagrec/cpu/simd/avx2.hpp"
#include "jagrec/cpu/simd/avx512.hpp"
#include "jagrec/cpu/simd/neon.hpp"
#include "jagrec/cpu/simd/portable.hpp"
#include "jagrec/cpu/simd/prefetch.hpp"

/// The copy of `name` that was compiled for `set`.
#if defined(__x86_64__)
#define JAGREC_KERNEL_FOR(set, name) \
  ((set) == InstructionSet::avx512 ? avx512::name : (set) == InstructionSet::avx2 ? avx2::name : portable::name)
#elif defined(__aarch64__)
#define JAGREC_KERNEL_FOR(set, name) ((set) == InstructionSet::neon ? neon::name : portable::name)
#else
#define JAGREC_KERNEL_FOR(set, name) (static_cast<void>(set), portable::name)
#endif

namespace jagrec::detail {

/// An output this large, half of a typical L3, is written around the cache. A smaller one is still there for its
/// reader.
inline constexpr Index streamed_output_bytes = 16 << 20;

/// Orders a thread's streaming stores before its later ones.
inline void finish_streaming() {
#if defined(__x86_64__)
  _mm_sfence();
#endif
}

}  // namespace jagrec::detail
