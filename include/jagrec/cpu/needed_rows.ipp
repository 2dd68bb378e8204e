#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstring>
#include <memory>
#include <numeric>
#include <span>

#include "jagrec/formats/elements.hpp"
#include "jagrec/ops/attention_layout.hpp"
#include "jagrec/ops/needed_rows.hpp"

namespace jagrec::detail {

/// Which keys the queries of one self-attention need, by its two masks of [samples, heads, L, S].
class KeysNeeded {
 public:
  KeysNeeded(std::span<const TensorRef> masks, Index positions, Scratch& scratch) : positions_(positions) {
    for (const TensorRef& mask : masks) {
      if (!mask.present()) continue;
      const std::span<Index> ends = scratch.take<Index>(mask.shape.with_size(3, 1).numel());
      std::ranges::fill(ends, unknown);
      masks_[count_++] = {&mask, ends.data()};
      heads_ = std::max(heads_, mask.shape[1]);
      has_queries_ = has_queries_ || mask.shape[2] != 1;
    }
  }

  /// How many keys a sample's queries need, for those from `first` to before `end`.
  Index of_queries(Index sample, Index first, Index end) const {
    Index needed = 0;
    for (Index query = first; query < (has_queries_ ? end : std::min<Index>(end, 1)); ++query) {
      for (Index head = 0; head < heads_; ++head) needed = std::max(needed, of_query({sample, head, query}));
    }
    return needed;
  }

 private:
  static constexpr Index unknown = -1;
  /// A key with more than this outweighs every faint one.
  static constexpr float clear = -1000;

  struct Mask {
    const TensorRef* tensor;
    Index* ends;  // For each row, once it has been read: the end of the keys that are not faint.

    /// It stays in bounds for a mask of the wrong size, which the attention then reports.
    Index row_of(const std::array<Index, 3>& place) const {
      Index row = 0;
      for (int axis = 0; axis < 3; ++axis)
        row = row * tensor->shape[axis] + std::min(place[axis], tensor->shape[axis] - 1);
      return row;
    }

    float at(Index row, Index key) const {
      const Index place = row * tensor->shape[3] + std::min(key, tensor->shape[3] - 1);
      if (tensor->dtype != DType::boolean) return tensor->data<const float>()[place];
      return tensor->data<const std::uint8_t>()[place] != 0 ? 0 : hidden_score;
    }
  };

  Index of_query(const std::array<Index, 3>& place) const {
    std::array<Index, 2> rows{};
    Index end = positions_;
    for (int i = 0; i < count_; ++i) {
      if (masks_[i].tensor->bytes() == 0) return 0;
      Index& own = masks_[i].ends[rows[i] = masks_[i].row_of(place)];
      if (own == unknown) {
        own = positions_;
        while (own > 0 && masks_[i].at(rows[i], own - 1) < faint_score) --own;
      }
      end = std::min(end, own);
    }
    const auto bias = [&](Index key) {
      return masks_[0].at(rows[0], key) + (count_ > 1 ? masks_[1].at(rows[1], key) : 0);
    };
    for (Index key = end - 1; key >= 0; --key) {
      if (bias(key) > clear) return end;
    }
    end = positions_;
    while (end > 0 && bias(end - 1) == hidden_score) --end;
    return end;
  }

