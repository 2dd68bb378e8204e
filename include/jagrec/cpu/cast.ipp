#pragma once

#include "jagrec/formats/elements.hpp"
#include "jagrec/ops/cast.hpp"

namespace jagrec::detail {

/// Throws for the first element that a cast would lose, whichever thread has met one.
[[gnu::cold]] inline void check_cast(const TensorRef& from, DType to) {
  for (Index i = 0; i < from.shape.numel(); ++i) {
    if (overflows_at(from.address, i, from.dtype, to)) {
      reject_overflow(Cast::name, to, load_double(from.address, i, from.dtype), i);
    }
  }
}

JAGREC_INLINE void kernel(const Cast& /*op*/, const Cpu& cpu, const KernelCall& call) {
  const TensorRef& from = call.operands[0];
  const TensorRef& to = call.outputs[0];
  cpu.parallel_for(to.shape.numel(), elements_per_task, [&](Index begin, Index end, int /*worker*/) {
    if (is_convertible(from.dtype, to.dtype)) {
      if (find_overflow(from.dtype, element_at(from, begin), to.dtype, end - begin)) check_cast(from, to.dtype);
      return convert(from.dtype, element_at(from, begin), to.dtype, element_at(to, begin), end - begin);
    }
    for (Index i = begin; i < end; ++i) {
      if (overflows_at(from.address, i, from.dtype, to.dtype)) check_cast(from, to.dtype);
      convert_element(from.address, i, from.dtype, to.address, i, to.dtype);
    }
  });
}

}  // namespace jagrec::detail
