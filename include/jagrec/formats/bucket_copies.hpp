#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <random>
#include <vector>

#include "jagrec/formats/id_table.hpp"

namespace jagrec::detail {

/// Copies of some of an id table's buckets, under their numbers. It uses open addressing, since std::unordered_map's
/// allocations would take longer than the rest of applying a delta's ids.
class BucketCopies {
 public:
  /// Null if there is no such copy.
  const IdBucket* find(Index number) const {
    const std::uint32_t place = places_plus_1_[slot_of(number)];
    return place == 0 ? nullptr : &copies_[place - 1];
  }

  /// Copies `original` unless there is such a copy already. The result is valid until the next call.
  IdBucket& find_or_add(Index number, const IdBucket& original) {
    if (slots_per_copy * numbers_.size() >= places_plus_1_.size()) reserve(2 * numbers_.size());
    std::uint32_t& place = places_plus_1_[slot_of(number)];
    if (place == 0) {
      numbers_.push_back(number);
      copies_.push_back(original);
      place = static_cast<std::uint32_t>(copies_.size());
    }
    return copies_[place - 1];
  }

  const std::vector<Index>& numbers() const { return numbers_; }

  [[gnu::cold]] void reserve(std::size_t count) {
    static const std::uint64_t secret = std::random_device()();  // Or ids could be chosen to crowd some slots.
    seed_ = secret;
    numbers_.reserve(count);
    copies_.reserve(count);
    places_plus_1_.assign(std::bit_ceil(slots_per_copy * std::max(count, numbers_.size() + 1)), 0);
    for (std::uint32_t place = 0; const Index number : numbers_) places_plus_1_[slot_of(number)] = ++place;
  }

 private:
  /// So that most searches end at their first slot.
  static constexpr std::size_t slots_per_copy = 8;

  /// The slot that has the number, or else the empty one where it would go.
  std::size_t slot_of(Index number) const {
    const std::size_t mask = places_plus_1_.size() - 1;
    std::size_t slot = RandomStream::mix(number ^ seed_) & mask;
    while (places_plus_1_[slot] != 0 && numbers_[places_plus_1_[slot] - 1] != number) slot = (slot + 1) & mask;
    return slot;
  }

  std::uint64_t seed_ = 0;
  std::vector<std::uint32_t> places_plus_1_ = std::vector<std::uint32_t>(slots_per_copy);
  std::vector<Index> numbers_;
  std::vector<IdBucket> copies_;
};

}  // namespace jagrec::detail
