#pragma once

#include <concepts>
#include <cstdint>
#include <cstring>
#include <optional>
#include <ostream>
#include <string_view>
#include <tuple>
#include <utility>
#include <variant>
#include <vector>

#include "jagrec/ops/padding.hpp"
#include "jagrec/pytree/traits.hpp"
#include "jagrec/sparse/jagged_parts.hpp"

namespace jagrec {

/// A list of bags of different lengths, stored end to end. Values are scalars or rows of any shape, each with an
/// optional weight or row of weights. It is an immutable handle: copies share their tensors, and threads may share it.
///
///     bags     [7, 4]  []  [9]
///     values   7 4 9
///     offsets  0 2 2 3
template <Element T, Backend B = Cpu>
class JaggedTensor : public detail::JaggedBase<T, B> {
 public:
  /// No bags.
  JaggedTensor() : JaggedTensor(Parts::none()) {}

  static JaggedTensor empty() { return {}; }

  /// No bags, with the row width of `other`, and weights if it has them.
  static JaggedTensor empty_like(const JaggedTensor& other) { return other.slice(0, 0); }

  /// Throws unless the lengths add up to the number of values.
  static JaggedTensor from_lengths(Tensor<T, B> values, const Tensor<Index, B>& lengths) {
    return checked({.values = std::move(values), .offsets = detail::offsets_from(lengths)});
  }

  /// Throws unless the offsets rise from 0 to the number of values. Without bags, they may be empty.
  static JaggedTensor from_offsets(Tensor<T, B> values, Tensor<Index, B> offsets) {
    return checked({.values = std::move(values), .offsets = detail::to_be_checked(std::move(offsets))});
  }

  /// The two above, from 32-bit lengths or offsets. On the CPU it keeps that width: see `stored_offsets`.
  template <std::same_as<std::int32_t> Length>
  static JaggedTensor from_lengths(Tensor<T, B> values, const Tensor<Length, B>& lengths) {
    auto offsets = detail::offsets_from(lengths, values.type());
    return checked({.values = std::move(values), .offsets = std::move(offsets)});
  }

  template <std::same_as<std::int32_t> Offset>
  static JaggedTensor from_offsets(Tensor<T, B> values, Tensor<Offset, B> offsets) {
    return checked({.values = std::move(values), .offsets = detail::to_be_checked(std::move(offsets))});
  }

  /// A bag for each tensor, and optionally a tensor of weights for each.
  static JaggedTensor from_dense(const std::vector<Tensor<T, B>>& bags,
                                 const std::vector<Tensor<float, B>>& weights = {}) {
    if (!weights.empty() && weights.size() != bags.size()) {
      detail::fail("from_dense", "expected weights for each of ", bags.size(), " bags, got ", weights.size());
    }
    if (bags.empty()) return none("from_dense");
    std::vector<Parts> parts;
    parts.reserve(bags.size());
    for (const Tensor<T, B>& bag : bags) {
      parts.push_back({bag, weights.empty() ? std::nullopt : std::optional(weights[parts.size()]),
                       Tensor<Index, B>(call(detail::OneBagOffsets{}, bag).front())});
    }
    return JaggedTensor(Parts::combine("from_dense", detail::JoinSamples{1}, parts));
  }

  /// Bag i is the first `lengths[i]` values of row i of `dense`, which is [B, L, ...]. So is `weights`.
  static JaggedTensor from_dense_lengths(const Tensor<T, B>& dense, const Tensor<Index, B>& lengths,
                                         const std::optional<Tensor<float, B>>& weights = {}) {
    Parts parts{.offsets = detail::offsets_from(lengths)};
    parts.values = Tensor<T, B>(call(detail::UnpadBags{}, dense, parts.offsets.wide()).front());
    if (weights) parts.weights = detail::call_float(detail::UnpadBags{}, *weights, parts.offsets.wide());
    return checked(std::move(parts));
  }

  /// The bags of each tensor, one tensor after another. Throws unless all have weights or none has.
  static JaggedTensor join(const std::vector<JaggedTensor>& tensors) {
    if (tensors.empty()) return none("join");
    std::vector<Parts> parts;
    parts.reserve(tensors.size());
    for (const JaggedTensor& tensor : tensors) parts.push_back(tensor.parts_);
    return JaggedTensor(Parts::combine("join", detail::JoinSamples{1}, parts));
  }

  /// The same bags and weights with other values, of any type and row width.
  template <Element U>
  JaggedTensor<U, B> with_values(Tensor<U, B> values) const {
    return JaggedTensor<U, B>::checked({std::move(values), parts_.weights, parts_.offsets});
  }

  /// The same bags with a weight, or a row of weights, for each value.
  JaggedTensor with_weights(Tensor<float, B> weights) const {
    return checked({parts_.values, std::move(weights), parts_.offsets});
  }

