#pragma once

#include <memory>
#include <string_view>
#include <utility>
#include <vector>

#include "jagrec/graph/size_hint.hpp"
#include "jagrec/pytree/traits.hpp"

// Hints for `trace`, which without them leaves a tensor's batch axis free and fixes its others. Each function returns
// the same elements with one more hint, in place of any earlier one on that axis. Copies of the tensor keep its hints,
// and views do not. A program throws for a batch that breaks one, naming the input and the dimension.
namespace jagrec {
namespace detail {

template <TensorLeaf T>
T with_hint(std::string_view operation, T tensor, const SizeHint& hint) {
  require_data<typename T::BackendType>();
  check_hint(operation, hint, tensor.type());
  std::shared_ptr<const TensorHints>& marked = state_of(tensor).trace.hints;
  std::vector<SizeHint> hints = marked ? marked->hints : std::vector<SizeHint>();
  std::erase_if(hints, [&](const SizeHint& earlier) { return earlier.axis == hint.axis; });
  hints.push_back(hint);
  marked = std::make_shared<const TensorHints>(std::move(hints));
  return tensor;
}

}  // namespace detail

/// Leaves a dimension free, within any bounds: `mark_dynamic(dense, 0, {.name = "batch", .max = 512})`.
template <detail::TensorLeaf T>
[[nodiscard]] T mark_dynamic(const T& tensor, int axis, const DynamicSize& size = {}) {
  return detail::with_hint("mark_dynamic", tensor, {.axis = axis, .size = size});
}

/// Fixes a dimension at the size that it has now, which the model may then read from `type()`.
template <detail::TensorLeaf T>
[[nodiscard]] T mark_static(const T& tensor, int axis) {
  const Index size = axis >= 0 && axis < tensor.rank() ? tensor.size(axis) : 0;
  return detail::with_hint("mark_static", tensor, {.axis = axis, .kind = SizeKind::static_size, .size{"", size, size}});
}

/// Leaves a dimension free, and tells other tracers that it depends on the data: the example says nothing of it.
template <detail::TensorLeaf T>
[[nodiscard]] T mark_unbacked(const T& tensor, int axis) {
  return detail::with_hint("mark_unbacked", tensor, {.axis = axis, .kind = SizeKind::unbacked_size});
}

}  // namespace jagrec
