#pragma once

#include <algorithm>

#include "jagrec/cuda/blas.cuh"
#include "jagrec/cuda/launch.cuh"
#include "jagrec/ops/linear.hpp"

namespace jagrec::detail {
namespace device {

inline void multiply(const Cuda& cuda, const Products& products) {
  Blas::with(cuda, [&](const Blas& blas) { blas.multiply(products); });
}

inline void run_layer(const Cuda& cuda, const KernelCall& call, bool has_relu) {
  const TensorRef& output = call.outputs[0];
  if (output.bytes() == 0) return;
  const Index width = call.operands[1].shape[0];
  const Layer layer{.x = call.operands[0].data<const float>(),
                    .weight = call.operands[1].data<const float>(),
                    .bias = call.operands[2].data<const float>(),
                    .y = output.data<float>(),
                    .rows = output.shape.numel() / width,
                    .width = width,
                    .depth = call.operands[1].shape[1],
                    .has_relu = has_relu};
  if (layer.depth == 0) {
    cuda.fill_zero(layer.y, output.bytes());
  } else {
    if (Blas::with(cuda, [&](const Blas& blas) { return blas.try_layer(layer); })) return;
    multiply(cuda, {{layer.x}, {layer.weight, true}, layer.y, layer.rows, width, layer.depth});
  }
  for_each(cuda, layer.bias != nullptr || has_relu ? output.shape.numel() : 0, [=] __device__(Index i) {
    const float sum = layer.bias != nullptr ? layer.y[i] + layer.bias[i % width] : layer.y[i];
    layer.y[i] = has_relu && sum < 0 ? 0 : sum;
  });
}

}  // namespace device

inline void kernel(const LinearOp& /*op*/, const Cuda& cuda, const KernelCall& call) {
  device::run_layer(cuda, call, /*has_relu=*/false);
}

inline void kernel(const LinearRelu& /*op*/, const Cuda& cuda, const KernelCall& call) {
  device::run_layer(cuda, call, /*has_relu=*/true);
}

inline void kernel(const MatMul& op, const Cuda& cuda, const KernelCall& call) {
  const TensorRef& output = call.outputs[0];
  if (output.bytes() == 0) return;
  const auto [rows, columns, depth, count, left, right] = MatMulLayout(op, call);
  if (depth == 0) return cuda.fill_zero(output.address, output.bytes());
  // cuBLAS takes the products whose matrices lie evenly apart in both operands.
  const Index run = std::min({count, left.run_length(), right.run_length()});
  for (Index i = 0; i < count; i += run) {
    const device::Factor a{call.operands[0].data<const float>() + left(i) * rows * depth, op.transpose_left,
                           left.run_step() * rows * depth};
    const device::Factor b{call.operands[1].data<const float>() + right(i) * depth * columns, op.transpose_right,
                           right.run_step() * depth * columns};
    device::multiply(cuda, {a, b, output.data<float>() + i * rows * columns, rows, columns, depth, run});
  }
}

}  // namespace jagrec::detail
