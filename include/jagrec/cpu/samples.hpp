#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <functional>
#include <numeric>
#include <span>
#include <string_view>

#include "jagrec/cpu/bag_writer.hpp"
#include "jagrec/ops/samples.hpp"

namespace jagrec::detail {

inline void rearrange(const SliceSamples& op, BagWriter& out) {
  const BagSource batch = out.input(0, op.key_count);
  if (op.count > 0) batch.expect_rectangular();
  if (op.key_count > 0) op.expect_within(batch.stride());
  if (!batch.is_variable()) {
    return out.write([&] {
      for (Index key = 0; key < op.key_count; ++key) out.add_bags(batch, key, op.first, op.count);
    });
  }

  // For each stored bag, how many before it the slice uses.
  const std::span<Index> kept = out.scratch().take<Index>(batch.bag_count() + 1);
  std::ranges::fill(kept, 0);
  for (Index key = 0; key < op.key_count; ++key) {
    for (Index i = 0; i < op.count; ++i) kept[batch.first_bag(key) + batch.bag_of(key, op.first + i)] = 1;
  }
  std::exclusive_scan(kept.begin(), kept.end(), kept.begin(), Index{0});

  for (Index key = 0; key < op.key_count; ++key) {
    const Index* const before = &kept[batch.first_bag(key)];
    if (Index* const strides = out.variable_row(JaggedSlot::strides, key)) {
      for (Index rank = 0, bag = 0; rank < batch.rank_count(); bag += batch.bags_of_rank(key, rank++)) {
        strides[rank] = before[bag + batch.bags_of_rank(key, rank)] - before[bag];
      }
    }
    if (Index* const inverse = out.variable_row(JaggedSlot::inverse, key)) {
      for (Index i = 0; i < op.count; ++i) inverse[i] = before[batch.bag_of(key, op.first + i)] - before[0];
    }
  }
  out.write([&] {
    for (Index bag = 0; bag < batch.bag_count(); ++bag) {
      if (kept[bag + 1] > kept[bag]) out.add_bags(batch, 0, bag, 1);
    }
  });
}

inline void rearrange(const JoinSamples& op, BagWriter& out) {
  const std::span<BagSource> batches = out.scratch().take<BagSource>(out.input_count());
  for (Index i = 0; i < out.input_count(); ++i) batches[i] = out.input(i, op.key_count);
  for (Index key = 0; key < op.key_count; ++key) {
    Index bags = 0;
    Index* inverse = out.variable_row(JaggedSlot::inverse, key);
    for (const BagSource& batch : batches) {
      for (Index sample = 0, samples = inverse != nullptr ? batch.stride() : 0; sample < samples; ++sample) {
        *inverse++ = bags + batch.bag_of(key, sample);
      }
      bags += batch.bag_count(key);
    }
    if (Index* const strides = out.variable_row(JaggedSlot::strides, key)) *strides = bags;
  }
  out.write([&] {
    for (Index key = 0; key < op.key_count; ++key) {
      for (const BagSource& batch : batches) out.add_key(batch, key);
    }
  });
}

inline void rearrange(const ExpandSamples& op, BagWriter& out) {
  const BagSource batch = out.input(0, op.key_count);
  batch.expect_rectangular();
  out.write([&, samples = batch.stride()] {
    for (Index key = 0; key < op.key_count; ++key) {
      for (Index sample = 0; sample < samples; ++sample) out.add_bags(batch, key, batch.bag_of(key, sample), 1);
    }
  });
}

/// A bag's values and weights as bytes: bags are the same if these are, so NaN matches itself and -0 is not 0.
struct BagBytes {
  std::string_view values;
  std::string_view weights;

  BagBytes(const JaggedView& batch, Index key, Index sample) {
    const Index* const bag = batch.offsets(key) + batch.bag_of(key, sample);
    const auto bytes = [bag](const void* items, Index item_bytes) {
      return std::string_view(static_cast<const char*>(items) + bag[0] * item_bytes, (bag[1] - bag[0]) * item_bytes);
    };
    values = bytes(batch.values().address, batch.values().shape.numel(1) * size_of(batch.values().dtype));
    if (batch.is_weighted()) weights = bytes(batch.weights(), sizeof(float));
    length = bag[1] - bag[0];
  }

  Index length;  // Rows of width 0 have no bytes to tell it.

  std::size_t hash() const {
    return combine_hashes(std::hash<std::string_view>{}(values), std::hash<std::string_view>{}(weights));
  }
  bool operator==(const BagBytes&) const = default;
};

inline void rearrange(const DeduplicateSamples& op, BagWriter& out) {
  const BagSource batch = out.input(0, op.key_count);
  batch.expect_rectangular();
  const Index samples = batch.stride();
  // Open addressing: each slot holds the first sample that had some bag, or -1.
  const std::span<Index> slots =
      out.scratch().take<Index>(static_cast<Index>(std::bit_ceil(2 * static_cast<std::size_t>(samples) + 1)));
  for (Index key = 0; key < op.key_count; ++key) {
    std::ranges::fill(slots, -1);
    Index* const inverse = out.variable_row(JaggedSlot::inverse, key);
    Index& distinct = *out.variable_row(JaggedSlot::strides, key) = 0;
    for (Index sample = 0; sample < samples; ++sample) {
      const BagBytes bag(batch, key, sample);
      std::size_t slot = bag.hash() & (slots.size() - 1);
      while (slots[slot] >= 0 && BagBytes(batch, key, slots[slot]) != bag) slot = (slot + 1) & (slots.size() - 1);
      if (slots[slot] < 0) slots[slot] = sample;
      inverse[sample] = slots[slot] == sample ? distinct++ : inverse[slots[slot]];
    }
  }
  out.write([&] {
    for (Index key = 0; key < op.key_count; ++key) {
      const Index* const inverse = out.variable_row(JaggedSlot::inverse, key);
      for (Index sample = 0, written = 0; sample < samples; ++sample) {
        if (inverse[sample] < written) continue;
        out.add_bags(batch, key, batch.bag_of(key, sample), 1);
        ++written;
      }
    }
  });
}

}  // namespace jagrec::detail
