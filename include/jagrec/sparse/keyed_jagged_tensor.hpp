#pragma once

#include <algorithm>
#include <concepts>
#include <cstdint>
#include <numeric>
#include <optional>
#include <ostream>
#include <string>
#include <string_view>
#include <tuple>
#include <utility>
#include <vector>

#include "jagrec/core/dict.hpp"
#include "jagrec/core/keys.hpp"
#include "jagrec/core/plan_cache.hpp"
#include "jagrec/pytree/traits.hpp"
#include "jagrec/sparse/jagged_dict.hpp"
#include "jagrec/sparse/jagged_parts.hpp"
#include "jagrec/sparse/jagged_tensor.hpp"

namespace jagrec {

struct FromDictOptions {
  /// Whether to make a variable batch even of equal bag counts. A trace cannot see the counts, so there it decides.
  bool force_variable_stride = false;
};

/// A batch of sparse features: for each key, a bag of values for each sample. Storage is key-major. It is an immutable
/// handle: copies share their tensors, and threads may share it. The factories throw if the parts do not fit together.
///
///              sample 0  sample 1
///     key a    [7, 4]    []          values   7 4 9 1 1 5
///     key b    [9]       [1, 1, 5]   offsets  0 2 2 3 6
///
/// In a variable batch each key stores its own number of bags, and inverse indices say which one each sample has.
template <Element T, Backend B = Cpu>
class KeyedJaggedTensor : public detail::JaggedBase<T, B> {
 public:
  /// No keys.
  KeyedJaggedTensor() : KeyedJaggedTensor({}, Parts::none()) {}

  /// Fails to compile: only `to` moves data between backends.
  template <Backend Other>
  KeyedJaggedTensor(const KeyedJaggedTensor<T, Other>& other)
      : KeyedJaggedTensor(detail::require_backend<KeyedJaggedTensor>(other)) {}

  static KeyedJaggedTensor empty() { return {}; }

  /// No samples, with the keys and the form of `other`.
  static KeyedJaggedTensor empty_like(const KeyedJaggedTensor& other) { return other.slice(0, 0); }

  /// `lengths` is a vector, or a matrix of keys by samples.
  static KeyedJaggedTensor from_lengths(Keys keys, Tensor<T, B> values, const Tensor<Index, B>& lengths) {
    Tensor<Index, B> offsets = detail::offsets_from(detail::flat_lengths(lengths, keys.size()));
    return checked(std::move(keys), {.values = std::move(values), .offsets = std::move(offsets)});
  }

  /// Without samples, `offsets` may be empty.
  static KeyedJaggedTensor from_offsets(Keys keys, Tensor<T, B> values, Tensor<Index, B> offsets) {
    return checked(std::move(keys),
                   {.values = std::move(values), .offsets = detail::to_be_checked(std::move(offsets))});
  }

  /// `bags_per_key` has a count for each key, or a row for each key with a count for each rank.
  static KeyedJaggedTensor from_variable_batch(Keys keys, Tensor<T, B> values, const Tensor<Index, B>& lengths,
                                               const Tensor<Index, B>& bags_per_key) {
    return checked(
        std::move(keys),
        {.values = std::move(values), .offsets = detail::offsets_from(lengths), .strides = with_ranks(bags_per_key)});
  }

  /// As `from_variable_batch`, from offsets, and so with no copy.
  static KeyedJaggedTensor from_variable_offsets(Keys keys, Tensor<T, B> values, Tensor<Index, B> offsets,
                                                 const Tensor<Index, B>& bags_per_key) {
    return checked(std::move(keys), {.values = std::move(values),
                                     .offsets = detail::to_be_checked(std::move(offsets)),
                                     .strides = with_ranks(bags_per_key)});
  }

  /// The four above, from 32-bit lengths or offsets. On the CPU the batch keeps that width: see `stored_offsets`.
  template <std::same_as<std::int32_t> Length>
  static KeyedJaggedTensor from_lengths(Keys keys, Tensor<T, B> values, const Tensor<Length, B>& lengths) {
    auto offsets = detail::offsets_from(detail::flat_lengths(lengths, keys.size()), values.type());
    return checked(std::move(keys), {.values = std::move(values), .offsets = std::move(offsets)});
  }

