#pragma once

#include <cstdint>

#include "jagrec/cuda/launch.cuh"
#include "jagrec/ops/quantized_linear.hpp"

namespace jagrec::detail {

/// It rounds as the CPU does, with a thread for each output. It lets a quantized model run, and is no faster than fp32.
inline void kernel(const QuantizedLinear& /*op*/, const Cuda& cuda, const KernelCall& call) {
  const TensorRef& output = call.outputs[0];
  if (output.bytes() == 0) return;
  const Index width = call.operands[1].shape[0];
  const Index depth = call.operands[1].shape[1];
  const Index rows = output.shape.numel() / width;
  const bool is_int8 = call.operands[1].dtype == DType::int8;
  const auto* const x = call.operands[0].data<const float>();
  const void* const weight = call.operands[1].address;
  const auto* const scales = call.operands[2].data<const float>();
  const auto* const bias = call.operands[3].data<const float>();
  auto* const y = output.data<float>();
  RowCoding* const codings = call.scratch.take<RowCoding>(rows, cuda);
  device::for_each(cuda, is_int8 ? rows : 0, [=] __device__(Index row) {
    float least = 0;
    float greatest = 0;
    bool is_finite = true;
    for (Index k = row * depth; k < (row + 1) * depth; ++k) {
      least = fminf(least, x[k]);
      greatest = fmaxf(greatest, x[k]);
      is_finite = is_finite && x[k] * 0 == 0;
    }
    codings[row] = RowCoding::of(least, greatest, is_finite);
  });
  device::for_each(cuda, rows * width, [=] __device__(Index i) {
    const float* const inputs = x + i / width * depth;
    const Index column = i % width;
    float sum = 0;
    if (is_int8) {
      const RowCoding coding = codings[i / width];
      int total = 0;
      for (Index k = 0; coding.inverse_step != 0 && k < depth; ++k) {
        const int code = static_cast<int>(fmaf(inputs[k], coding.inverse_step, coding.offset())) - coding.zero;
        total += code * static_cast<const std::int8_t*>(weight)[column * depth + k];
      }
      sum = static_cast<float>(total) * coding.step;
    } else {
      for (Index k = 0; k < depth; ++k) {
        sum = fmaf(BFloat16(inputs[k]), static_cast<const BFloat16*>(weight)[column * depth + k], sum);
      }
    }
    y[i] = fmaf(sum, scales != nullptr ? scales[column] : 1, bias != nullptr ? bias[column] : 0);
  });
}

}  // namespace jagrec::detail
