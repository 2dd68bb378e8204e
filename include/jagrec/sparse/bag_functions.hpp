#pragma once

#include <initializer_list>
#include <string_view>
#include <utility>
#include <vector>

#include "jagrec/ops/bags.hpp"
#include "jagrec/sparse/jagged_tensor.hpp"

// Functions within each bag of a jagged tensor, whose values are [N, ...]. Gradients pass through all of them.
namespace jagrec {
namespace detail {

/// The offsets that two jagged tensors share. Throws if they differ.
template <Backend B>
Tensor<Index, B> common_offsets(std::string_view operation, const Tensor<Index, B>& a, const Tensor<Index, B>& b) {
  const TensorState& first = state_of(a);
  const TensorState& second = state_of(b);
  const bool is_held = first.address != nullptr;
  if (a.type() == b.type() && (is_held ? first.address == second.address : first.trace.value == second.trace.value))
    return a;
  return Tensor<Index, B>(on_behalf_of(operation, [&] { return call(SameBags{}, a, b); }).front());
}

template <Backend B>
Tensor<float, B> reduce_bags(Reducer reducer, const JaggedTensor<float, B>& x) {
  return call_float(ReduceBags{reducer}, x.values(), x.offsets());
}

template <Element T, Backend B>
JaggedTensor<T, B> side_of_cut(std::string_view operation, const JaggedTensor<T, B>& x, const Tensor<Index, B>& counts,
                               bool takes_rest) {
  const JaggedParts<T, B>& parts = JaggedAccess::parts(x);
  const auto slots = on_behalf_of(operation, [&] { return call(SplitBags{takes_rest}, parts.slots(), counts); });
  return JaggedAccess::make<JaggedTensor<T, B>>(parts.with_slots(slots));
}

}  // namespace detail

namespace no_adl {

/// A row for each bag: [N, ...] gives [B, ...]. An empty bag gives zeros. The tensor's weights play no part.
template <Backend B>
Tensor<float, B> bag_sum(const JaggedTensor<float, B>& x) {
  return detail::reduce_bags(detail::Reducer::sum, x);
}

template <Backend B>
Tensor<float, B> bag_mean(const JaggedTensor<float, B>& x) {
  return detail::reduce_bags(detail::Reducer::mean, x);
}

template <Backend B>
Tensor<float, B> bag_max(const JaggedTensor<float, B>& x) {
  return detail::reduce_bags(detail::Reducer::max, x);
}

template <Backend B>
Tensor<float, B> bag_min(const JaggedTensor<float, B>& x) {
  return detail::reduce_bags(detail::Reducer::min, x);
}

/// The bags of `like`, in which each value is its bag's row of `rows`: [B, ...] gives [N, ...].
template <Element T, Element U, Backend B>
JaggedTensor<T, B> broadcast_to_bags(const Tensor<T, B>& rows, const JaggedTensor<U, B>& like) {
  return like.with_values(Tensor<T, B>(call(detail::BroadcastBags{}, rows, like.offsets(), like.values()).front()));
}

/// The softmax over each bag's values, for each column by itself.
template <Backend B>
JaggedTensor<float, B> bag_softmax(const JaggedTensor<float, B>& x) {
  const auto powers = x.with_values(exp(x.values() - broadcast_to_bags(detach(bag_max(x)), x).values()));
  return x.with_values(powers.values() / broadcast_to_bags(bag_sum(powers), x).values());
}

/// Each value's place in its bag, from 0.
template <Element T, Backend B>
JaggedTensor<Index, B> bag_positions(const JaggedTensor<T, B>& x) {
  const auto starts = broadcast_to_bags(slice(x.offsets(), 0, 0, -1), x).values();
  return x.with_values(arange(x.values().size(0), starts.backend()) - starts);
}

/// The last `n` values of each bag, or all of a shorter one, with their weights. Throws if `n` is negative.
template <Element T, Backend B>
JaggedTensor<T, B> last_n(const JaggedTensor<T, B>& x, Index n) {
  if (n < 0) detail::fail("last_n", "expected a count of 0 or more, got ", n);
  return detail::side_of_cut("last_n", x, maximum(x.lengths() - n, 0), /*takes_rest=*/true);
}

/// The first `counts[i]` values of each bag i, and the rest. Throws unless each count is from 0 to its bag's length.
template <Element T, Backend B>
std::pair<JaggedTensor<T, B>, JaggedTensor<T, B>> split_bags(const JaggedTensor<T, B>& x,
                                                             const std::type_identity_t<Tensor<Index, B>>& counts) {
  return {detail::side_of_cut("split_bags", x, counts, false), detail::side_of_cut("split_bags", x, counts, true)};
}

/// Bag i holds bag i of each tensor, one after another. Throws unless they have as many bags, rows of one shape, and
/// all or none have weights.
template <Element T, Backend B>
JaggedTensor<T, B> concat_bags(const std::vector<JaggedTensor<T, B>>& tensors) {
  if (tensors.empty()) detail::fail("concat_bags", "expected at least one tensor, got none");
  using Parts = detail::JaggedParts<T, B>;
  std::vector<Parts> parts;
  parts.reserve(tensors.size());
  for (const JaggedTensor<T, B>& tensor : tensors) parts.push_back(detail::JaggedAccess::parts(tensor));
  return detail::JaggedAccess::make<JaggedTensor<T, B>>(Parts::combine("concat_bags", detail::ConcatBags{}, parts));
}

template <Element T, Backend B>
JaggedTensor<T, B> concat_bags(std::initializer_list<JaggedTensor<T, B>> tensors) {
  return concat_bags(std::vector(tensors));
}

}  // namespace no_adl
}  // namespace jagrec
