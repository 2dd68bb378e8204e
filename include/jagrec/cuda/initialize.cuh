#pragma once

#include "jagrec/core/tensor.hpp"
#include "jagrec/cuda/elements.cuh"
#include "jagrec/cuda/launch.cuh"
#include "jagrec/formats/initialize.hpp"

namespace jagrec::detail {

/// The same numbers as on the CPU. Quantized rows are made there, so that there is one codec.
inline AnyTensor<Cuda> initialized_tensor(const Cuda& cuda, const TensorType& type, const Initializer& initializer) {
  if (is_quantized(initializer.format)) return transfer(initialized_tensor(Cpu{}, type, initializer), cuda);
  AnyTensor<Cuda> tensor = AnyTensor<Cuda>::empty(type, cuda);
  void* const elements = ref_of(tensor).address;
  const DType dtype = type.dtype;
  device::for_each(cuda, type.shape.numel(), [=] __device__(Index i) {
    store_float(elements, i, dtype, initializer.number(i / initializer.width, i % initializer.width));
  });
  return tensor;
}

}  // namespace jagrec::detail
