#pragma once

#include <utility>

#include "jagrec/graph/mark.hpp"
#include "jagrec/sparse/keyed_jagged_tensor.hpp"

namespace jagrec {

/// The two sizes of a keyed batch that change from one to the next.
struct BatchSizes {
  /// Its `stride()`.
  DynamicSize samples{};
  /// The stored values of all its keys together.
  DynamicSize values{};
};

/// The same batch with hints for `trace`: `mark_dynamic(ids, {.samples{"batch", 1, 512}, .values{.max = 50'000}})`.
/// Throws if `samples` is named or bounded and the batch is variable without inverse indices, so has no such size.
template <Element T, Eager B>
[[nodiscard]] KeyedJaggedTensor<T, B> mark_dynamic(const KeyedJaggedTensor<T, B>& batch, const BatchSizes& sizes = {}) {
  detail::JaggedParts<T, B> parts = detail::JaggedAccess::parts(batch);
  parts.values = mark_dynamic(parts.values, 0, sizes.values);
  if (parts.weights) parts.weights = mark_dynamic(*parts.weights, 0, sizes.values);
  if (parts.inverse) parts.inverse = mark_dynamic(*parts.inverse, 1, sizes.samples);
  if (!parts.strides && !batch.keys().empty()) {
    const SizeHint bags{.size = sizes.samples, .scale = batch.keys().size(), .offset = 1};
    parts.offsets = detail::with_hint("mark_dynamic", batch.offsets(), bags);
  } else if (parts.inverse || sizes.samples == DynamicSize{}) {
    parts.offsets = mark_unbacked(batch.offsets(), 0);
  } else {
    detail::fail("mark_dynamic", "expected a batch with a number of samples to name or bound, got one ",
                 parts.strides ? "that is variable and has no inverse indices" : "without keys");
  }
  return detail::JaggedAccess::make<KeyedJaggedTensor<T, B>>(batch.keys(), std::move(parts));
}

}  // namespace jagrec
