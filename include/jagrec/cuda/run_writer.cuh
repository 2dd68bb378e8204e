#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "jagrec/cuda/batch.cuh"
#include "jagrec/cuda/sort.cuh"
#include "jagrec/ops/rearrange.hpp"

namespace jagrec::detail {
namespace device {

/// One of the batches that a RunWriter reads. Values are numbered across all of them, and its own begin at `start`.
struct Source {
  Batch batch;
  Index start;
};

/// Runs of consecutive source values, which the output holds one after another.
struct Runs {
  Index* firsts;
  Index* offsets;  // Each run's length at first; once they are laid out, its place in the output.
  Index count;

  __device__ void set(Index run, Range values, Index start = 0) const {
    firsts[run] = start + values.begin;
    offsets[run] = values.size();
  }
};

struct OutputBags {
  Index count;
  /// The run that each begins with, and then the number of runs. Null if each run is a bag.
  const Index* first_runs = nullptr;
  /// If the shapes tell how many values they hold, which spares a wait.
  std::optional<Index> value_count{};
};

/// Builds a jagged batch from the values of others. An op says once, in its overload of `rearrange(op, writer)`, which
/// runs of values make each bag. The writer copies those or, in the backward pass, sends their gradients back.
class RunWriter {
 public:
  enum class Direction : std::uint8_t { forward, backward };

  RunWriter(std::string_view operation, const Cuda& cuda, const KernelCall& call, Direction direction)
      : operation_(operation), cuda_(cuda), call_(call), is_backward_(direction == Direction::backward) {}

  const Cuda& cuda() const { return cuda_; }
  Scratch& scratch() const { return call_.scratch; }
  const KernelCall& call() const { return call_; }
  bool is_backward() const { return is_backward_; }
  Index input_count() const { return std::ssize(call_.operands) / JaggedSlot::count; }

  /// Reads the next input.
  Batch read_input(Index key_count, Needs needs = Needs::nothing) {
    const auto slots = call_.operands.subspan(sources_.size() * JaggedSlot::count);
    return add_source(read_batch(cuda_, scratch(), operation_, slots, key_count, needs));
  }

  /// As above, for an input that the caller has read and checked.
  Batch add_source(const Batch& batch) {
    sources_.push_back({batch, source_values_});
    source_values_ += batch.value_count;
    return batch;
  }

  const std::vector<Source>& sources() const { return sources_; }
  Index source_values() const { return source_values_; }

  /// The new strides or inverse indices, for the op to fill. Null if there is nothing to write.
  Index* variable_output(Index slot) const { return is_backward_ ? nullptr : call_.outputs[slot].data<Index>(); }

  /// In the backward pass, the gradient of the output's values or weights. It may be absent.
  const TensorRef& incoming(Index slot) const { return call_.operands.last(2)[slot]; }

  Runs take_runs(Index count) const {
    return {scratch().take<Index>(count, cuda_), scratch().take<Index>(count + 1, cuda_), count};
  }

  /// Places the runs and returns the number of values. Going forward, it allocates the outputs and writes the offsets.
  Index lay_out(Runs runs, const OutputBags& bags) const {
    lengths_to_offsets(cuda_, scratch(), runs.offsets, runs.count);
    if (is_backward_) {
      return incoming(incoming(JaggedSlot::values).present() ? JaggedSlot::values : JaggedSlot::weights).shape[0];
    }
    const Index values = bags.value_count ? *bags.value_count : download(cuda_, runs.offsets + runs.count, 1).front();
    allocate_values_and_weights(call_, values);
    auto* const offsets = call_.allocate(JaggedSlot::offsets, {bags.count + 1}).data<Index>();
    const Index* const first_runs = bags.first_runs;
    for_each(cuda_, bags.count + 1, [=] __device__(Index bag) {
      offsets[bag] = runs.offsets[first_runs != nullptr ? within(first_runs[bag], 0, runs.count) : bag];
    });
    return values;
  }

