#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <vector>

#include "jagrec/core/random.hpp"
#include "jagrec/cuda/permute.cuh"
#include "jagrec/ops/samples.hpp"

namespace jagrec::detail::device {

/// Keeps the stored bags that the samples use.
inline void slice_variable(const SliceSamples& op, const Batch& batch, const RunWriter& out) {
  const Cuda& cuda = out.cuda();
  const Index first = op.first;
  const Index count = op.count;
  Index* const kept = out.scratch().take<Index>(batch.bag_count + 1, cuda);
  cuda.fill_zero(kept, (batch.bag_count + 1) * sizeof(Index));
  for_each(cuda, batch.key_count * count, [=] __device__(Index i) {
    atomicExch(reinterpret_cast<Word*>(kept) + batch.bag_of(i / count, first + i % count), Word{1});
  });
  const Runs runs = out.take_runs(batch.bag_count);
  for_each(cuda, runs.count,
           [=] __device__(Index bag) { runs.set(bag, kept[bag] != 0 ? batch.values_of(bag) : Range{}); });
  out.write_kept(runs, kept);

  Index* const strides = out.variable_output(JaggedSlot::strides);
  for_each(cuda, strides != nullptr ? batch.key_count : 0, [=] __device__(Index key) {
    const Index* before = kept + batch.first_bag(key);
    for (Index rank = 0; rank < batch.rank_count; before += batch.bags_of_rank(key, rank++)) {
      strides[key * batch.rank_count + rank] = before[batch.bags_of_rank(key, rank)] - *before;
    }
  });
  Index* const inverse = out.variable_output(JaggedSlot::inverse);
  for_each(cuda, inverse != nullptr ? batch.key_count * count : 0, [=] __device__(Index i) {
    inverse[i] = kept[batch.bag_of(i / count, first + i % count)] - kept[batch.first_bag(i / count)];
  });
}

/// Queues a check of the offsets that a slice of a fixed batch reads. Only if one is bad are all of them read, for the
/// first fault, which is the one that the CPU reports.
inline void check_sliced_offsets(const SliceSamples& op, const Batch& batch, const RunWriter& out) {
  const Index first = op.first;
  const Index offsets = op.count + 1;
  Word* const is_bad = out.scratch().take<Word>(1, out.cuda());
  out.cuda().fill_zero(is_bad, sizeof(Word));
  for_each(out.cuda(), batch.key_count * offsets, [=] __device__(Index i) {
    const Index* const offset = batch.offsets + batch.first_bag(i / offsets) + first + i % offsets;
    if (*offset < (i % offsets > 0 ? offset[-1] : 0) || *offset > batch.value_count) atomicExch(is_bad, Word{1});
  });
  const FaultReporter faults = fault_reporter(out.cuda(), SliceSamples::name);
  for_each(out.cuda(), block_threads, [=] __device__(Index thread) {
    for (Index i = thread; *is_bad != 0 && i <= batch.bag_count; i += block_threads)
      check_offset(batch, i, SpareRoom::refused, faults);
  });
}

inline void rearrange(const SliceSamples& op, RunWriter& out) {
  if (out.call().operands[JaggedSlot::strides].present()) {
    const Batch batch = out.read_input(op.key_count, op.count > 0 ? Needs::bag_for_each_sample : Needs::nothing);
    const std::vector<Index> bags = first_bags_on_host(out.cuda(), batch);
    const bool has_inverse = out.call().operands[JaggedSlot::inverse].present();
    Index stride = batch.samples;
    for (Index key = 0; !has_inverse && key < op.key_count; ++key) stride = std::max(stride, bags[key + 1] - bags[key]);
    if (op.key_count > 0) op.expect_within(stride);
    return slice_variable(op, batch, out);
  }
  const Batch batch = out.add_source(view_of(out.call().operands, op.key_count));
  if (op.key_count > 0) {
    op.expect_within(batch.samples);
    check_sliced_offsets(op, batch, out);
  }
  Segments segments;
  for (Index key = 0; key < op.key_count; ++key) {
    const Index first = key * batch.samples + op.first;
    segments.add(0, key, {first, first + op.count});
  }
  segments.write(out, op.count == batch.samples);
}

inline void rearrange(const JoinSamples& op, RunWriter& out) {
  const Index inputs = out.input_count();
  const Index keys = op.key_count;
  std::vector<std::vector<Index>> bags;
  bags.reserve(inputs);
  for (Index source = 0; source < inputs; ++source)
    bags.push_back(first_bags_on_host(out.cuda(), out.read_input(keys)));
  Segments segments;
  for (Index key = 0; key < keys; ++key) {
    for (Index source = 0; source < inputs; ++source)
      segments.add(source, key, {bags[source][key], bags[source][key + 1]});
  }
  const Segments::OnDevice written = segments.write(out, /*takes_all=*/true);

  Index* const strides = out.variable_output(JaggedSlot::strides);
  for_each(out.cuda(), strides != nullptr ? keys : 0, [=] __device__(Index key) {
    const Index end = key + 1 < keys ? written.segments[(key + 1) * inputs].start : written.bag_count;
    strides[key] = end - written.segments[key * inputs].start;
  });
  Index* inverse = out.variable_output(JaggedSlot::inverse);
  for (Index source = 0; inverse != nullptr && keys > 0 && source < inputs; ++source) {
    const Batch batch = out.sources()[source].batch;
    const Index samples = out.call().outputs[JaggedSlot::inverse].shape[1];
    for_each(out.cuda(), keys * batch.samples, [=] __device__(Index i) {
      const Segment* const of_key = &written.segments[i / batch.samples * inputs];
      inverse[i / batch.samples * samples + i % batch.samples] =
          of_key[source].start - of_key->start + batch.inverse[i];
    });
    inverse += batch.samples;
  }
}

inline void rearrange(const ExpandSamples& op, RunWriter& out) {
  const Batch batch = out.read_input(op.key_count, Needs::bag_for_each_sample);
  const Runs runs = out.take_runs(batch.key_count * batch.samples);
  for_each(out.cuda(), runs.count, [=] __device__(Index i) {
    runs.set(i, batch.values_of(batch.bag_of(i / batch.samples, i % batch.samples)));
  });
  out.write(runs, {runs.count});
}

/// Compares samples' bags by the bits of their values and weights, so NaN matches itself and -0 is not 0.
struct BagContents {
  Batch batch;
  Index width;
  Index weight_width;  // 0 if there are none.

