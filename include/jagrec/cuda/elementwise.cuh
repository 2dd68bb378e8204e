#pragma once

#include <bit>
#include <cmath>
#include <cstddef>
#include <cstdint>

#include "jagrec/cuda/primitives.cuh"
#include "jagrec/ops/cast.hpp"
#include "jagrec/ops/elementwise_op.hpp"

// The function is a kernel's argument and not its template parameter: memory sets their speed, and every kernel costs
// compile time.
namespace jagrec::detail {
namespace device::scalar {

/// What ops/vector_math.inc needs of cpu/simd/portable.hpp's Lanes, for the one float of a thread.
struct Lanes {
  using Vector = float;
  using Bits = std::int32_t;
  static constexpr Index count = 1;

  __device__ static float load(const float* from) { return *from; }
  __device__ static void store(float* to, float x) { *to = x; }
  __device__ static float broadcast(float x) { return x; }
  __device__ static float multiply_add(float a, float b, float c) { return fmaf(a, b, c); }
  __device__ static float sqrt(float x) { return sqrtf(x); }
  __device__ static Bits to_integers(float x) { return static_cast<Bits>(x); }
  __device__ static float to_floats(Bits x) { return static_cast<float>(x); }
};

#define JAGREC_TARGET __device__
#include "jagrec/ops/vector_math.inc"
#undef JAGREC_TARGET

template <class V>
__device__ V apply_to_floats(ElementwiseFunction which, V a, V b, V c) {
  switch (which) {
#define JAGREC_ROW(function, name, operands, types, ...)                                  \
  case ElementwiseFunction::function:                                                     \
    if constexpr (takes_floats(ElementwiseTypes::types)) a = function##_formula(a, b, c); \
    break;
#include "jagrec/ops/elementwise_table.inc"
  }
  return a;
}

}  // namespace device::scalar

namespace device {

/// One element of a chain.
struct ElementwiseThread {
  struct Operand {
    const void* elements;
    DType dtype;
    Strides strides;
  };

  Elementwise op;
  bool is_on_floats;
  int operand_count;
  void* output;
  DType output_dtype;
  FaultReporter faults;
  Operand operands[Elementwise::most_operands]{};

  __device__ void operator()(Index i) const {
    if (is_on_floats) return on_floats(i);
    Integer values[3];
    for (int k = 0; k < operand_count; ++k) {
      values[k] = load_integer(operands[k].elements, operands[k].strides(i), operands[k].dtype);
    }
    const Integer result = scalar::apply_to_integers(op.links[0].function, values[0], values[1], values[2]);
    if (result.divided_by_zero) faults.report(i, Fault::division_by_zero, i);
    store_integer(output, i, output_dtype, result.value);
  }

  __device__ void on_floats(Index i) const {
    float registers[Elementwise::register_count];
    for (int k = 0; k < operand_count; ++k) {
      registers[k] = load_float(operands[k].elements, operands[k].strides(i), operands[k].dtype);
    }
    float result = 0;
    for (int k = 0; k < op.link_count; ++k) {
      const Elementwise::Link& link = op.links[k];
      result = scalar::apply_to_floats(link.function, registers[link.registers[0]], registers[link.registers[1]],
                                       registers[link.registers[2]]);
      registers[Elementwise::most_operands + k] = result;
    }
    if (output_dtype == DType::float32) {
      static_cast<float*>(output)[i] = result;
    } else {
      store_integer(output, i, output_dtype, result != 0 ? 1 : 0);
    }
  }
};

}  // namespace device

inline void kernel(const Elementwise& op, const Cuda& cuda, const KernelCall& call) {
  const TensorRef& output = call.outputs[0];
  if (output.bytes() == 0) return;
  const bool is_on_floats = op.is_on_floats(call);
  device::ElementwiseThread thread{
      op,
      is_on_floats,
      static_cast<int>(call.operands.size()),
      output.address,
      output.dtype,
      is_on_floats ? device::FaultReporter{} : device::fault_reporter(cuda, op.last_row().name)};
  for (std::size_t i = 0; i < call.operands.size(); ++i) {
    const TensorRef& operand = call.operands[i];
    thread.operands[i] = {operand.address, operand.dtype, broadcast_strides(output.shape, operand.shape)};
  }
  device::for_each(cuda, output.shape.numel(), thread);
}

inline void kernel(const Cast& /*op*/, const Cuda& cuda, const KernelCall& call) {
  const void* const from = call.operands[0].address;
  void* const to = call.outputs[0].address;
  const DType from_type = call.operands[0].dtype;
  const DType to_type = call.outputs[0].dtype;
  const device::FaultReporter faults = device::fault_reporter(cuda, Cast::name);
  device::for_each(cuda, call.outputs[0].shape.numel(), [=] __device__(Index i) {
    if (overflows_at(from, i, from_type, to_type)) {
      faults.report(i, device::Fault::overflow, to_type, std::bit_cast<Index>(load_double(from, i, from_type)), i);
    }
    convert_element(from, i, from_type, to, i, to_type);
  });
}

}  // namespace jagrec::detail
