#pragma once

#if defined(__x86_64__)
#include <cpuid.h>
#endif

#include <cstddef>
#include <cstdint>

#include "jagrec/core/host_memory.hpp"
#include "jagrec/core/unroll.hpp"

namespace jagrec::detail {

inline bool is_amd_before_zen5() {
#if defined(__x86_64__)
  static const bool answer = [] {
    unsigned signature = 0;
    unsigned unused = 0;
    __get_cpuid(1, &signature, &unused, &unused, &unused);
    const unsigned family = ((signature >> 8U) & 0xFU) + ((signature >> 20U) & 0xFFU);
    __builtin_cpu_init();
    return __builtin_cpu_is("amd") && family < 0x1A;
  }();
  return answer;
#else
  return false;
#endif
}

/// Whether rows should be prefetched into L1 and not L2. On the mlperf workload, L2 is 20% faster on AMD's
/// Zen 4. L1 is 12% faster on Zen 5, and 2 to 7% on Intel's Skylake. Other processors have not been measured.
inline bool prefers_prefetch_into_l1() {
#if defined(__x86_64__)
  return !is_amd_before_zen5();
#else
  return false;
#endif
}

/// An address is an integer until it is known to be valid.
[[gnu::always_inline]] inline const std::byte* bytes_at(std::uintptr_t address) {
  return reinterpret_cast<const std::byte*>(address);  // NOLINT(performance-no-int-to-ptr)
}

/// Asks for the cache lines at `address` and at each line's distance after it, within `Bytes`; and for any `others`
/// that lie so many bytes after it.
template <Index Bytes = 1>
[[gnu::always_inline]] inline void prefetch(std::uintptr_t address, bool into_l1, auto... others) {
  if (into_l1) {
    asm("" : "+r"(address));  // Or g++ computes every address before the branch, and runs out of registers.
    JAGREC_UNROLL for (Index at = 0; at < Bytes; at += cache_line_bytes)
        __builtin_prefetch(bytes_at(address + at), 0, 3);
    (__builtin_prefetch(bytes_at(address + others), 0, 3), ...);
  } else {
    JAGREC_UNROLL for (Index at = 0; at < Bytes; at += cache_line_bytes)
        __builtin_prefetch(bytes_at(address + at), 0, 2);
    (__builtin_prefetch(bytes_at(address + others), 0, 2), ...);
  }
}

/// Asks for every cache line of a range. Its callers must be inlined too: g++ takes a function that only prefetches for
/// one without effects, and drops the calls.
[[gnu::always_inline]] inline void prefetch_range(std::uintptr_t first, Index bytes, bool into_l1) {
  const std::uintptr_t end = first + bytes;
  for (std::uintptr_t line = first - first % cache_line_bytes; line < end; line += cache_line_bytes)
    prefetch(line, into_l1);
}

}  // namespace jagrec::detail