  void write(Runs runs, const OutputBags& bags) const {
    const Index count = lay_out(runs, bags);
    const Index source_count = source_values_;
    Word* const origins = scratch().take<Word>(count, cuda_);
    for_each(cuda_, count, [=] __device__(Index i) {
      const Index run = last_starting_by(i, runs.count, runs.offsets);
      const Index origin = runs.count > 0 ? runs.firsts[run] + i - runs.offsets[run] : -1;
      origins[i] = is_row(origin, source_count) ? origin : no_key;
    });
    if (is_backward_) {
      sum_gradients(origins, count);
    } else {
      gather(origins, count);
    }
  }

  /// Writes only the runs whose entry in `kept` is 1, each as a bag. `kept` has room for one more, and is left with the
  /// number of kept runs before each. The other runs must be empty. It waits.
  void write_kept(Runs runs, Index* kept) const {
    lengths_to_offsets(cuda_, scratch(), kept, runs.count);
    const Index bags = download(cuda_, kept + runs.count, 1).front();
    Index* const first_runs = scratch().take<Index>(bags + 1, cuda_);
    for_each(cuda_, runs.count + 1, [=] __device__(Index run) {
      if (run == runs.count || kept[run + 1] > kept[run]) first_runs[kept[run]] = run;
    });
    write(runs, {bags, first_runs});
  }

  // nvcc allows device lambdas only in public members.

  void gather(const Word* origins, Index count) const {
    const List<Source> sources = upload(cuda_, scratch(), sources_);
    const TensorRef& values = call_.outputs[JaggedSlot::values];
    void* const to = values.address;
    auto* const weights = call_.outputs[JaggedSlot::weights].data<float>();
    const Index width = values.shape.numel(1);
    const Index weight_width = weights != nullptr ? call_.outputs[JaggedSlot::weights].shape.numel(1) : 0;
    const Index threads = std::max(width, weight_width);
    const Index bytes = size_of(values.dtype);
    for_each(cuda_, count * threads, [=] __device__(Index i) {
      const Index value = i / threads;
      const Index column = i % threads;
      if (origins[value] == no_key) return;
      const Source& source = item_at(static_cast<Index>(origins[value]), sources);
      const Index origin = static_cast<Index>(origins[value]) - source.start;
      if (column < width) {
        store_bits(to, value * width + column, bytes, load_bits(source.batch.values, origin * width + column, bytes));
      }
      if (column < weight_width) {
        weights[value * weight_width + column] = source.batch.weights[origin * weight_width + column];
      }
    });
  }

  void sum_gradients(Word* origins, Index count) const {
    const Groups uses = group_by_key(cuda_, scratch(), origins, count, source_values_);
    for (Index input = 0; const Source& source : sources_) {
      for (const Index slot : {JaggedSlot::values, JaggedSlot::weights}) {
        if (!incoming(slot).present()) continue;
        sum_groups(cuda_, uses, source.start, source.batch.value_count, incoming(slot).data<const float>(),
                   incoming(slot).shape.numel(1), call_.outputs[2 * input + slot].data<float>());
      }
      ++input;
    }
  }

 private:
  std::string_view operation_;
  const Cuda& cuda_;
  const KernelCall& call_;
  bool is_backward_;
  std::vector<Source> sources_;
  Index source_values_ = 0;
};

template <class T>
concept Rearranging = requires(const T& op, RunWriter& writer) { rearrange(op, writer); };

}  // namespace device

template <device::Rearranging T>
void kernel(const T& op, const Cuda& cuda, const KernelCall& call) {
  device::RunWriter writer(T::name, cuda, call, device::RunWriter::Direction::forward);
  rearrange(op, writer);
}

template <device::Rearranging T>
void kernel(const RearrangeGradient<T>& op, const Cuda& cuda, const KernelCall& call) {
  device::RunWriter writer(T::name, cuda, call, device::RunWriter::Direction::backward);
  rearrange(op.forward, writer);
}

}  // namespace jagrec::detail
