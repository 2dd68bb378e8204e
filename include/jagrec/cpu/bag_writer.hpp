#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <limits>
#include <memory>
#include <span>
#include <string_view>

#include "jagrec/core/function_ref.hpp"
#include "jagrec/cpu/jagged_view.hpp"
#include "jagrec/ops/rearrange.hpp"

namespace jagrec::detail {

/// One of the batches that a BagWriter reads.
struct BagSource : JaggedView {
  Index input;
};

/// Builds a jagged batch from the values of others. An op says once, in its overload of `rearrange(op, writer)`, which
/// values go into which bag. The writer replays that to size the outputs and to fill them or, in the backward pass, to
/// send their gradients back.
class BagWriter {
 public:
  enum class Direction : std::uint8_t { forward, backward };

  BagWriter(std::string_view operation, const Cpu& cpu, const KernelCall& call, Direction direction)
      : operation_(operation),
        cpu_(cpu),
        call_(call),
        pass_(direction == Direction::forward ? Pass::measure : Pass::backward) {}

  Index input_count() const { return std::ssize(call_.operands) / JaggedSlot::count; }
  Scratch& scratch() const { return call_.scratch; }
  const TensorRef& operand(Index i) const { return call_.operands[i]; }

  /// An input whose contents are the caller's to check.
  BagSource unchecked_input(Index input, Index key_count) const {
    return {{operation_, call_.operands.subspan(input * JaggedSlot::count), key_count, call_.scratch}, input};
  }

  BagSource input(Index input, Index key_count) const {
    const BagSource source = unchecked_input(input, key_count);
    source.check();
    return source;
  }

  /// The rows of the new strides or inverse indices, for the op to fill. Null if there is nothing to write.
  Index* variable_row(Index slot, Index key) const {
    if (pass_ == Pass::backward || !call_.outputs[slot].present()) return nullptr;
    return call_.outputs[slot].data<Index>() + key * call_.outputs[slot].shape[1];
  }

  /// `add_all` adds every bag in order, and does the same each time that it is called.
  [[gnu::noinline]] void write(FunctionRef<void()> add_all) {
    if (pass_ == Pass::backward) {
      for (const TensorRef& output : call_.outputs) cpu_.fill_zero(output.address, output.bytes());
      return add_all();
    }
    add_all();
    start_copying();
    add_all();
  }

  /// As above, where `add_piece(writer, i)` adds whole bags for each i below `count`. Threads share the pieces.
  [[gnu::noinline]] void write(Index count, FunctionRef<void(BagWriter&, Index)> add_piece) {
    if (pass_ == Pass::backward) {
      return write([&] {
        for (Index i = 0; i < count; ++i) add_piece(*this, i);
      });
    }
    const std::span<std::array<Index, 2>> starts = scratch().take<std::array<Index, 2>>(count);
    for (Index i = 0; i < count; add_piece(*this, i++)) starts[i] = {values_, bags_};
    // Copying is so quick that a smaller share costs more to read back from another core than it saves.
    const Index grain = grain_for((values_ + bags_) / std::max<Index>(count, 1) / 4);
    start_copying();
    cpu_.parallel_for(count, grain, [&](Index begin, Index end, int /*worker*/) {
      BagWriter own = *this;
      own.values_ = starts[begin][0];
      own.bags_ = starts[begin][1];
      for (Index i = begin; i < end; ++i) add_piece(own, i);
    });
  }

  /// Extends the open bag with `count` values, and their weights, from `first` on.
  [[gnu::noinline]] void add_values(const BagSource& from, Index first, Index count) {
    if (pass_ != Pass::measure && count > 0) {
      for (const Index slot : {JaggedSlot::values, JaggedSlot::weights}) {
        pass_ == Pass::copy ? copy(from, slot, first, count) : add_gradient(from, slot, first, count);
      }
    }
    // Rows of width 0 take no memory, so their count could overflow. No shape holds this many.
    values_ = std::min(values_ + count, Index{1} << 62);
  }

  void end_bag() {
    ++bags_;
    if (pass_ == Pass::copy) offsets_[bags_] = values_;
  }

  void add_empty_bags(Index count) {
    if (pass_ == Pass::copy) std::fill_n(offsets_ + bags_ + 1, count, values_);
    bags_ += count;
  }

  /// Adds `count` of a key's stored bags, from `first` on.
  [[gnu::noinline]] void add_bags(const BagSource& from, Index key, Index first, Index count) {
    const Integers offsets = from.offsets(key) + first;
    if (pass_ == Pass::copy) {
      const auto write = [&](auto* to) { copy_shifted(offsets + 1, count, values_ - offsets[0], to + bags_ + 1); };
      narrow_offsets_ != nullptr ? write(narrow_offsets_) : write(offsets_);
    }
    bags_ += count;
    add_values(from, offsets[0], offsets[count] - offsets[0]);
  }

