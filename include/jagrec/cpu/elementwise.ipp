#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "jagrec/cpu/elementwise_kernels.hpp"
#include "jagrec/ops/rejections.hpp"

namespace jagrec::detail {

/// Returns the first element that divides by zero, or `count`.
template <class V = Integer>
Index apply_to_integer_tile(ElementwiseFunction which, const Index* a, const Index* b, const Index* c, Index* results,
                            Index count) {
  switch (which) {
#define JAGREC_ROW(function, name, operands, types, ...)                    \
  case ElementwiseFunction::function:                                       \
    if constexpr (takes_integers(ElementwiseTypes::types)) {                \
      for (Index i = 0; i < count; ++i) {                                   \
        const V result = portable::function##_formula<V>(a[i], b[i], c[i]); \
        if (result.divided_by_zero) return i;                               \
        results[i] = result.value;                                          \
      }                                                                     \
    }                                                                       \
    break;
#include "jagrec/ops/elementwise_table.inc"
  }
  return count;
}

/// One call of a chain. It works on a tile of elements at a time, so that every link's result stays in L1.
class ElementwiseCall {
 public:
  ElementwiseCall(const Elementwise& op, InstructionSet set, const KernelCall& call)
      : op_(op), set_(set), operands_(call.operands), output_(call.outputs[0]) {
    for (std::size_t i = 0; i < operands_.size(); ++i)
      strides_[i] = broadcast_strides(output_.shape, operands_[i].shape);
  }

  void run_on_floats(Index begin, Index end) const {
    const auto apply = JAGREC_KERNEL_FOR(set_, apply_to_floats<>);
    alignas(cache_line_bytes) float tiles[Elementwise::register_count][tile_size];
    const float* registers[Elementwise::register_count];
    Index loaded_until[Elementwise::most_operands] = {};
    for (Index first = begin; first < end; first += tile_size) {
      const Index count = std::min(tile_size, end - first);
      const Index padded = whole_lines(count);
      for (std::size_t i = 0; i < operands_.size(); ++i) {
        if (first + count <= loaded_until[i]) continue;
        registers[i] = load_floats(i, first, count, tiles[i]);
        loaded_until[i] = repeats_until(strides_[i], first);
      }
      const bool writes_output = output_.dtype == DType::float32 && count == padded;
      float* result = nullptr;
      for (int i = 0; i < op_.link_count; ++i) {
        const auto& [function, from] = op_.links[i];
        const int own = Elementwise::most_operands + i;
        result = writes_output && i + 1 == op_.link_count ? output_.data<float>() + first : tiles[own];
        apply(function, registers[from[0]], registers[from[1]], registers[from[2]], result, padded);
        registers[own] = result;
      }
      if (!writes_output) store_floats(result, first, count);
    }
  }

  /// Returns the first element that divides by zero, or `end`.
  Index run_on_integers(Index begin, Index end) const {
    Index tiles[3][tile_size];
    Index results[tile_size];
    const auto& [function, from] = op_.links[0];
    for (Index first = begin; first < end; first += tile_size) {
      const Index count = std::min(tile_size, end - first);
      for (std::size_t i = 0; i < operands_.size(); ++i) load_integers(i, first, count, tiles[i]);
      const Index done =
          apply_to_integer_tile(function, tiles[from[0]], tiles[from[1]], tiles[from[2]], results, count);
      if (done < count) return first + done;
      store_integers(results, first, count);
    }
    return end;
  }

 private:
  static constexpr Index tile_size = 256;

  /// How far the tiles of an operand are the same as the one at `first`, as those of a scalar or of a short row are.
  static Index repeats_until(const Strides& strides, Index first) {
    const bool has_short_rows = strides.rank > 1 && strides.steps[1] == 0 && tile_size % strides.sizes[0] == 0;
    if (strides.run_step() != 0 && !has_short_rows) return 0;
    const Index period = strides.sizes[0] * (has_short_rows ? strides.sizes[1] : 1);
    return first - first % period + period;
  }

  /// An operand's elements, up to a whole cache line: in its own memory if they lie there in order, or else in `tile`.
  const float* load_floats(std::size_t operand, Index first, Index count, float* tile) const {
    const TensorRef& tensor = operands_[operand];
    const Index step = strides_[operand].run_step();
    const float* start = tile;
    strides_[operand].for_each_run(first, first + count, [&](Index number, Index position, Index run) {
      float* const to = tile + (number - first);
      if (tensor.dtype == DType::boolean) {
        for (Index i = 0; i < run; ++i) to[i] = tensor.data<const std::uint8_t>()[position + i * step];
      } else if (step == 0) {
        std::fill_n(to, run, tensor.data<const float>()[position]);
      } else if (run == whole_lines(count)) {
        start = tensor.data<const float>() + position;
      } else {
        std::copy_n(tensor.data<const float>() + position, run, to);
      }
    });
    std::fill(tile + count, tile + whole_lines(count), 1.0F);
    if (tensor.dtype == DType::boolean) std::replace_if(tile, tile + count, [](float byte) { return byte > 1; }, 1.0F);
    return start;
  }

  void store_floats(const float* tile, Index first, Index count) const {
    if (output_.dtype == DType::float32) {
      std::copy_n(tile, count, output_.data<float>() + first);
      return;
    }
    for (Index i = 0; i < count; ++i) output_.data<bool>()[first + i] = tile[i] != 0;
  }

  void load_integers(std::size_t operand, Index first, Index count, Index* tile) const {
    const TensorRef& tensor = operands_[operand];
    const Index step = strides_[operand].run_step();
    strides_[operand].for_each_run(first, first + count, [&](Index number, Index position, Index run) {
      Index* const to = tile + (number - first);
      if (step == 0) {
        std::fill_n(to, run, load_integer(tensor.address, position, tensor.dtype));
      } else if (step == 1 && tensor.dtype == DType::int64) {
        std::copy_n(tensor.data<const Index>() + position, run, to);
      } else {
        for (Index i = 0; i < run; ++i) to[i] = load_integer(tensor.address, position + i * step, tensor.dtype);
      }
    });
  }

  void store_integers(const Index* tile, Index first, Index count) const {
    if (output_.dtype == DType::int64) {
      std::copy_n(tile, count, output_.data<Index>() + first);
    } else if (output_.dtype == DType::boolean) {
      std::transform(tile, tile + count, output_.data<bool>() + first, [](Index number) { return number != 0; });
    } else {
      for (Index i = 0; i < count; ++i) store_integer(output_.address, first + i, output_.dtype, tile[i]);
    }
  }

  const Elementwise& op_;
  InstructionSet set_;
  std::span<const TensorRef> operands_;
  const TensorRef& output_;
  std::array<Strides, Elementwise::most_operands> strides_;
};

JAGREC_INLINE void kernel(const Elementwise& op, const Cpu& cpu, const KernelCall& call) {
  const Index count = call.outputs[0].shape.numel();
  if (count == 0) return;
  const ElementwiseCall elementwise(op, cpu.instruction_set(), call);
  cpu.parallel_for(count, elements_per_task, [&](Index begin, Index end, int /*worker*/) {
    if (op.is_on_floats(call)) return elementwise.run_on_floats(begin, end);
    if (elementwise.run_on_integers(begin, end) < end) reject_division_by_zero(op.last_row().name);
  });
}

}  // namespace jagrec::detail