  template <std::same_as<std::int32_t> Offset>
  static KeyedJaggedTensor from_offsets(Keys keys, Tensor<T, B> values, Tensor<Offset, B> offsets) {
    return checked(std::move(keys),
                   {.values = std::move(values), .offsets = detail::to_be_checked(std::move(offsets))});
  }

  template <std::same_as<std::int32_t> Length>
  static KeyedJaggedTensor from_variable_batch(Keys keys, Tensor<T, B> values, const Tensor<Length, B>& lengths,
                                               const Tensor<Index, B>& bags_per_key) {
    auto offsets = detail::offsets_from(lengths, values.type());
    return checked(std::move(keys),
                   {.values = std::move(values), .offsets = std::move(offsets), .strides = with_ranks(bags_per_key)});
  }

  template <std::same_as<std::int32_t> Offset>
  static KeyedJaggedTensor from_variable_offsets(Keys keys, Tensor<T, B> values, Tensor<Offset, B> offsets,
                                                 const Tensor<Index, B>& bags_per_key) {
    return checked(std::move(keys), {.values = std::move(values),
                                     .offsets = detail::to_be_checked(std::move(offsets)),
                                     .strides = with_ranks(bags_per_key)});
  }

  /// A key for each entry, in order. The batch is variable if their bag counts differ. Throws unless all have weights
  /// or none has.
  static KeyedJaggedTensor from_jt_dict(const Dict<JaggedTensor<T, B>>& features, const FromDictOptions& options = {}) {
    detail::PermuteKeys op{std::vector<Index>(features.size(), 1), count_from(0, features.size()),
                           options.force_variable_stride};
    std::vector<Parts> parts;
    for (const JaggedTensor<T, B>& feature : features.values()) {
      parts.push_back(detail::JaggedAccess::parts(feature));
      if constexpr (Eager<B>) op.adds_strides |= feature.bag_count() != features.values().front().bag_count();
    }
    if constexpr (Eager<B>) {
      if (parts.empty()) return {};
    }
    return {features.keys(), Parts::combine("from_jt_dict", op, parts)};
  }

  /// The batch that `to_dict` took apart, with its strides and inverse indices.
  static KeyedJaggedTensor from_jt_dict(const JaggedDict<T, B>& dict, const FromDictOptions& options = {}) {
    const Dict<JaggedTensor<T, B>>& features = dict;
    if (!dict.strides_) return from_jt_dict(features, options);
    const Parts bags = from_jt_dict(features, {.force_variable_stride = true}).parts_;
    return checked(dict.keys(), {bags.values, bags.weights, bags.offsets, dict.strides_, dict.inverse_});
  }

  /// The keys of each batch, one batch after another. Those without keys are ignored. The others must have the same
  /// samples, and agree on whether they are weighted, variable and deduplicated.
  static KeyedJaggedTensor concat(const std::vector<KeyedJaggedTensor>& batches) {
    if (batches.empty()) detail::fail("concat", "expected at least one batch, got none");
    detail::PermuteKeys op;
    std::vector<Parts> parts;
    std::vector<std::string> names;
    for (const KeyedJaggedTensor& batch : batches) {
      if (batch.keys_.empty()) continue;
      op.key_counts.push_back(batch.keys_.size());
      parts.push_back(batch.parts_);
      names.insert(names.end(), batch.keys_.begin(), batch.keys_.end());
    }
    if (parts.empty()) return batches.front();
    op.indices = count_from(0, std::ssize(names));
    return {std::move(names), Parts::combine("concat", op, parts)};
  }

  /// The samples of each batch, one batch after another. The batches must have the same keys, in any order, and agree
  /// on whether they are weighted, variable and deduplicated. A variable result has one rank.
  static KeyedJaggedTensor join(const std::vector<KeyedJaggedTensor>& batches) {
    if (batches.empty()) detail::fail("join", "expected at least one batch, got none");
    const Keys& keys = batches.front().keys_;
    std::vector<Parts> parts;
    for (const KeyedJaggedTensor& batch : batches) {
      if (batch.keys_.size() != keys.size()) detail::fail("join", "expected the keys ", keys, ", got ", batch.keys_);
      if (batch.keys_ != keys) keys.expect_unique("join", "keys, or the same order");
      parts.push_back(batch.keys_ == keys ? batch.parts_ : batch.select(keys, "join").parts_);
    }
    return {keys, Parts::combine("join", detail::JoinSamples{keys.size()}, parts)};
  }

