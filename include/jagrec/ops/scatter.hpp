#pragma once

#include <array>
#include <cstdint>
#include <string_view>

#include "jagrec/ops/cast.hpp"
#include "jagrec/ops/elementwise.hpp"
#include "jagrec/ops/gather.hpp"
#include "jagrec/ops/strided.hpp"

namespace jagrec::detail {

/// What a scatter does with an element and a value that is sent to it.
enum class ScatterReduce : std::uint8_t { replace, sum, product, max, min };

constexpr auto enum_names(ScatterReduce /*tag*/) {
  return std::to_array<std::string_view>({"replace", "sum", "product", "max", "min"});
}

/// The inverse of a gather. Values are applied in order, so of several that replace one element the last stays.
struct Scatter {
  static constexpr std::string_view name = "jagrec.scatter";
  static constexpr std::string_view summary =
      "From x, indices and values of their shape, x with each value sent to the element that its index names along "
      "`axis`. `reduce` is replace, sum, product, max or min.";
  static constexpr OpTraits traits{.is_pure = true};
  int axis = 0;
  ScatterReduce reduce = ScatterReduce::replace;
  JAGREC_FIELDS(axis, reduce)

  void infer(const Signature& types) const {
    types.expect_operands(3);
    const Dims sizes = types.sizes(0);
    const Shape line = types[0].shape.with_size(axis_from_front(name, axis, sizes.rank()), dynamic);
    const Shape& indices = types.expect(1, "indices", DType::int64, line);
    types.expect(2, "values", types[0].dtype, indices);
    if (reduce != ScatterReduce::replace && types[0].dtype != DType::int64) {
      types.expect(0, "an operand", DType::float32);
    }
    types.add_output(types[0].dtype, sizes);
  }

  template <class B>
  void gradient(Backward<B>& step) const {
    const auto x = step.operand(0);
    const auto values = step.operand(2);
    const auto g = step.output_gradient();
    const auto pick = [&](const auto& from) { return call_float(Gather<false>{axis}, from, step.any_operand(1)); };
    const auto send = [&](const auto& to, const auto& from, ScatterReduce how) {
      return call_float(Scatter{axis, how}, to, step.any_operand(1), from);
    };
    const auto filled = [&](const auto& like, float value) { return full(like.shape(), value, g.backend()); };
    if (reduce == ScatterReduce::replace || reduce == ScatterReduce::sum) {
      step.add(0, reduce == ScatterReduce::sum ? g : send(g, filled(values, 0), reduce));
      step.add(2, pick(g));
    } else if (reduce == ScatterReduce::product) {
      // The product of the other values, which dividing the output by a zero would not give.
      const auto is_zero = cast<float>(eq(values, 0));
      const auto other_zeros = pick(send(filled(x, 0), is_zero, ScatterReduce::sum)) - is_zero;
      step.add(0, send(g, values, reduce));
      step.add(2, where(other_zeros > 0, 0.0F, pick(g * send(x, values + is_zero, reduce)) / (values + is_zero)));
    } else {
      // Those that tie share the gradient, as in PyTorch.
      const auto x_wins = cast<float>(eq(x, step.output()));
      const auto value_wins = cast<float>(eq(values, pick(step.output())));
      const auto share = g / send(x_wins, value_wins, ScatterReduce::sum);
      step.add(0, x_wins * share);
      step.add(2, value_wins * pick(share));
    }
  }
};

/// Applies the values of one line in order, so that the result does not depend on the threads.
struct ScatterValues {
  GatherLayout layout;
  ScatterReduce reduce;
  DType dtype;
  Index element_bytes;
  const void* values;
  void* elements;

  JAGREC_HOST_DEVICE void operator()(Index line) const {
    const Index outer = line / layout.inner;
    const Index inner = line % layout.inner;
    for (Index j = 0; j < layout.count; ++j) {
      const Index from = (outer * layout.count + j) * layout.inner + inner;
      const Index index = static_cast<const Index*>(layout.indices)[from];
      if (!is_row(index, layout.size)) continue;  // It has been reported.
      const Index to = (outer * layout.size + index) * layout.inner + inner;
      if (reduce == ScatterReduce::replace) {
        store_bits(elements, to, element_bytes, load_bits(values, from, element_bytes));
      } else if (dtype == DType::float32) {
        combine<float>(static_cast<float*>(elements)[to], static_cast<const float*>(values)[from]);
      } else {
        combine<std::uint64_t>(static_cast<Index*>(elements)[to], static_cast<const Index*>(values)[from]);
      }
    }
  }

  /// Sums and products are in `Wrapping`, in which integers may overflow. NaN wins a comparison.
  template <class Wrapping, class T>
  JAGREC_HOST_DEVICE void combine(T& element, T value) const {
    const auto a = static_cast<Wrapping>(element);
    const auto b = static_cast<Wrapping>(value);
    if (reduce == ScatterReduce::sum || reduce == ScatterReduce::product) {
      element = static_cast<T>(reduce == ScatterReduce::sum ? a + b : a * b);
      return;
    }
    const bool is_nan = value != value;  // NOLINT(misc-redundant-expression)
    if (is_nan || (reduce == ScatterReduce::max ? value > element : value < element)) element = value;
  }
};

template <Eager B>
void kernel(const Scatter& op, const B& backend, const KernelCall& call) {
  const TensorRef& output = call.outputs[0];
  const GatherLayout layout(call.operands, op.axis, /*slices=*/false, Queued<B>);
  check_indices(backend, op.name, call.operands[1], layout.size);
  if (output.bytes() == 0) return;
  backend.copy_rows(output.address, call.operands[0].address, 1, output.bytes(), 0);
  for_each_item(
      backend, output.shape.numel() / layout.size, layout.count + 1,
      ScatterValues{layout, op.reduce, output.dtype, size_of(output.dtype), call.operands[2].address, output.address});
}

}  // namespace jagrec::detail
