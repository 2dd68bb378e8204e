#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "jagrec/cuda/elements.cuh"
#include "jagrec/cuda/threads.cuh"
#include "jagrec/ops/bag_ranges.hpp"

namespace jagrec::detail::device {

using Range = RowRange;

/// A jagged batch in device memory whose shapes have passed `expect_jagged`. Bags are numbered across its keys.
///
/// A fault does not stop the kernels that follow it, so the accessors stay in bounds whatever the tensors hold.
struct Batch {
  const void* values;
  const float* weights;
  const Index* offsets;
  const Index* strides;
  const Index* inverse;
  const Index* first_bags;  // Of each key, if the batch is variable.
  Index value_count;
  Index bag_count;
  Index key_count;
  Index rank_count;
  Index samples;  // As in JaggedSizes.
  DType dtype;

  /// Value `i`, if the values are ids.
  __device__ Index id(Index i) const {
    return dtype == DType::int64 ? __ldg(static_cast<const Index*>(values) + i)
                                 : __ldg(static_cast<const std::int32_t*>(values) + i);
  }

  __device__ float weight(Index i) const { return weights != nullptr ? __ldg(weights + i) : 1; }

  __device__ Index first_bag(Index key) const { return first_bags != nullptr ? first_bags[key] : key * samples; }
  __device__ Range bags_of(Index key) const { return {first_bag(key), first_bag(key + 1)}; }

  __device__ Index bags_of_rank(Index key, Index rank) const {
    return strides != nullptr ? strides[key * rank_count + rank] : samples;
  }

  /// The bag that a sample has, or `bag_count`, which stands for an empty one, if the batch is malformed.
  __device__ Index bag_of(Index key, Index sample) const {
    const Range bags = bags_of(key);
    const Index bag = inverse != nullptr ? inverse[key * samples + sample] : sample;
    return is_row(bag, bags.size()) ? bags.begin + bag : bag_count;
  }

  __device__ Range values_between(Index first, Index last) const {
    const Index begin = within(__ldg(offsets + first), 0, value_count);
    return {begin, within(__ldg(offsets + last), begin, value_count)};
  }

  /// Whether a value is in a bag, and not in spare room.
  __device__ bool is_in_use(Index i) const { return i < __ldg(offsets + bag_count); }

  __device__ Range values_of(Index bag) const { return bag < bag_count ? values_between(bag, bag + 1) : Range{}; }
  __device__ Range values_of_key(Index key) const { return values_between(first_bag(key), first_bag(key + 1)); }

  /// The batch must have a key.
  __device__ Index key_of_bag(Index bag) const {
    return last_starting_by(bag, key_count, [this](Index key) { return first_bag(key); });
  }

  __device__ Index key_of_value(Index i) const {
    return last_starting_by(i, key_count, [this](Index key) { return offsets[first_bag(key)]; });
  }