  /// The same batch with other values, of any type and row width.
  template <Element U>
  KeyedJaggedTensor<U, B> with_values(Tensor<U, B> values) const {
    return KeyedJaggedTensor<U, B>::checked(
        keys_, {std::move(values), parts_.weights, parts_.offsets, parts_.strides, parts_.inverse});
  }

  /// The same bags with a weight, or a row of weights, for each value.
  KeyedJaggedTensor with_weights(Tensor<float, B> weights) const {
    return checked(keys_, {parts_.values, std::move(weights), parts_.offsets, parts_.strides, parts_.inverse});
  }

  /// For a variable batch. Entry (k, s) of `indices`, a matrix of keys by samples, is which of key k's bags sample s
  /// has.
  KeyedJaggedTensor with_inverse_indices(Tensor<Index, B> indices) const {
    return checked(keys_, {parts_.values, parts_.weights, parts_.offsets, parts_.strides, std::move(indices)});
  }

  const Keys& keys() const& { return keys_; }
  Keys keys() const&& { return keys(); }

  bool variable_stride_per_key() const { return parts_.strides.has_value(); }

  const std::optional<Tensor<Index, B>>& stride_per_key_per_rank() const& { return parts_.strides; }
  std::optional<Tensor<Index, B>> stride_per_key_per_rank() const&& { return stride_per_key_per_rank(); }

  const std::optional<Tensor<Index, B>>& inverse_indices() const& { return parts_.inverse; }
  std::optional<Tensor<Index, B>> inverse_indices() const&& { return inverse_indices(); }

  /// The batch size. For a variable batch, the columns of the inverse indices, or else the most bags that a key has.
  Index stride() const {
    if (parts_.inverse) return parts_.inverse->size(1);
    if (keys_.empty()) return 0;
    if (!parts_.strides) return (this->stored_offsets().size(0) - 1) / keys_.size();
    return std::ranges::max(stride_per_key());
  }

  /// How many bags each key stores.
  std::vector<Index> stride_per_key() const {
    std::vector<Index> strides(keys_.size());
    if (!parts_.strides) {
      std::fill(strides.begin(), strides.end(), stride());
      return strides;
    }
    const Index ranks = parts_.strides->size(1);
    const Tensor<Index> per_rank = detail::on_host(*parts_.strides);
    const Index* row = per_rank.data();
    for (Index& bags : strides) {
      bags = std::accumulate(row, row + ranks, Index{0});
      row += ranks;
    }
    return strides;
  }

  /// Each key's first bag, and then the number of bags.
  std::vector<Index> lengths_offset_per_key() const {
    std::vector<Index> bags = stride_per_key();
    bags.push_back(0);
    std::exclusive_scan(bags.begin(), bags.end(), bags.begin(), Index{0});
    return bags;
  }

  /// Each key's first value, and then the number of values.
  std::vector<Index> offset_per_key() const {
    std::vector<Index> starts = lengths_offset_per_key();
    const AnyTensor<Cpu> offsets = detail::transfer(this->stored_offsets(), Cpu{});
    for (Index& start : starts) start = detail::Integers(detail::ref_of(offsets))[start];
    return starts;
  }

  /// How many values each key stores.
  std::vector<Index> length_per_key() const {
    std::vector<Index> lengths = offset_per_key();
    std::adjacent_difference(lengths.begin(), lengths.end(), lengths.begin());
    lengths.erase(lengths.begin());
    return lengths;
  }

  /// The bags that a key stores. Their values and weights are views. Throws if the key is missing or repeated.
  JaggedTensor<T, B> operator[](std::string_view key) const {
    return bags_of(keys_.index_of(key, "KeyedJaggedTensor"));
  }

  void operator[](Index) const = delete;  // Or a 0 would pass for a null string.

  /// `(*this)[key]` for every key.
  JaggedDict<T, B> to_dict() const {
    keys_.expect_unique("to_dict", "keys");
    std::vector<JaggedTensor<T, B>> features;
    features.reserve(keys_.size());
    for (Index key = 0; key < keys_.size(); ++key) features.push_back(bags_of(key));
    return {{keys_, std::move(features)}, parts_.strides, parts_.inverse};
  }

