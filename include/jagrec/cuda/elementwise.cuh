#pragma once

#include <bit>
#include <cmath>
#include <cstddef>
#include <cstdint>

#include "jagrec/cuda/primitives.cuh"
#include "jagrec/cuda/quads.cuh"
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
  __device__ static float at_least(float x, float bound) { return bound > x ? bound : x; }
  __device__ static float at_most(float x, float bound) { return bound < x ? bound : x; }
  __device__ static float sqrt(float x) { return sqrtf(x); }
  __device__ static Bits to_integers(float x) { return static_cast<Bits>(x); }
  __device__ static float to_floats(Bits x) { return static_cast<float>(x); }
};

#define JAGREC_TARGET __device__
#include "jagrec/ops/vector_math.inc"
#undef JAGREC_TARGET

template <class Formula>
__device__ Quad on_each(const Quad& a, const Quad& b, const Quad& c, const Formula& formula) {
  Quad result;
#pragma unroll
  for (int i = 0; i < quad_size; ++i) result.numbers[i] = formula(a.numbers[i], b.numbers[i], c.numbers[i]);
  return result;
}

template <class V = float>
__device__ Quad apply_to_floats(ElementwiseFunction which, const Quad& a, const Quad& b, const Quad& c) {
  switch (which) {
#define JAGREC_ROW(function, name, operands, types, ...)                                  \
  case ElementwiseFunction::function:                                                     \
    if constexpr (takes_floats(ElementwiseTypes::types)) {                                \
      return on_each(a, b, c, [](V x, V y, V z) { return function##_formula(x, y, z); }); \
    }                                                                                     \
    break;
#include "jagrec/ops/elementwise_table.inc"
  }
  return a;
}

/// One element of an op on integers or bools.
template <class V>
__device__ V apply_to_integers(ElementwiseFunction which, V a, V b, V c) {
  switch (which) {
#define JAGREC_ROW(function, name, operands, types, ...)                                    \
  case ElementwiseFunction::function:                                                       \
    if constexpr (takes_integers(ElementwiseTypes::types)) a = function##_formula(a, b, c); \
    break;
#include "jagrec/ops/elementwise_table.inc"
  }
  return a;
}

}  // namespace device::scalar

namespace device {

/// A tensor that is broadcast to an output.
struct BroadcastOperand {
  const void* elements;
  DType dtype;
  /// Of the four elements that a quad of the output reads: whether they are one, and whether they are an aligned quad.
  bool is_repeated;
  bool is_whole;
  Strides strides;

  static BroadcastOperand of(const TensorRef& operand, const Shape& output) {
    const Strides strides = broadcast_strides(output, operand.shape);
    const bool is_in_run = strides.rank <= 1 || strides.run_length() % quad_size == 0;
    const bool has_quads = operand.dtype == DType::float32 && is_aligned(operand.address);
    return {operand.address, operand.dtype, is_in_run && strides.run_step() == 0,
            is_in_run && strides.run_step() == 1 && has_quads, strides};
  }

  /// For the output's elements from `first` on, of `count` in all.
  __device__ Quad load(Index first, Index count) const {
    if (is_whole && first + quad_size <= count) {
      return QuadAccess<true>{}.load(static_cast<const float*>(elements), strides(first));
    }
    Quad quad{};
    // An index into the quad would put it in memory.
#pragma unroll 1
    for (Index i = first; i < first + quad_size; ++i) {
      const float number = i < count ? load_float(elements, strides(i), dtype) : 0;
      if (is_repeated) return {{number, number, number, number}};
      quad = {{quad.numbers[1], quad.numbers[2], quad.numbers[3], number}};
    }
    return quad;
  }
};

/// A thread takes a quad through a chain. Only a result that a link after the next one reads leaves its registers.
struct FloatChain {
  struct Link : Elementwise::Link {
    std::uint8_t operand_count;
    bool is_kept;
  };

  Link links[Elementwise::most_links]{};
  BroadcastOperand operands[Elementwise::most_operands]{};
  int link_count;
  void* output;
  Index count;
  bool gives_bools;
  bool is_output_aligned;

  FloatChain(const Elementwise& op, const KernelCall& call)
      : link_count(op.link_count),
        output(call.outputs[0].address),
        count(call.outputs[0].shape.numel()),
        gives_bools(call.outputs[0].dtype != DType::float32),
        is_output_aligned(is_aligned(output)) {
    for (std::size_t i = 0; i < call.operands.size(); ++i) {
      operands[i] = BroadcastOperand::of(call.operands[i], call.outputs[0].shape);
    }
    for (int k = 0; k < link_count; ++k) {
      links[k] = {op.links[k], static_cast<std::uint8_t>(row_of(op.links[k].function).operand_count), false};
      for (const int source : op.links[k].registers) {
        const int link = source - Elementwise::most_operands;
        if (link >= 0 && link + 1 < k) links[link].is_kept = true;
      }
    }
  }

  __device__ void operator()(Index thread) const {
    const Index first = thread * quad_size;
    Quad kept[Elementwise::most_links];
    Quad result{};
#pragma unroll 1
    for (int k = 0; k < link_count; ++k) {
      const auto argument = [&](int i) {
        const int link = links[k].registers[i] - Elementwise::most_operands;
        if (i >= links[k].operand_count || (link >= 0 && link + 1 == k)) return result;
        return link >= 0 ? kept[link] : operands[links[k].registers[i]].load(first, count);
      };
      result = scalar::apply_to_floats(links[k].function, argument(0), argument(1), argument(2));
      if (links[k].is_kept) kept[k] = result;
    }
    store(first, result);
  }

  __device__ void store(Index first, const Quad& result) const {
    if (gives_bools) {
#pragma unroll
      for (int i = 0; i < quad_size; ++i) {
        if (first + i < count) static_cast<std::uint8_t*>(output)[first + i] = result.numbers[i] != 0 ? 1 : 0;
      }
    } else if (is_output_aligned && first + quad_size <= count) {
      QuadAccess<true>{}.store(static_cast<float*>(output), first, result);
    } else {
      QuadAccess<false>{count}.store(static_cast<float*>(output), first, result);
    }
  }
};

inline void apply_to_integers(const Cuda& cuda, const Elementwise& op, const KernelCall& call) {
  const TensorRef& output = call.outputs[0];
  const auto operand = [&](std::size_t i) {
    return BroadcastOperand::of(call.operands[i < call.operands.size() ? i : 0], output.shape);
  };
  const BroadcastOperand a = operand(0);
  const BroadcastOperand b = operand(1);
  const BroadcastOperand c = operand(2);
  const ElementwiseFunction function = op.links[0].function;
  const FaultReporter faults = fault_reporter(cuda, op.last_row().name);
  void* const results = output.address;
  const DType dtype = output.dtype;
  for_each(cuda, output.shape.numel(), [=] __device__(Index i) {
    const auto at = [i](const BroadcastOperand& from) {
      return Integer(load_integer(from.elements, from.strides(i), from.dtype));
    };
    const Integer result = scalar::apply_to_integers(function, at(a), at(b), at(c));
    if (result.divided_by_zero) faults.report(i, Fault::division_by_zero, i);
    store_integer(results, i, dtype, result.value);
  });
}

}  // namespace device

inline void kernel(const Elementwise& op, const Cuda& cuda, const KernelCall& call) {
  if (call.outputs[0].bytes() == 0) return;
  if (!op.is_on_floats(call)) return device::apply_to_integers(cuda, op, call);
  const device::FloatChain chain(op, call);
  device::for_each(cuda, device::divide_up(chain.count, device::quad_size), chain);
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
