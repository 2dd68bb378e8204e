#pragma once

#include <bit>

#include "jagrec/cuda/broadcast.cuh"
#include "jagrec/cuda/elements.cuh"
#include "jagrec/ops/cast.hpp"
#include "jagrec/ops/elementwise.hpp"

// The function is a kernel's argument and not its template parameter: memory sets their speed, and every kernel costs
// compile time.
namespace jagrec::detail {
namespace device {

__device__ inline float apply(UnaryFunction function, float x) {
  switch (function) {
    case UnaryFunction::negate:
      return -x;
    case UnaryFunction::abs:
      return fabsf(x);
    case UnaryFunction::relu:
      return x < 0 ? 0 : x;
    case UnaryFunction::sigmoid:
      return x < 0 ? expf(x) / (1 + expf(x)) : 1 / (1 + expf(-x));
    case UnaryFunction::tanh:
      return tanhf(x);
    case UnaryFunction::exp:
      return expf(x);
    case UnaryFunction::log:
      return logf(x);
    default:
      return sqrtf(x);
  }
}

__device__ inline float apply(BinaryFunction function, float a, float b) {
  switch (function) {
    case BinaryFunction::add:
      return a + b;
    case BinaryFunction::subtract:
      return a - b;
    case BinaryFunction::multiply:
      return a * b;
    case BinaryFunction::divide:
      return a / b;
    // Where neither comparison holds, one side is NaN and so is the sum.
    case BinaryFunction::maximum:
      return a < b ? b : b <= a ? a : a + b;
    case BinaryFunction::minimum:
      return b < a ? b : a <= b ? a : a + b;
    case BinaryFunction::gate:
      return b > 0 ? a : 0;
    case BinaryFunction::squared_error:
      return (a - b) * (a - b);
    default:
      return fmaxf(a, 0) - a * b + log1pf(expf(-fabsf(a)));
  }
}

inline void map_unary(UnaryFunction function, const Cuda& cuda, const KernelCall& call) {
  const auto* const x = call.operands[0].data<const float>();
  auto* const y = call.outputs[0].data<float>();
  for_each(cuda, call.outputs[0].shape.numel(), [=] __device__(Index i) { y[i] = apply(function, x[i]); });
}

inline void map_binary(BinaryFunction function, const Cuda& cuda, const KernelCall& call) {
  const Shape& shape = call.outputs[0].shape;
  const Indexer in_a = broadcast_indexer(shape, call.operands[0].shape);
  const Indexer in_b = broadcast_indexer(shape, call.operands[1].shape);
  const auto* const a = call.operands[0].data<const float>();
  const auto* const b = call.operands[1].data<const float>();
  auto* const y = call.outputs[0].data<float>();
  for_each(cuda, shape.numel(), [=] __device__(Index i) { y[i] = apply(function, a[in_a(i)], b[in_b(i)]); });
}

}  // namespace device

template <UnaryFunction F>
void kernel(const Unary<F>& /*op*/, const Cuda& cuda, const KernelCall& call) {
  device::map_unary(F, cuda, call);
}

template <BinaryFunction F>
void kernel(const Binary<F>& /*op*/, const Cuda& cuda, const KernelCall& call) {
  device::map_binary(F, cuda, call);
}

inline void kernel(const Constant& op, const Cuda& cuda, const KernelCall& call) {
  const float value = op.value;
  auto* const scalar = call.outputs[0].data<float>();
  device::for_each(cuda, 1, [=] __device__(Index /*thread*/) { *scalar = value; });
}

inline void kernel(const Cast& /*op*/, const Cuda& cuda, const KernelCall& call) {
  const void* const from = call.operands[0].address;
  void* const to = call.outputs[0].address;
  const DType from_type = call.operands[0].dtype;
  const DType to_type = call.outputs[0].dtype;
  const device::FaultReporter faults = device::fault_reporter(cuda, Cast::name);
  device::for_each(cuda, call.outputs[0].present() ? call.outputs[0].shape.numel() : 0, [=] __device__(Index i) {
    if (device::overflows_at(from, i, from_type, to_type)) {
      faults.report(i, device::Fault::overflow, to_type, std::bit_cast<Index>(device::load_double(from, i, from_type)),
                    i);
    }
    device::convert(from, i, from_type, to, i, to_type);
  });
}

}  // namespace jagrec::detail
