#pragma once

// The library is header-only unless JAGREC_SEPARATE_COMPILATION is defined. With it, the bodies in .ipp files and the
// largest templates for the Cpu are compiled once, by the files of src/, and a program links them.

#ifdef JAGREC_SEPARATE_COMPILATION

#define JAGREC_INLINE
#define JAGREC_PRECOMPILED(...) extern template __VA_ARGS__

#else

/// Before the declaration and the definition of a function whose body is in an .ipp file.
#define JAGREC_INLINE inline

/// Declares an instance of a template that src/ compiles.
#define JAGREC_PRECOMPILED(...) static_assert(true)

#endif

/// Before a function that kernels of both backends call.
#ifdef __CUDACC__
#define JAGREC_HOST_DEVICE __host__ __device__
#else
#define JAGREC_HOST_DEVICE
#endif
