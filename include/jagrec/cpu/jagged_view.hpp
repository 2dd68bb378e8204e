#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

#include "jagrec/core/offsets.hpp"
#include "jagrec/ops/jagged.hpp"
#include "jagrec/ops/rejections.hpp"

namespace jagrec::detail {

/// Throws, on behalf of `operation`, unless the offsets rise from 0 to the number of values. If they are
/// `known_to_rise`, it reads only the two ends.
[[gnu::noinline]] inline void check_offsets(std::string_view operation, const TensorRef& tensor, Index values,
                                            bool known_to_rise = false) {
  const Integers offsets(tensor);
  const Index bags = tensor.shape[0] - 1;
  if (offsets[0] != 0) reject_first_offset(operation, offsets[0]);
  if (!known_to_rise && !never_fall(offsets, bags)) {
    for (Index i = 1; i <= bags; ++i) {
      if (offsets[i] < offsets[i - 1]) reject_falling_offset(operation, offsets[i], offsets[i - 1], i);
    }
  }
  if (offsets[bags] != values) reject_last_offset(operation, offsets[bags], values);
}

/// Calls `visit(key, bags)` with how many bags each key of a variable batch stores. Throws unless they add up to all.
template <class Visit>
void for_each_bag_count(std::string_view operation, std::span<const TensorRef> slots, Index key_count,
                        const Visit& visit) {
  const TensorRef& strides = slots[JaggedSlot::strides];
  const Index all = slots[JaggedSlot::offsets].shape[0] - 1;
  const Index ranks = strides.shape[1];
  Index total = 0;
  for (Index key = 0; key < key_count; ++key) {
    const Index first = total;
    for (const Index bags : std::span(strides.data<const Index>() + key * ranks, ranks)) {
      if (bags < 0 || bags > all - total) reject_stride(operation, bags, total, all);
      total += bags;
    }
    visit(key, total - first);
  }
  if (total != all) reject_stride_total(operation, total, all);
}

/// Throws unless each of a key's inverse indices, if there are any, is one of its `bags`.
inline void check_inverse_row(std::string_view operation, const TensorRef& inverse, Index key, Index bags) {
  for (Index sample = 0, samples = inverse.present() ? inverse.shape[1] : 0; sample < samples; ++sample) {
    if (const Index bag = inverse.data<const Index>()[key * samples + sample]; bag < 0 || bag >= bags) {
      reject_inverse_index(operation, bag, key, sample, bags);
    }
  }
}

/// A jagged batch in host memory whose shapes have passed `expect_jagged`.
///
/// Factories check contents once, but a graph from a file may hand a kernel any integers as offsets or inverse indices.
/// The constructor checks only where each key's bags are, so a kernel checks the rest of whatever it reads.
class JaggedView {
 public:
  /// Errors name `operation`.
  [[gnu::noinline]] JaggedView(std::string_view operation, std::span<const TensorRef> slots, Index key_count,
                               Scratch& scratch)
      : operation_(operation), slots_(slots), key_count_(key_count) {
    if (!is_variable()) {
      fixed_stride_ = bag_count() / std::max<Index>(key_count, 1);
      return;
    }
    first_bags_ = scratch.take<Index>(key_count + 1).data();
    first_bags_[0] = 0;
    for_each_bag_count(operation, slots, key_count,
                       [&](Index key, Index bags) { first_bags_[key + 1] = first_bags_[key] + bags; });
  }

  const TensorRef& values() const { return slots_[JaggedSlot::values]; }
  Index value_count() const { return values().shape[0]; }
  bool is_weighted() const { return slots_[JaggedSlot::weights].present(); }
  /// Null if there are none.
  const float* weights() const { return slots_[JaggedSlot::weights].data<const float>(); }
  Index weights_per_value() const { return slots_[JaggedSlot::weights].shape.numel(1); }

  /// The values, if they are ids.
  Integers ids() const { return Integers(values()); }

  Index key_count() const { return key_count_; }
  Index bag_count() const { return slots_[JaggedSlot::offsets].shape[0] - 1; }
  Index bag_count(Index key) const { return first_bag(key + 1) - first_bag(key); }
  Index first_bag(Index key) const { return first_bags_ != nullptr ? first_bags_[key] : key * fixed_stride_; }

  /// The offsets from this key's first bag on.
  Integers offsets(Index key = 0) const { return Integers(slots_[JaggedSlot::offsets]) + first_bag(key); }

  /// Where a key's values start, or with `key_count()` where the last one's end.
  Index first_value(Index key) const { return offsets(key)[0]; }

  bool is_variable() const { return slots_[JaggedSlot::strides].present(); }

  /// A fixed batch has one rank.
  Index rank_count() const { return is_variable() ? slots_[JaggedSlot::strides].shape[1] : 1; }
  Index bags_of_rank(Index key, Index rank) const {
    return is_variable() ? slots_[JaggedSlot::strides].data<const Index>()[key * rank_count() + rank] : bag_count(key);
  }

  /// Whether samples find their bags through inverse indices.
  bool is_deduplicated() const { return slots_[JaggedSlot::inverse].present(); }

  /// The batch size: the columns of the inverse indices, or else the most bags that a key has.
  Index stride() const {
    if (is_deduplicated()) return slots_[JaggedSlot::inverse].shape[1];
    if (!is_variable()) return fixed_stride_;
    Index most = 0;
    for (Index key = 0; key < key_count(); ++key) most = std::max(most, bag_count(key));
    return most;
  }

  /// Which of its key's bags a sample has.
  Index bag_of(Index key, Index sample) const {
    const TensorRef& inverse = slots_[JaggedSlot::inverse];
    return inverse.present() ? inverse.data<const Index>()[key * inverse.shape[1] + sample] : sample;
  }

  /// Whether sample i has bag i of this key, and there are no others.
  bool has_bags_in_order(Index key) const {
    if (!is_deduplicated()) return true;
    Index sample = 0;
    while (sample < stride() && bag_of(key, sample) == sample) ++sample;
    return sample == stride() && sample == bag_count(key);
  }

  /// Throws unless every key has a bag for every sample.
  void expect_rectangular() const {
    for (Index key = 1; is_variable() && !is_deduplicated() && key < key_count(); ++key) {
      if (bag_count(key) != bag_count(0)) reject_uneven_keys(operation_, bag_count(0), bag_count(key));
    }
  }

  /// Throws unless the whole batch can be read.
  void check() const {
    check_all_offsets();
    for (Index key = 0; key < key_count(); ++key) check_inverse_indices(key);
  }

  /// Throws unless one key can be read.
  void check_key(Index key) const {
    check_bags(key, 0, bag_count(key));
    check_inverse_indices(key);
  }

  /// Throws unless `count` of a key's stored bags, from `first` on, can be read.
  void check_bags(Index key, Index first, Index count) const {
    const Integers own = offsets(key) + first;
    if (own[count] > value_count() || !never_fall(own, count)) check_all_offsets();
  }

  void check_inverse_indices(Index key) const {
    check_inverse_row(operation_, slots_[JaggedSlot::inverse], key, bag_count(key));
  }

 private:
  void check_all_offsets() const { check_offsets(operation_, slots_[JaggedSlot::offsets], value_count()); }

  std::string_view operation_;
  std::span<const TensorRef> slots_;
  Index key_count_;
  Index fixed_stride_ = 0;
  Index* first_bags_ = nullptr;  // Only a variable batch needs a list.
};

}  // namespace jagrec::detail
