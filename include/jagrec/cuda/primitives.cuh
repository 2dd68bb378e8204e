#pragma once

#include <string_view>

#include "jagrec/cuda/elements.cuh"
#include "jagrec/cuda/threads.cuh"
#include "jagrec/ops/primitives.hpp"

// What ops/primitives.hpp declares for the Cpu.
namespace jagrec::detail {

template <class Body>
void for_each_item(const Cuda& cuda, Index count, Index /*cost*/, const Body& body) {
  device::for_each(cuda, count, body);
}

inline void copy_strided(const Cuda& cuda, const StridedCopy& copy) {
  device::for_each(cuda, copy.count, [=] __device__(Index i) {
    const Index position = copy.strides(i);
    store_bits(copy.to, copy.writes_strided ? position : i, copy.element_bytes,
               load_bits(copy.from, copy.writes_strided ? i : position, copy.element_bytes));
  });
}

/// A tree of sums, whose shape is fixed.
inline void sum_down(const Cuda& cuda, Scratch& scratch, const TensorRef& wide, const TensorRef& narrow,
                     Index divisor) {
  constexpr Index terms_per_thread = 32;
  if (wide.bytes() == 0) return cuda.fill_zero(narrow.address, narrow.bytes());
  const ReducedAxes axes(wide.shape, narrow.shape);
  const auto* const elements = wide.data<const float>();
  auto* const totals = narrow.data<float>();
  const Index count = axes.outputs;
  const double* earlier = nullptr;  // The last level's sums: a row for each term.
  for (Index terms = axes.terms;;) {
    const Index parts = device::divide_up(terms, terms_per_thread);
    double* const sums = parts > 1 ? scratch.take<double>(parts * count, cuda) : nullptr;
    device::for_each(cuda, parts * count, [=] __device__(Index i) {
      const Index first = earlier != nullptr ? i % count : axes.kept(i % count);
      double sum = 0;
      for (Index term = i / count; term < terms; term += parts) {
        sum += earlier != nullptr ? earlier[term * count + first] : elements[first + axes.reduced(term)];
      }
      if (sums != nullptr) sums[i] = sum;
      if (sums == nullptr) totals[i] = static_cast<float>(sum / static_cast<double>(divisor));
    });
    if (sums == nullptr) return;
    earlier = sums;
    terms = parts;
  }
}

inline void check_indices(const Cuda& cuda, std::string_view operation, const TensorRef& indices, Index size) {
  const device::FaultReporter faults = device::fault_reporter(cuda, operation);
  const void* const elements = indices.address;
  const DType dtype = indices.dtype;
  device::for_each(cuda, indices.shape.numel(), [=] __device__(Index i) {
    const Index index = load_integer(elements, i, dtype);
    if (!is_row(index, size)) faults.report(i, device::Fault::index, index, size, i);
  });
}

}  // namespace jagrec::detail