  Index bag_count() const { return this->stored_offsets().size(0) - 1; }

  /// On the CPU, the bags in order: `for (const Bag<T> bag : jagged)`.
  detail::BagIterator<T> begin() const { return parts_.iterator_at(0); }
  detail::BagIterator<T> end() const { return parts_.iterator_at(bag_count()); }

  Bag<T> operator[](Index bag) const {
    if (bag < 0 || bag >= bag_count())
      detail::fail("JaggedTensor", "bag ", bag, " is out of range for ", bag_count(), " bags");
    return *parts_.iterator_at(bag);
  }

  /// A copy of bags [first, first + count).
  JaggedTensor slice(Index first, Index count) const {
    return JaggedTensor(parts_.apply(detail::SliceSamples{1, first, count}));
  }

  /// A view of each bag's values, or of its weights. Their number depends on the data, so these cannot be traced.
  std::vector<Tensor<T, B>> to_dense() const { return views_of(this->values()); }
  std::vector<Tensor<float, B>> to_dense_weights() const { return views_of(this->weights()); }

  /// A [B, L, ...] tensor with a bag in each row, padded or cut on the right. L is `length`, or by default that
  /// of the longest bag.
  Tensor<T, B> to_padded_dense(std::optional<Index> length = {}, T padding = {}) const {
    return padded(this->values(), length, padding);
  }

  Tensor<float, B> to_padded_dense_weights(std::optional<Index> length = {}, float padding = 0) const {
    return padded(this->weights(), length, padding);
  }

  /// Exact, in values, weights and lengths. See `allclose` for a tolerance.
  friend bool operator==(const JaggedTensor& a, const JaggedTensor& b) { return a.parts_ == b.parts_; }

  /// Prints `[[7, 4], [], [9]]`, and any weights after it.
  friend std::ostream& operator<<(std::ostream& out, const JaggedTensor& jagged) {
    const std::vector<Index> offsets = jagged.offsets().to_vector();
    detail::print_bags(out, jagged.values(), offsets, 0, jagged.bag_count());
    if (jagged.parts_.weights) detail::print_bags(out << " weights ", jagged.weights(), offsets, 0, jagged.bag_count());
    return out;
  }

 private:
  using Parts = detail::JaggedParts<T, B>;
  using detail::JaggedBase<T, B>::parts_;
  template <Element, Backend>
  friend class JaggedTensor;
  friend detail::JaggedAccess;
  friend pytree::traits<JaggedTensor>;

  explicit JaggedTensor(Parts parts) : detail::JaggedBase<T, B>(std::move(parts)) {}
  static JaggedTensor checked(Parts parts) { return JaggedTensor(std::move(parts).checked("JaggedTensor", 1)); }

  /// What an empty list makes. A trace has no tensor to record it from.
  static JaggedTensor none([[maybe_unused]] std::string_view operation) {
    if constexpr (Eager<B>) return {};
    detail::fail(operation, "expected at least one tensor under a trace, got none");
  }

  template <Element U>
  std::vector<Tensor<U, B>> views_of(const Tensor<U, B>& items) const {
    const std::vector<Index> ends = this->offsets().to_vector();
    std::vector<Tensor<U, B>> views;
    views.reserve(bag_count());
    for (Index bag = 0; bag < bag_count(); ++bag) views.push_back(items.rows(ends[bag], ends[bag + 1] - ends[bag]));
    return views;
  }

  template <Element U>
  Tensor<U, B> padded(const Tensor<U, B>& items, std::optional<Index> length, U padding) const {
    detail::PadBags op{length};
    std::memcpy(&op.padding, &padding, sizeof padding);
    return Tensor<U, B>(call(op, items, this->offsets(), AnyTensor<B>()).front());
  }
};

/// TorchRec's four slots. Flattening fills the offsets and leaves the lengths absent; unflattening takes either.
template <Element T, Backend B>
struct pytree::traits<JaggedTensor<T, B>> {
  using Jagged = JaggedTensor<T, B>;
  using Sizes = std::optional<Tensor<Index, B>>;

  static constexpr std::string_view name = detail::jagged_type;
  static std::monostate context(const Jagged& /*jagged*/) { return {}; }
  static const Keys& child_names(std::monostate /*context*/) { return detail::jagged_slot_names(); }

  static auto children(const Jagged& jagged) {
    return std::tuple(jagged.values(), jagged.weights_or_none(), Sizes(), Sizes(jagged.offsets()));
  }

  static Jagged assemble(std::monostate /*context*/, Tensor<T, B> values, std::optional<Tensor<float, B>> weights,
                         const Sizes& lengths, const Sizes& offsets) {
    return Jagged::checked({std::move(values), std::move(weights), detail::offsets_from(lengths, offsets)});
  }
};

}  // namespace jagrec
