#pragma once

#include "jagrec/formats/elements.hpp"
#include "jagrec/ops/cast.hpp"

namespace jagrec::detail {

/// Throws for the first element that a cast would lose, whichever thread has met one.
[[gnu::cold, gnu::noinline]] inline void check_cast(const TensorRef& from, DType to) {
  for (Index i = 0; i < from.shape.numel(); ++i) {
    if (overflows_at(from.address, i, from.dtype, to)) {
      reject_overflow(Cast::name, to, load_double(from.address, i, from.dtype), i);
    }
  }
}

/// Inlined, so that a call with constant types becomes a loop for just those.
[[gnu::always_inline]] inline void cast_elements(const TensorRef& from, DType from_type, void* to, DType to_type,
                                                 Index begin, Index end) {
  const void* const elements = from.address;
  for (Index i = begin; i < end; ++i) {
    if (overflows_at(elements, i, from_type, to_type)) check_cast(from, to_type);
    convert_element(elements, i, from_type, to, i, to_type);
  }
}

template <DType From, DType To>
[[gnu::flatten]] bool cast_if_of(const TensorRef& from, const TensorRef& to, Index begin, Index end) {
  if (from.dtype != From || to.dtype != To) return false;
  cast_elements(from, From, to.address, To, begin, end);
  return true;
}

JAGREC_INLINE void kernel(const Cast& /*op*/, const Cpu& cpu, const KernelCall& call) {
  const TensorRef& from = call.operands[0];
  const TensorRef& to = call.outputs[0];
  cpu.parallel_for(to.shape.numel(), elements_per_task, [&](Index begin, Index end, int /*worker*/) {
    if (is_convertible(from.dtype, to.dtype)) {
      if (find_overflow(from.dtype, element_at(from, begin), to.dtype, end - begin)) check_cast(from, to.dtype);
      return convert(from.dtype, element_at(from, begin), to.dtype, element_at(to, begin), end - begin);
    }
    // Masks and buckets of time take these for each pair of positions.
    const bool is_done = cast_if_of<DType::int64, DType::float32>(from, to, begin, end) ||
                         cast_if_of<DType::float32, DType::int64>(from, to, begin, end) ||
                         cast_if_of<DType::boolean, DType::float32>(from, to, begin, end);
    if (!is_done) cast_elements(from, from.dtype, to.address, to.dtype, begin, end);
  });
}

}  // namespace jagrec::detail