  /// On the CPU, the bag that a sample has, which inverse indices say if there are any.
  Bag<T> bag(std::string_view key, Index sample) const {
    const Index position = keys_.index_of(key, "KeyedJaggedTensor");
    const auto [first, stored] = stored_range(position, 1);
    const Index samples = parts_.inverse ? stride() : stored;
    if (sample < 0 || sample >= samples) {
      detail::fail("KeyedJaggedTensor", "sample ", sample, " is out of range for ", samples, " samples");
    }
    return *parts_.iterator_at(first + (parts_.inverse ? parts_.inverse->data()[position * samples + sample] : sample));
  }

  /// A copy whose key i is this one's key `indices[i]`. Keys may be repeated or left out.
  KeyedJaggedTensor permute(const std::vector<Index>& indices) const {
    Parts parts = permuted(indices);
    std::vector<std::string> names;
    names.reserve(indices.size());
    for (const Index index : indices) names.push_back(keys_[index]);
    return {std::move(names), std::move(parts)};
  }

  /// Runs of consecutive keys, with as many in each as `segments` says. Values and weights are views.
  std::vector<KeyedJaggedTensor> split(const std::vector<Index>& segments) const {
    const auto reject = [&] {
      detail::fail("split", "expected segments that add up to ", keys_.size(), " keys, got ",
                   detail::to_attribute(segments));
    };
    std::vector<KeyedJaggedTensor> pieces;
    pieces.reserve(segments.size());
    Index first = 0;
    for (const Index count : segments) {
      if (count < 0 || count > keys_.size() - first) reject();
      pieces.push_back(take_keys(first, count));
      first += count;
    }
    if (first != keys_.size()) reject();
    return pieces;
  }

  /// A copy of samples [first, first + count). A variable batch keeps only the bags that they use.
  KeyedJaggedTensor slice(Index first, Index count) const {
    return {keys_, parts_.apply(detail::SliceSamples{keys_.size(), first, count})};
  }

  /// The same samples as a variable batch that stores each key's distinct bags once, so that a lookup pools them once.
  /// Bags are the same if their values and weights are, bit for bit and in order. No gradient passes through it.
  KeyedJaggedTensor deduplicate() const { return {keys_, parts_.apply(detail::DeduplicateSamples{keys_.size()})}; }

  /// The same samples as a fixed batch.
  KeyedJaggedTensor expand() const {
    return parts_.strides ? KeyedJaggedTensor(keys_, parts_.apply(detail::ExpandSamples{keys_.size()})) : *this;
  }

  /// Exact, in keys and in all that is stored. See `allclose` for a tolerance.
  friend bool operator==(const KeyedJaggedTensor& a, const KeyedJaggedTensor& b) {
    return a.keys_ == b.keys_ && a.parts_ == b.parts_;
  }

  /// Prints `{a: [[7, 4], []], b: [[9], [1, 1, 5]]}`, with any weights and inverse indices after each key's bags.
  friend std::ostream& operator<<(std::ostream& out, const KeyedJaggedTensor& batch) {
    out << '{';
    const char* separator = "";
    for (const KeyedJaggedTensor& key : batch.split(std::vector<Index>(batch.keys_.size(), 1))) {
      out << std::exchange(separator, ", ") << key.keys_[0] << ": " << key.stored_bags();
      if (!key.parts_.inverse) continue;
      detail::print_elements(out << " inverse ", key.parts_.inverse->to_vector(), {key.stride()});
    }
    return out << '}';
  }

 private:
  using Parts = detail::JaggedParts<T, B>;
  using detail::JaggedBase<T, B>::parts_;
  template <Element, Backend>
  friend class KeyedJaggedTensor;
  friend detail::JaggedAccess;
  friend pytree::traits<KeyedJaggedTensor>;

  KeyedJaggedTensor(Keys keys, Parts parts) : detail::JaggedBase<T, B>(std::move(parts)), keys_(std::move(keys)) {
    detail::free_second_axis(parts_.strides);
    detail::free_second_axis(parts_.inverse);
  }

  static KeyedJaggedTensor checked(Keys keys, Parts parts) {
    const Index key_count = keys.size();
    return {std::move(keys), std::move(parts).checked("KeyedJaggedTensor", key_count)};
  }