  __device__ Index bag_of_value(Index i) const { return last_starting_by(i, bag_count, offsets); }
};

/// The batch in five jagged operands, without its `first_bags`.
inline Batch view_of(std::span<const TensorRef> slots, Index key_count) {
  const TensorRef& strides = slots[JaggedSlot::strides];
  const TensorRef& inverse = slots[JaggedSlot::inverse];
  const Index bags = slots[JaggedSlot::offsets].shape[0] - 1;
  return {.values = slots[JaggedSlot::values].address,
          .weights = slots[JaggedSlot::weights].data<const float>(),
          .offsets = slots[JaggedSlot::offsets].data<const Index>(),
          .strides = strides.data<const Index>(),
          .inverse = inverse.data<const Index>(),
          .first_bags = nullptr,
          .value_count = slots[JaggedSlot::values].shape[0],
          .bag_count = bags,
          .key_count = key_count,
          .rank_count = strides.present() ? strides.shape[1] : 1,
          .samples = inverse.present() ? inverse.shape[1] : bags / std::max<Index>(key_count, 1),
          .dtype = slots[JaggedSlot::values].dtype};
}

/// What a batch must be, beside well formed.
enum class Needs : std::uint8_t { nothing, bag_for_each_sample };

/// Whether there may be values past the last offset, as in the inputs of a captured graph.
enum class SpareRoom : std::uint8_t { refused, allowed };

/// The stages of `check_batch`, in the order in which the CPU finds their faults.
enum CheckStage : std::uint8_t { strides_stage, offsets_stage, inverse_stage, rectangle_stage };

__device__ inline Index unchecked_bag_count(const Batch& batch, Index key) {
  Word count = 0;
  for (Index rank = 0; rank < batch.rank_count; ++rank) count += batch.bags_of_rank(key, rank);
  return static_cast<Index>(count);
}

__device__ inline void check_strides(const Batch& batch, const FaultReporter& faults) {
  Index total = 0;
  for (Index i = 0; i < batch.key_count * batch.rank_count; total += batch.strides[i++]) {
    if (batch.strides[i] >= 0 && batch.strides[i] <= batch.bag_count - total) continue;
    return faults.report(in_stage(strides_stage, 0), Fault::stride, batch.strides[i], total, batch.bag_count);
  }
  if (total != batch.bag_count) faults.report(in_stage(strides_stage, 0), Fault::stride_total, total, batch.bag_count);
}

__device__ inline void check_offset(const Batch& batch, Index i, SpareRoom room, const FaultReporter& faults) {
  const Index offset = batch.offsets[i];
  const Index order = in_stage(offsets_stage, i);
  if (i == 0 && offset != 0) {
    faults.report(order, Fault::first_offset, offset);
  } else if (i > 0 && offset < batch.offsets[i - 1]) {
    faults.report(order, Fault::falling_offset, offset, batch.offsets[i - 1], i);
  } else if (i == batch.bag_count &&
             (room == SpareRoom::allowed ? offset > batch.value_count : offset != batch.value_count)) {
    faults.report(order, Fault::last_offset, offset, batch.value_count);
  }
}

/// Queues a check of all of a batch.
inline void check_batch(const Cuda& cuda, const FaultReporter& faults, std::span<const TensorRef> slots,
                        Index key_count, Needs needs = Needs::nothing, SpareRoom room = SpareRoom::refused) {
  const Batch batch = view_of(slots, key_count);
  const bool is_variable = slots[JaggedSlot::strides].present();
  const bool has_inverse = slots[JaggedSlot::inverse].present();
  const Index inverse_count = has_inverse ? key_count * batch.samples : 0;
  const Index even_keys = is_variable && !has_inverse && needs == Needs::bag_for_each_sample ? key_count : 0;
  for_each(cuda, std::max({batch.bag_count + 1, inverse_count, even_keys}), [=] __device__(Index i) {
    if (i == 0 && is_variable) check_strides(batch, faults);
    if (i <= batch.bag_count) check_offset(batch, i, room, faults);
    if (i < inverse_count) {
      const Index key = i / batch.samples;
      if (const Index bags = unchecked_bag_count(batch, key); !is_row(batch.inverse[i], bags)) {
        faults.report(in_stage(inverse_stage, i), Fault::inverse_index, batch.inverse[i], key, i % batch.samples, bags);
      }
    }
    if (i < even_keys && unchecked_bag_count(batch, i) != unchecked_bag_count(batch, 0)) {
      faults.report(in_stage(rectangle_stage, i), Fault::uneven_keys, unchecked_bag_count(batch, 0),
                    unchecked_bag_count(batch, i));
    }
  });
}

/// The batch in five jagged operands, with its check queued. Faults name `operation`, and set `is_malformed`.
inline Batch read_batch(const Cuda& cuda, Scratch& scratch, std::string_view operation,
                        std::span<const TensorRef> slots, Index key_count, Needs needs = Needs::nothing,
                        Word* is_malformed = nullptr, SpareRoom room = SpareRoom::refused) {
  FaultReporter faults = fault_reporter(cuda, operation);
  faults.found = is_malformed;
  check_batch(cuda, faults, slots, key_count, needs, room);
  Batch batch = view_of(slots, key_count);
  if (!slots[JaggedSlot::strides].present()) return batch;
  Index* const first_bags = scratch.take<Index>(key_count + 1, cuda);
  for_each(cuda, 1, [=] __device__(Index /*thread*/) {
    Index total = first_bags[0] = 0;
    for (Index key = 0; key < key_count; ++key) {
      first_bags[key + 1] = total += within(unchecked_bag_count(batch, key), 0, batch.bag_count - total);
    }
  });
  batch.first_bags = first_bags;
  return batch;
}

/// As `read_batch`, for a kernel that leaves spare room alone.
inline Batch read_batch_with_room(const Cuda& cuda, Scratch& scratch, std::string_view operation,
                                  std::span<const TensorRef> slots, Index key_count, Word* is_malformed = nullptr) {
  return read_batch(cuda, scratch, operation, slots, key_count, Needs::nothing, is_malformed, SpareRoom::allowed);
}

/// Each key's first bag, and then the number of bags. It waits if the batch is variable.
inline std::vector<Index> first_bags_on_host(const Cuda& cuda, const Batch& batch) {
  if (batch.first_bags != nullptr) return download(cuda, batch.first_bags, batch.key_count + 1);
  std::vector<Index> first_bags;
  for (Index key = 0; key <= batch.key_count; ++key) first_bags.push_back(key * batch.samples);
  return first_bags;
}

}  // namespace jagrec::detail::device
