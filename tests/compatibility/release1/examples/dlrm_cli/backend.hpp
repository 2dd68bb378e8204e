#pragma once

// The one difference between //examples:dlrm and //examples:dlrm_cuda. `host` is what reads the logs.

#ifdef DLRM_ON_CUDA

#include <jagrec/jagrec.cuh>

namespace dlrm {
using Backend = jagrec::Cuda;
/// Throws if there is no such GPU.
inline Backend make_backend(const jagrec::Cpu& /*host*/, int gpu) { return Backend({.device = gpu}); }
}  // namespace dlrm

#else

#include <jagrec/jagrec.hpp>

namespace dlrm {
using Backend = jagrec::Cpu;
inline Backend make_backend(const jagrec::Cpu& host, int /*gpu*/) { return host; }
}  // namespace dlrm

#endif
