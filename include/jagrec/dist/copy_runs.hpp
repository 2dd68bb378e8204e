#pragma once

#include <algorithm>
#include <cstring>
#include <span>

#include "jagrec/ops/primitives.hpp"

namespace jagrec::detail {

/// Consecutive floats to copy, in a backend's memory.
struct FloatRun {
  const float* from;
  float* to;
  Index count;
};

/// `Lanes` items share a run.
template <Index Lanes>
struct CopyFloatRun {
  const FloatRun* runs;

  JAGREC_HOST_DEVICE void operator()(Index item) const {
    const FloatRun& run = runs[item / Lanes];
    if constexpr (Lanes == 1) {
      ::memcpy(run.to, run.from, run.count * sizeof(float));
    } else {
      for (Index i = item % Lanes; i < run.count; i += Lanes) run.to[i] = run.from[i];
    }
  }
};

/// Copies any number of runs, whose list is on the host. On a GPU that is one launch, and no wait.
template <Eager B>
void copy_runs(const B& backend, std::span<const FloatRun> runs, Scratch& scratch) {
  // Long runs are cut up, so that the work is even.
  constexpr Index longest = 8192;
  constexpr Index lanes = Queued<B> ? 256 : 1;
  Index count = 0;
  for (const FloatRun& run : runs) count += (run.count + longest - 1) / longest;
  if (count == 0) return;
  FloatRun* pieces = scratch.take<FloatRun>(count).data();
  for (FloatRun* next = pieces; const FloatRun& run : runs) {
    for (Index at = 0; at < run.count; at += longest)
      *next++ = {run.from + at, run.to + at, std::min(longest, run.count - at)};
  }
  if constexpr (Queued<B>) {
    FloatRun* const on_device = scratch.take<FloatRun>(count, backend);
    backend.copy_from_host(on_device, pieces, count * Index{sizeof(FloatRun)});
    pieces = on_device;
  }
  for_each_item(backend, count * lanes, longest, CopyFloatRun<lanes>{pieces});
}

}  // namespace jagrec::detail
