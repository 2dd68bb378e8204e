#pragma once

// nvcc passes `#pragma GCC unroll` on to the host compiler, but warns that it does not know it.
#if defined(__NVCC_DIAG_PRAGMA_SUPPORT__)
#pragma nv_diag_suppress 1675
#endif

/// Before a loop over an array of vectors, which stays in registers only if the loop is unrolled.
#define JAGREC_UNROLL _Pragma("GCC unroll 16")

/// Before a long loop with so short a body that counting would take half of its time.
#define JAGREC_UNROLL_4 _Pragma("GCC unroll 4")
