#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <functional>
#include <span>
#include <string_view>
#include <utility>

#include "jagrec/cpu/bag_writer.hpp"
#include "jagrec/ops/samples.hpp"
#include "jagrec/ops/spread.hpp"

namespace jagrec::detail {

/// Sorts `bags`, which are below `bag_count`, and returns the distinct ones at its front. `places`, unless it is null,
/// gets the place of each of the given bags among those.
inline std::span<Index> keep_distinct(std::span<Index> bags, Index bag_count, std::span<Index> table, Index* places) {
  if (places != nullptr) std::ranges::copy(bags, places);
  const std::span<Index> given(places, places != nullptr ? bags.size() : 0);
  if (bag_count > std::ssize(table)) {
    std::ranges::sort(bags);
    const std::span<Index> distinct(bags.begin(), std::unique(bags.begin(), bags.end()));
    for (Index& bag : given) bag = std::ranges::lower_bound(distinct, bag) - distinct.begin();
    return distinct;
  }
  // With few bags to choose from, marking them in a table is quicker than sorting.
  std::fill_n(table.begin(), bag_count, 0);
  for (const Index bag : bags) table[bag] = 1;
  Index count = 0;
  for (Index bag = 0; bag < bag_count; ++bag) {
    if (std::exchange(table[bag], count) != 0) bags[count++] = bag;
  }
  for (Index& bag : given) bag = table[bag];
  return bags.first(count);
}

/// Keeps the stored bags that the samples use.
inline void slice_variable(const SliceSamples& op, const BagSource& batch, BagWriter& out) {
  const std::span<Index> bags = out.scratch().take<Index>(checked_mul(op.key_count, op.count));
  const std::span<Index> table = out.scratch().take<Index>(std::min(batch.bag_count(), 16 * op.count));
  const std::span<std::span<Index>> kept = out.scratch().take<std::span<Index>>(op.key_count);
  for (Index key = 0; key < op.key_count; ++key) {
    const std::span<Index> own = bags.subspan(key * op.count, op.count);
    for (Index i = 0; i < op.count; ++i) {
      own[i] = batch.bag_of(key, op.first + i);
      if (own[i] < 0 || own[i] >= batch.bag_count(key)) batch.check_inverse_indices(key);
    }
    kept[key] = keep_distinct(own, batch.bag_count(key), table, out.variable_row(JaggedSlot::inverse, key));
    for (const Index bag : kept[key]) batch.check_bags(key, bag, 1);

    Index* const strides = out.variable_row(JaggedSlot::strides, key);
    const auto kept_before = [&](Index bag) { return std::ranges::lower_bound(kept[key], bag) - kept[key].begin(); };
    for (Index rank = 0, bag = 0; strides != nullptr && rank < batch.rank_count(); ++rank) {
      const Index end = bag + batch.bags_of_rank(key, rank);
      strides[rank] = kept_before(end) - kept_before(bag);
      bag = end;
    }
  }
  out.write([&] {
    for (Index key = 0; key < op.key_count; ++key) {
      for (const Index bag : kept[key]) out.add_bags(batch, key, bag, 1);
    }
  });
}

/// Only what is read is checked, so that cutting a batch into many costs as much as copying it once.
inline void rearrange(const SliceSamples& op, BagWriter& out) {
  const BagSource batch = out.unchecked_input(0, op.key_count);
  if (op.count > 0) batch.expect_rectangular();
  if (op.key_count > 0) op.expect_within(batch.stride());
  if (batch.is_variable() && op.key_count > 0) return slice_variable(op, batch, out);
  for (Index key = 0; key < op.key_count; ++key) batch.check_bags(key, op.first, op.count);
  out.write([&] {
    for (Index key = 0; key < op.key_count; ++key) out.add_bags(batch, key, op.first, op.count);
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

inline void rearrange(const SideOfBatch& op, BagWriter& out, const TensorRef* listed) {
  const BagSource batch = out.unchecked_input(0, op.key_count);
  batch.expect_rectangular();
  for (const Index key : op.kept) batch.check_key(key);
  const Index samples = listed != nullptr ? listed->shape[0] : batch.stride();
  out.write([&] {
    auto kept = op.kept.begin();
    for (Index key = 0; key < op.key_count; ++key) {
      if (kept == op.kept.end() || *kept != key) {
        out.add_empty_bags(samples);
        continue;
      }
      ++kept;
      if (listed == nullptr && batch.has_bags_in_order(key)) {
        out.add_key(batch, key);
        continue;
      }
      for (Index i = 0; i < samples; ++i) {
        out.add_bags(batch, key, batch.bag_of(key, listed != nullptr ? listed->data<const Index>()[i] : i), 1);
      }
    }
  });
}

/// A bag's values and weights as bytes: bags are the same if these are, so NaN matches itself and -0 is not 0.
struct BagBytes {
  std::string_view values;
  std::string_view weights;

  BagBytes(const JaggedView& batch, Index key, Index sample) {
    const Integers bag = batch.offsets(key) + batch.bag_of(key, sample);
    const auto bytes = [bag](const void* items, Index item_bytes) {
      return std::string_view(static_cast<const char*>(items) + bag[0] * item_bytes, (bag[1] - bag[0]) * item_bytes);
    };
    values = bytes(batch.values().address, batch.values().shape.numel(1) * size_of(batch.values().dtype));
    if (batch.is_weighted()) weights = bytes(batch.weights(), batch.weights_per_value() * sizeof(float));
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

JAGREC_INLINE void kernel(const SliceSamples& op, const Cpu& cpu, const KernelCall& call) {
  run_rearranging(op, cpu, call);
}

JAGREC_INLINE void kernel(const JoinSamples& op, const Cpu& cpu, const KernelCall& call) {
  run_rearranging(op, cpu, call);
}

JAGREC_INLINE void kernel(const ExpandSamples& op, const Cpu& cpu, const KernelCall& call) {
  run_rearranging(op, cpu, call);
}

JAGREC_INLINE void kernel(const SideOfBatch& op, const Cpu& cpu, const KernelCall& call) {
  BagWriter writer(SideOfBatch::name, cpu, call, BagWriter::Direction::forward);
  rearrange(op, writer, std::ssize(call.operands) > JaggedSlot::count ? &call.operands.back() : nullptr);
}

JAGREC_INLINE void kernel(const DeduplicateSamples& op, const Cpu& cpu, const KernelCall& call) {
  run_rearranging(op, cpu, call);
}

JAGREC_INLINE void kernel(const RearrangeGradient<SliceSamples>& op, const Cpu& cpu, const KernelCall& call) {
  run_rearranging(op, cpu, call);
}

JAGREC_INLINE void kernel(const RearrangeGradient<JoinSamples>& op, const Cpu& cpu, const KernelCall& call) {
  run_rearranging(op, cpu, call);
}

JAGREC_INLINE void kernel(const RearrangeGradient<ExpandSamples>& op, const Cpu& cpu, const KernelCall& call) {
  run_rearranging(op, cpu, call);
}

}  // namespace jagrec::detail
