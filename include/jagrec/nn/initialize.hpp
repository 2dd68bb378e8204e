#pragma once

#include "jagrec/core/cpu.hpp"
#include "jagrec/core/random.hpp"
#include "jagrec/core/tensor.hpp"

namespace jagrec::detail {

/// Element i is the stream's number i, so a value does not depend on the threads, or on which other rows exist.
inline Tensor<float> uniform_tensor(const Cpu& cpu, const Shape& shape, RandomStream stream, float low, float high) {
  Tensor<float> tensor = Tensor<float>::empty(shape, cpu);
  float* const elements = tensor.mutable_data();
  cpu.parallel_for(tensor.numel(), huge_page_bytes / sizeof(float), [&](Index begin, Index end, int /*worker*/) {
    for (Index i = begin; i < end; ++i) elements[i] = stream.uniform(i, low, high);
  });
  return tensor;
}

}  // namespace jagrec::detail