  static Tensor<Index, B> with_ranks(const Tensor<Index, B>& bags_per_key) {
    return bags_per_key.rank() == 1 ? bags_per_key.reshape({dynamic, 1}) : bags_per_key;
  }

  static std::vector<Index> count_from(Index first, Index count) {
    std::vector<Index> indices(count);
    std::iota(indices.begin(), indices.end(), first);
    return indices;
  }

  Parts permuted(std::vector<Index> indices) const {
    return parts_.apply(detail::PermuteKeys{{keys_.size()}, std::move(indices)});
  }

  /// These keys, in this order. Errors name `operation`.
  KeyedJaggedTensor select(const Keys& keys, std::string_view operation) const {
    std::vector<Index> indices;
    for (const std::string& key : keys) indices.push_back(keys_.index_of(key, operation));
    return {keys, permuted(std::move(indices))};
  }

  JaggedTensor<T, B> stored_bags() const {
    return detail::JaggedAccess::make<JaggedTensor<T, B>>(Parts{parts_.values, parts_.weights, parts_.offsets});
  }

  /// The first bag of `count` keys from `first` on, and how many they store.
  std::pair<Index, Index> stored_range(Index first, Index count) const {
    if (!parts_.strides) return {first * stride(), count * stride()};
    const std::vector<Index>& bags = first_bags_.get_once([&] { return lengths_offset_per_key(); });
    return {bags[first], bags[first + count] - bags[first]};
  }

  JaggedTensor<T, B> bags_of(Index key) const {
    if constexpr (Eager<B>) {
      const auto [first, count] = stored_range(key, 1);
      return detail::JaggedAccess::make<JaggedTensor<T, B>>(parts_.view_bags(first, count));
    } else {
      return take_keys(key, 1).stored_bags();
    }
  }

  /// Views. A trace cannot read the offsets, and records an op.
  KeyedJaggedTensor take_keys(Index first, Index count) const {
    if (count == keys_.size()) return *this;
    Keys keys(std::vector<std::string>(keys_.begin() + first, keys_.begin() + first + count));
    if constexpr (Eager<B>) {
      const auto [first_bag, bags] = stored_range(first, count);
      Parts parts = parts_.view_bags(first_bag, bags);
      if (parts_.strides) parts.strides = parts_.strides->rows(first, count);
      if (parts_.inverse) parts.inverse = parts_.inverse->rows(first, count);
      return {std::move(keys), std::move(parts)};
    } else {
      return {std::move(keys), permuted(count_from(first, count))};
    }
  }

  Keys keys_;
  // Of a variable batch. Listing them for each access would cost as much as all the keys, and listing them in the
  // constructor would make every request allocate, or wait for its GPU.
  detail::PlanCache<std::vector<Index>> first_bags_;
};

/// TorchRec's six slots. Flattening fills the offsets and leaves the lengths absent; unflattening takes either.
template <Element T, Backend B>
struct pytree::traits<KeyedJaggedTensor<T, B>> {
  using Batch = KeyedJaggedTensor<T, B>;
  using Sizes = std::optional<Tensor<Index, B>>;

  static constexpr std::string_view name = detail::keyed_jagged_type;
  static const Keys& context(const Batch& batch) { return batch.keys(); }
  static const Keys& child_names(const Keys& /*keys*/) { return detail::keyed_jagged_slot_names(); }

  static auto children(const Batch& batch) {
    return std::tuple(batch.values(), batch.weights_or_none(), Sizes(), Sizes(batch.offsets()),
                      batch.stride_per_key_per_rank(), batch.inverse_indices());
  }

  static Batch assemble(const Keys& keys, Tensor<T, B> values, std::optional<Tensor<float, B>> weights,
                        const Sizes& lengths, const Sizes& offsets, Sizes strides, Sizes inverse) {
    const Sizes flat = lengths ? Sizes(detail::flat_lengths(*lengths, keys.size())) : Sizes();
    return Batch::checked(keys, {std::move(values), std::move(weights), detail::offsets_from(flat, offsets),
                                 std::move(strides), std::move(inverse)});
  }

  static Batch conform(const Batch& batch, const Keys& keys) { return batch.select(keys, name); }
};

}  // namespace jagrec