  Index positions_;
  std::array<Mask, 2> masks_{};
  int count_ = 0;
  Index heads_ = 1;
  bool has_queries_ = false;
};

/// Raises `counts`, which has one for each sample, to what one operand needs. Bad lengths and indices are left to the
/// op that the model has for them.
inline void add_need(const RowNeed& need, const TensorRef& x, Index positions, std::span<Index> counts) {
  const Index samples = std::ssize(counts);
  const auto raise = [&](Index sample, Index count) {
    Index& own = counts[within(sample, 0, samples - 1)];
    own = within(count, own, positions);
  };
  const Index size = x.shape.numel();
  if (size == 0) return;
  if (need.kind == NeedKind::offsets) {
    const auto* const offsets = x.data<const std::uint64_t>();
    for (Index i = 0; i + 1 < size; ++i) raise(i, static_cast<Index>(offsets[i + 1] - offsets[i]));
  } else if (need.kind == NeedKind::positions) {
    for (Index sample = 0, row = x.shape.numel(1); sample < x.shape[0]; ++sample) {
      for (Index i = sample * row; i < (sample + 1) * row; ++i)
        raise(sample, std::min(load_integer(x.address, i, x.dtype), positions) + 1);
    }
  } else if (need.kind == NeedKind::flat_positions) {
    for (Index i = 0; i < size; ++i) {
      const Index place = load_integer(x.address, i, x.dtype);
      raise(place / positions, place % positions + 1);
    }
  } else {
    // Any other axes lie between these two.
    const Index own_samples = x.shape[*need.place.sample_axis];
    const Index length = x.shape[*need.place.position_axis];
    const Index sample_step = x.shape.numel(*need.place.sample_axis + 1);
    const Index step = x.shape.numel(*need.place.position_axis + 1);
    const float unneeded = need.kind == NeedKind::keys && x.dtype != DType::boolean ? hidden_score : 0;
    for (Index sample = 0; sample < std::max(samples, own_samples); ++sample) {
      for (Index row = 0; row < size / own_samples / length; ++row) {
        const Index first = std::min(sample, own_samples - 1) * sample_step + row * length;
        Index end = length;
        while (end > 0 &&
               (load_float(x.address, first + (end - 1) * step, x.dtype) == unneeded) != (need.kind == NeedKind::zeros))
          --end;
        raise(sample, length == 1 ? end * positions : end);
      }
    }
  }
}

JAGREC_INLINE void kernel(const NeededRows& op, const Cpu& /*cpu*/, const KernelCall& call) {
  const Index samples = call.outputs[2].shape[0];
  const Index positions = call.outputs[2].shape[1];
  auto* const offsets = call.outputs[0].data<Index>();
  const std::span counts(offsets + 1, samples);
  std::ranges::fill(counts, std::min(op.least, positions));
  const std::span<KeysNeeded> attentions = call.scratch.take<KeysNeeded>(std::ssize(op.needs));
  Index attention_count = 0;
  for (Index i = 0; samples > 0 && positions > 0 && i < std::ssize(op.needs); ++i) {
    const NeedKind kind = op.needs[i].kind;
    if (kind == NeedKind::self_attention) {
      std::construct_at(&attentions[attention_count++], call.operands.subspan(i, 2), positions, call.scratch);
    } else if (kind != NeedKind::sizes && kind != NeedKind::second_mask) {
      add_need(op.needs[i], call.operands[i], positions, counts);
    }
  }
  // A key that is needed is a query of the layer before, and may need more.
  for (Index sample = 0; sample < samples; ++sample) {
    for (Index done = 0; done < counts[sample];) {
      const Index first = std::exchange(done, counts[sample]);
      for (const KeysNeeded& keys : attentions.first(attention_count))
        counts[sample] = std::max(counts[sample], keys.of_queries(sample, first, done));
    }
  }

  offsets[0] = 0;
  std::partial_sum(counts.begin(), counts.end(), counts.begin());
  auto* const places = call.allocate(1, {offsets[samples]}).data<Index>();
  for (Index sample = 0; sample < samples; ++sample)
    std::iota(places + offsets[sample], places + offsets[sample + 1], sample * positions);
}

JAGREC_INLINE void kernel(const TakeRows& op, const Cpu& cpu, const KernelCall& call) {
  const TensorRef& x = call.operands[0];
  const TensorRef& output = call.outputs[0];
  if (output.bytes() == 0) return;
  const auto step_of = [&](std::optional<int> axis) {
    return axis && x.shape[*axis] != 1 ? x.shape.numel(*axis + 1) : 0;
  };
  const Index sample_step = step_of(op.place.sample_axis);
  const Index position_step = step_of(op.place.position_axis);
  const Index positions = call.operands[2].shape[1];
  const auto* const places = call.operands[1].data<const Index>();
  const Index bytes = output.bytes() / output.shape[0];
  for_each_item(cpu, output.shape[0], output.shape.numel(1), [&](Index row) {
    const Index first = places[row] / positions * sample_step + places[row] % positions * position_step;
    std::memcpy(output.data<std::byte>() + row * bytes, element_at(x, first), bytes);
  });
}

}  // namespace jagrec::detail
