#pragma once

#include <algorithm>
#include <cstddef>
#include <string_view>

#include "jagrec/formats/elements.hpp"
#include "jagrec/ops/primitives.hpp"
#include "jagrec/ops/reshape.hpp"

namespace jagrec {
namespace detail {

/// From the operands of a gather and then its gradient, the gradient of the first.
struct GatherGradient {
  static constexpr std::string_view name = "jagrec.gather_gradient";
  int axis = 0;
  bool takes_slices = false;
  JAGREC_FIELDS(axis, takes_slices)

  static void infer(const Signature& types) {
    types.expect_operands(3);
    types.add_output(DType::float32, types.sizes(0));
  }
};

/// PyTorch's `gather`, which has an index for each element of its output, or its `index_select`, which has one for each
/// slice along the axis.
template <bool TakesSlices>
struct Gather {
  static constexpr std::string_view name = TakesSlices ? "jagrec.index_select" : "jagrec.gather";
  static constexpr std::string_view summary =
      TakesSlices
          ? "From x and indices, the slices of x along `axis` that they name. Their sizes replace that axis."
          : "From x and indices, which differ in size only along `axis`, the element that each index names there.";
  static constexpr OpTraits traits{.is_pure = true};
  int axis = 0;
  JAGREC_FIELDS(axis)

  void infer(const Signature& types) const {
    types.expect_operands(2);
    const Dims from = types.sizes(0);
    const int along = axis_from_front(name, axis, from.rank());
    const DType index_type = types[1].dtype == DType::int32 ? DType::int32 : DType::int64;
    if (TakesSlices) {
      types.expect(1, "indices", index_type);
      types.add_output(types[0].dtype, spliced(from, along, 1, types.sizes(1)));
    } else {
      types.expect(1, "indices", index_type, types[0].shape.with_size(along, dynamic));
      types.add_output(types[0].dtype, spliced(from, along, 1, Dims{types.size(1, along)}));
    }
  }

  template <class B>
  void gradient(Backward<B>& step) const {
    step.add(0, call_float(GatherGradient{axis, TakesSlices}, step.operands(), step.output_gradient()));
  }
};

/// A gather as [outer, size, inner] to [outer, count, inner]. An item of work is `width` neighbours along `inner`.
struct GatherLayout {
  Index size;
  Index count;
  Index inner;
  Index width;
  bool is_vector;
  bool takes_slices;
  DType index_type;
  const void* indices;

  /// A GPU's threads take an element each, so that neighbours read together.
  GatherLayout(std::span<const TensorRef> operands, int axis, bool slices, bool is_on_gpu)
      : is_vector(operands[0].shape.rank() == 1),
        takes_slices(slices),
        index_type(operands[1].dtype),
        indices(operands[1].address) {
    const Shape& from = operands[0].shape;
    axis = axis_from_front({}, axis, from.rank());
    size = from[axis];
    count = slices ? operands[1].shape.numel() : operands[1].shape[axis];
    inner = from.numel(axis + 1);
    width = slices && !is_on_gpu ? inner : 1;
  }

  /// Where the output's element at `position` is in the operand. A bad index, which has been reported, reads the first.
  JAGREC_HOST_DEVICE Index source_of(Index position) const {
    if (is_vector) {  // Which spares four divisions for each element.
      const Index index = load_integer(indices, position, index_type);
      return is_row(index, size) ? index : 0;
    }
    const Index slice = position / inner;
    const Index index = load_integer(indices, takes_slices ? slice % count : position, index_type);
    return (slice / count * size + (is_row(index, size) ? index : 0)) * inner + position % inner;
  }
};

struct GatherItem {
  GatherLayout layout;
  Index element_bytes;
  const void* from;
  void* to;

  JAGREC_HOST_DEVICE void operator()(Index item) const {
    const Index position = item * layout.width;
    const Index source = layout.source_of(position);
    for (Index i = 0; i < layout.width; ++i) {
      store_bits(to, position + i, element_bytes, load_bits(from, source + i, element_bytes));
    }
  }
};

/// Adds all that was gathered from one line, in order, so that the sums do not depend on the threads.
struct ScatterLine {
  GatherLayout layout;
  const float* terms;
  float* sums;

  JAGREC_HOST_DEVICE void operator()(Index item) const {
    const Index line = item * layout.width;
    for (Index j = 0; j < layout.count; ++j) {
      const Index position = (line / layout.inner * layout.count + j) * layout.inner + line % layout.inner;
      const Index source = layout.source_of(position);
      for (Index i = 0; i < layout.width; ++i) sums[source + i] += terms[position + i];
    }
  }
};

template <bool TakesSlices, Eager B>
void kernel(const Gather<TakesSlices>& op, const B& backend, const KernelCall& call) {
  const TensorRef& output = call.outputs[0];
  const GatherLayout layout(call.operands, op.axis, TakesSlices, Queued<B>);
  check_indices(backend, op.name, call.operands[1], layout.size);
  if (output.bytes() == 0 || layout.size == 0) return backend.fill_zero(output.address, output.bytes());
  for_each_item(backend, output.shape.numel() / layout.width, layout.width,
                GatherItem{layout, size_of(output.dtype), call.operands[0].address, output.address});
}

template <Eager B>
void kernel(const GatherGradient& op, const B& backend, const KernelCall& call) {
  const TensorRef& sums = call.outputs[0];
  backend.fill_zero(sums.address, sums.bytes());
  if (sums.bytes() == 0) return;
  const GatherLayout layout(call.operands, op.axis, op.takes_slices, Queued<B>);
  for_each_item(backend, sums.shape.numel() / layout.size / layout.width, layout.count * layout.width,
                ScatterLine{layout, call.operands[2].data<float>(), sums.data<float>()});
}

}  // namespace detail

namespace no_adl {

/// The element that each index names along an axis: for axis 1, `result[i][j] = x[i][indices[i][j]]`. The other sizes
/// of `indices` are those of `x`. Throws for an index that is negative or too large.
template <Backend B, Element T, IdType Id>
Tensor<T, B> gather(const Tensor<T, B>& x, int axis, const Tensor<Id, B>& indices) {
  return Tensor<T, B>(call(detail::Gather<false>{axis}, x, indices).front());
}

/// The slices along an axis that `indices` name. Their shape takes the place of that axis, so with axis 0 this is
/// `x[indices]`. Throws as `gather` does.
template <Backend B, Element T, IdType Id>
Tensor<T, B> index_select(const Tensor<T, B>& x, int axis, const Tensor<Id, B>& indices) {
  return Tensor<T, B>(call(detail::Gather<true>{axis}, x, indices).front());
}

}  // namespace no_adl
}  // namespace jagrec