  void add_key(const BagSource& from, Index key) { add_bags(from, key, 0, from.bag_count(key)); }

  /// Adds a bag with the id `combine(a, b)` for each pair from two bags of ids, given by their offsets. A pair's weight
  /// is the product of its two.
  template <class Combine>
  void add_pairs(const BagSource& from, Integers left, Integers right, const Combine& combine) {
    if (pass_ == Pass::measure) {
      values_ = checked_add(values_, checked_mul(left[1] - left[0], right[1] - right[0]));
      return end_bag();
    }
    for (Index i = left[0]; i < left[1]; ++i) {
      for (Index j = right[0]; j < right[1]; ++j, ++values_) {
        pass_ == Pass::copy ? write_pair(from, i, j, combine(from.ids()[i], from.ids()[j]))
                            : add_pair_gradient(from, i, j);
      }
    }
    end_bag();
  }

 private:
  enum class Pass : std::uint8_t { measure, copy, backward };

  /// Allocates what has been measured.
  void start_copying() {
    const bool is_narrow = call_.outputs[JaggedSlot::offsets].dtype == DType::int32;
    if (is_narrow && values_ > std::numeric_limits<std::int32_t>::max()) {
      fail(operation_, "expected under 2^31 values for 32-bit offsets, got ", values_, "; make the batch from int64");
    }
    allocate_values_and_weights(call_, values_);
    const TensorRef& offsets = call_.allocate(JaggedSlot::offsets, {bags_ + 1});
    if (is_narrow) {
      narrow_offsets_ = offsets.data<std::int32_t>();
    } else {
      offsets_ = offsets.data<Index>();
    }
    std::memset(offsets.address, 0, size_of(offsets.dtype));
    values_ = bags_ = 0;
    pass_ = Pass::copy;
  }

  const TensorRef& incoming(Index slot) const { return call_.operands.last(2)[slot]; }
  const TensorRef& gradient_of(const BagSource& from, Index slot) const { return call_.outputs[2 * from.input + slot]; }

  void copy(const BagSource& from, Index slot, Index first, Index count) const {
    const TensorRef& source = call_.operands[from.input * JaggedSlot::count + slot];
    const Index row_bytes = source.shape.numel(1) * size_of(source.dtype);
    if (row_bytes == 0) return;
    std::memcpy(call_.outputs[slot].data<std::byte>() + values_ * row_bytes,
                source.data<const std::byte>() + first * row_bytes, count * row_bytes);
  }

  void add_gradient(const BagSource& from, Index slot, Index first, Index count) const {
    if (!incoming(slot).present()) return;
    const Index width = incoming(slot).shape.numel(1);
    const float* const terms = incoming(slot).data<const float>() + values_ * width;
    float* const sums = gradient_of(from, slot).data<float>() + first * width;
    for (Index i = 0; i < count * width; ++i) sums[i] += terms[i];
  }

  void write_pair(const BagSource& from, Index i, Index j, Index id) const {
    const TensorRef& ids = call_.outputs[JaggedSlot::values];
    with_id_type(ids.dtype, [&]<class Id>(Id /*tag*/) { ids.data<Id>()[values_] = static_cast<Id>(id); });
    if (from.is_weighted())
      call_.outputs[JaggedSlot::weights].data<float>()[values_] = from.weights()[i] * from.weights()[j];
  }

  void add_pair_gradient(const BagSource& from, Index i, Index j) const {
    const float term = incoming(JaggedSlot::weights).data<const float>()[values_];
    auto* const sums = gradient_of(from, JaggedSlot::weights).data<float>();
    sums[i] += term * from.weights()[j];
    sums[j] += term * from.weights()[i];
  }

  std::string_view operation_;
  const Cpu& cpu_;
  const KernelCall& call_;
  Pass pass_;
  Index values_ = 0;
  Index bags_ = 0;
  Index* offsets_ = nullptr;
  std::int32_t* narrow_offsets_ = nullptr;  // In their place, for an op that only calls `add_bags`.
};

/// The kernel of each op that has a `rearrange(op, writer)`, and of its gradient.
template <class T>
void run_rearranging(const T& op, const Cpu& cpu, const KernelCall& call) {
  BagWriter writer(T::name, cpu, call, BagWriter::Direction::forward);
  rearrange(op, writer);
}

template <class T>
void run_rearranging(const RearrangeGradient<T>& op, const Cpu& cpu, const KernelCall& call) {
  BagWriter writer(T::name, cpu, call, BagWriter::Direction::backward);
  rearrange(op.forward, writer);
}

}  // namespace jagrec::detail