  __device__ Range of(Index key, Index sample) const { return batch.values_of(batch.bag_of(key, sample)); }

  /// Each value's elements and then its weights.
  __device__ Index word_count(Range bag) const { return bag.size() * (width + weight_width); }

  __device__ std::uint64_t word(Range bag, Index i) const {
    const Index value = bag.begin + i / (width + weight_width);
    const Index column = i % (width + weight_width);
    if (column < width) return load_bits(batch.values, value * width + column, size_of(batch.dtype));
    return load_bits(batch.weights, value * weight_width + column - width, sizeof(float));
  }

  __device__ std::uint64_t hash(Range bag) const {
    std::uint64_t bits = 0;
    for (Index i = 0; i < word_count(bag); ++i) bits = RandomStream(bits).bits(word(bag, i));
    return bits;
  }

  __device__ bool equal(Range a, Range b) const {
    bool same = a.size() == b.size();
    for (Index i = 0; same && a.begin != b.begin && i < word_count(a); ++i) same = word(a, i) == word(b, i);
    return same;
  }
};

inline void rearrange(const DeduplicateSamples& op, RunWriter& out) {
  const Cuda& cuda = out.cuda();
  const Batch batch = out.read_input(op.key_count, Needs::bag_for_each_sample);
  const TensorRef& weights = out.call().operands[JaggedSlot::weights];
  const BagContents contents{batch, out.call().operands[JaggedSlot::values].shape.numel(1),
                             weights.present() ? weights.shape.numel(1) : 0};
  const Index samples = batch.samples;
  const Runs runs = out.take_runs(batch.key_count * samples);

  // Open addressing, in a table for each key. A slot is claimed by any sample, and ends with the first that has its
  // bag.
  const auto slots_per_key = static_cast<Index>(std::bit_ceil(2 * static_cast<Word>(samples) + 1));
  Word* const slots = out.scratch().take<Word>(batch.key_count * slots_per_key, cuda);
  Index* const slot_of = out.scratch().take<Index>(runs.count, cuda);
  fill_ones(cuda, slots, batch.key_count * slots_per_key);
  for_each(cuda, runs.count, [=] __device__(Index i) {
    const Index key = i / samples;
    const auto sample = static_cast<Word>(i % samples);
    const Range bag = contents.of(key, i % samples);
    for (std::uint64_t probe = contents.hash(bag);; ++probe) {
      const Index slot = key * slots_per_key + static_cast<Index>(probe % slots_per_key);
      const Word holder = atomicCAS(slots + slot, no_key, sample);
      if (holder != no_key && !contents.equal(bag, contents.of(key, static_cast<Index>(holder)))) continue;
      atomicMin(slots + slot, sample);
      slot_of[i] = slot;
      return;
    }
  });

  Index* const kept = out.scratch().take<Index>(runs.count + 1, cuda);
  for_each(cuda, runs.count, [=] __device__(Index i) {
    kept[i] = static_cast<Index>(slots[slot_of[i]]) == i % samples ? 1 : 0;
    runs.set(i, kept[i] != 0 ? contents.of(i / samples, i % samples) : Range{});
  });
  out.write_kept(runs, kept);

  Index* const strides = out.variable_output(JaggedSlot::strides);
  Index* const inverse = out.variable_output(JaggedSlot::inverse);
  for_each(cuda, batch.key_count,
           [=] __device__(Index key) { strides[key] = kept[(key + 1) * samples] - kept[key * samples]; });
  for_each(cuda, runs.count, [=] __device__(Index i) {
    const Index* const of_key = kept + i / samples * samples;
    inverse[i] = of_key[slots[slot_of[i]]] - *of_key;
  });
}

}  // namespace jagrec::detail::device
