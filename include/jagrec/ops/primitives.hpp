#pragma once

#include <string_view>

#include "jagrec/core/cpu.hpp"
#include "jagrec/core/strides.hpp"
#include "jagrec/graph/kernel_call.hpp"

// The few loops from which most dense kernels are made, once for both backends. These are the Cpu's, and
// cuda/primitives.cuh has the same for a GPU.
namespace jagrec::detail {

/// A copy of `count` elements between contiguous memory and the places that `strides` gives.
struct StridedCopy {
  const void* from;
  void* to;
  Strides strides;
  bool writes_strided;  // Whether `strides` is of `to`, and not of `from`.
  Index count;
  Index element_bytes;
};

JAGREC_INLINE void copy_strided(const Cpu& cpu, const StridedCopy& copy);

/// Sums the floats of `wide` down to `narrow`, whose shape broadcasts to it, and divides them by `divisor`. The sums
/// are in double, in an order that follows from the shapes alone.
JAGREC_INLINE void sum_down(const Cpu& cpu, Scratch& scratch, const TensorRef& wide, const TensorRef& narrow,
                            Index divisor);

/// Throws, on behalf of `operation`, unless each of the integer `indices` is in [0, size). A GPU throws later, so what
/// follows must stay in bounds regardless.
JAGREC_INLINE void check_indices(const Cpu& cpu, std::string_view operation, const TensorRef& indices, Index size);

/// Calls `body(i)` for each i in [0, count), in any order and at once. Each call touches about `cost` elements.
template <class Body>
void for_each_item(const Cpu& cpu, Index count, Index cost, const Body& body) {
  cpu.parallel_for(count, grain_for(cost), [&](Index begin, Index end, int /*worker*/) {
    for (Index i = begin; i < end; ++i) body(i);
  });
}

}  // namespace jagrec::detail
