#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>
#include <span>

#include "jagrec/ops/attention_op.hpp"
#include "jagrec/ops/bag_ranges.hpp"

// What a call of attention means, for the kernels of both backends: where its rows lie, which keys a query sees, and
// what is added to their scores. In the dense form, each matrix of queries is a bag with one head.
namespace jagrec::detail {

/// One bag. Its queries and its keys are each numbered from 0.
struct AttentionBag {
  Index number;
  RowRange queries;
  RowRange keys;
  /// Query i stands where key i + `shift` does.
  Index shift;
  /// The keys from this one on are candidates, which all have this position.
  Index history;

  constexpr Index position_of(Index query) const { return query + shift < history ? query + shift : history; }
  constexpr bool is_candidate(Index query) const { return query + shift >= history; }
};

/// The rows of one head of one bag.
struct HeadRows {
  float* first;
  Index stride;

  JAGREC_HOST_DEVICE float* operator[](Index row) const { return first + row * stride; }
};

/// Where the rows of the queries, the keys, the values or the output lie.
struct AttentionRows {
  float* data = nullptr;
  Index width = 0;
  Index row_stride = 0;
  bool has_key_rows = false;
  /// How many heads of the queries share one of these.
  Index group = 1;
  bool is_dense = false;
  Strides dense_bags{};

  JAGREC_HOST_DEVICE HeadRows of(const AttentionBag& bag, Index head) const {
    if (is_dense) return {data + dense_bags(bag.number), row_stride};
    return {data + (has_key_rows ? bag.keys : bag.queries).begin * row_stride + head / group * width, row_stride};
  }

  /// The same places in a tensor of the same shape.
  AttentionRows in(const TensorRef& other) const {
    AttentionRows rows = *this;
    rows.data = other.data<float>();
    return rows;
  }
};

struct AttentionMask {
  const void* data = nullptr;
  bool is_boolean = false;
  Strides bags{};
  Index head_stride = 0;
  Index query_stride = 0;
  Index key_stride = 0;
  Index queries = 0;
  Index keys = 0;

  /// What it adds to a score. `start` is `start_of` that bag and head.
  JAGREC_HOST_DEVICE float at(Index start, Index query, Index key) const {
    if ((query_stride != 0 && query >= queries) || (key_stride != 0 && key >= keys)) return hidden_score;
    const Index place = start + query * query_stride + key * key_stride;
    if (!is_boolean) return static_cast<const float*>(data)[place];
    return static_cast<const std::uint8_t*>(data)[place] != 0 ? 0 : hidden_score;
  }

  JAGREC_HOST_DEVICE Index start_of(Index bag, Index head) const { return bags(bag) + head * head_stride; }
};

/// The weights of a bias by position or by time.
struct BiasWeights {
  const float* data = nullptr;
  Index size = 0;
  Index head_stride = 0;
  Index total = 0;

  static BiasWeights of(const TensorRef& tensor) {
    if (!tensor.present()) return {};
    const Index size = tensor.shape.end()[-1];
    return {tensor.data<const float>(), size, tensor.shape.rank() == 2 ? size : 0, tensor.shape.numel()};
  }
};

struct AttentionLayout {
  static constexpr Index unlimited = Index{1} << 60;

  bool is_softmax;
  bool is_causal;
  Index window;
  float scale = 1;
  float output_scale;
  Index heads = 1;
  BagRanges query_bags{};
  BagRanges key_bags{};
  AttentionRows query{};
  AttentionRows key{};
  /// With a width of 0 if there are none.
  AttentionRows value{};
  AttentionRows output{};
  bool has_values = false;
  const Index* candidates = nullptr;
  AttentionMask masks[AttentionSlot::mask_count]{};
  BiasWeights by_position{};
  BiasWeights by_time{};
  const Index* query_times = nullptr;
  const Index* key_times = nullptr;

  /// Checks the offsets and the candidates. `result` is the attention's output, and has elements.
  template <Eager B>
  AttentionLayout(const Attention& op, const B& backend, std::span<const TensorRef> operands, const TensorRef& result)
      : is_softmax(op.weights == AttentionWeights::softmax),
        is_causal(op.is_causal),
        window(std::min(op.window.value_or(unlimited), unlimited)),
        output_scale(1 / op.divisor) {
    using Slot = AttentionSlot;
    const Index depth = std::max<Index>(operands[Slot::query].shape.end()[-1], 1);
    scale = op.scale.value_or(static_cast<float>(1 / std::sqrt(static_cast<double>(depth))));
    has_values = operands[Slot::value].present();
    if (!operands[Slot::query_offsets].present()) {
      lay_out_dense(operands, result);
      return;
    }
    query_bags = BagRanges::checked(backend, op.name, operands[Slot::query_offsets], result.shape[0]);
    key_bags = BagRanges::checked(backend, op.name, operands[Slot::key_offsets], operands[Slot::key].shape[0]);
    candidates = operands[Slot::candidates].data<const Index>();
    if (candidates != nullptr) check_counts(backend, op.name, candidates, key_bags);
    lay_out_jagged(operands, result);
  }

  JAGREC_HOST_DEVICE AttentionBag bag(Index number) const {
    const RowRange queries = query_bags[number];
    const RowRange keys = key_bags[number];
    return {number, queries, keys, query.is_dense ? 0 : keys.size() - queries.size(),
            candidates != nullptr ? keys.size() - within(candidates[number], 0, keys.size()) : unlimited};
  }

  /// The part of the history that the queries from `first` to `last` may see.
  JAGREC_HOST_DEVICE RowRange history_seen(const AttentionBag& bag, Index first, Index last) const {
    const Index history = within(bag.history, 0, bag.keys.size());
    const Index begin = within(bag.position_of(first) - window + 1, 0, history);
    return {begin, within(bag.position_of(last) + (is_causal ? 1 : window), begin, history)};
  }

  /// A distance is a key's position less a query's.
  constexpr bool sees_at(Index distance) const { return distance > -window && distance < (is_causal ? 1 : window); }

  /// Among all of `by_position`.
  constexpr Index position_weight(Index head, Index distance) const {
    const Index reach = by_position.size / 2;
    return head * by_position.head_stride + within(distance, -reach, reach) + reach;
  }

  /// It stops at 2^62.
  static constexpr Index time_between(Index a, Index b) {
    const std::uint64_t gap = static_cast<std::uint64_t>(a > b ? a : b) - static_cast<std::uint64_t>(a > b ? b : a);
    return gap < std::uint64_t{1} << 62U ? static_cast<Index>(gap) : Index{1} << 62;
  }

  bool has_bias_by_head() const {
    return by_position.head_stride + by_time.head_stride + masks[0].head_stride + masks[1].head_stride > 0;
  }

 private:
  static Index size_from_end(const Shape& shape, int back) { return back <= shape.rank() ? shape.end()[-back] : 1; }

  /// From the last two axes of a mask.
  static AttentionMask mask_of(const TensorRef& mask) {
    const Index queries = size_from_end(mask.shape, 2);
    const Index keys = size_from_end(mask.shape, 1);
    // A mask without elements has no address, and must still hide everything.
    static constexpr char nothing = 0;
    return {.data = mask.bytes() > 0 ? mask.address : &nothing,
            .is_boolean = mask.dtype == DType::boolean,
            .query_stride = queries == 1 ? 0 : std::max<Index>(keys, 1),
            .key_stride = keys == 1 ? 0 : 1,
            .queries = queries,
            .keys = keys};
  }

  [[gnu::noinline]] void lay_out_jagged(std::span<const TensorRef> operands, const TensorRef& result) {
    using Slot = AttentionSlot;
    heads = result.shape[1];
    const auto rows_of = [&](const TensorRef& x, bool has_key_rows) {
      return AttentionRows{x.data<float>(), x.shape[2], x.shape.numel(1), has_key_rows, heads / x.shape[1]};
    };
    query = rows_of(operands[Slot::query], false);
    key = rows_of(operands[Slot::key], true);
    if (has_values) value = rows_of(operands[Slot::value], true);
    output = rows_of(result, false);
    for (Index i = 0; i < Slot::mask_count; ++i) {
      const TensorRef& mask = operands[Slot::first_mask + i];
      if (!mask.present()) continue;
      masks[i] = mask_of(mask);
      masks[i].bags.add_axis(mask.shape[0], mask.shape.numel(1));
      masks[i].head_stride = mask.shape[1] == 1 ? 0 : mask.shape.numel(2);
    }
    by_position = BiasWeights::of(operands[Slot::position_bias]);
    by_time = BiasWeights::of(operands[Slot::time_bias]);
    query_times = operands[Slot::query_times].data<const Index>();
    key_times = operands[Slot::key_times].data<const Index>();
  }

  /// Whether each sample has one query, and all share their keys, as a user's candidates do.
  bool shares_keys(std::span<const TensorRef> operands, const Shape& result) const {
    if (result.rank() < 3 || result.end()[-2] != 1 || is_causal || window != unlimited) return false;
    return std::ranges::all_of(operands.subspan(1, AttentionSlot::count - 1),
                               [&](const TensorRef& x) { return size_from_end(x.shape, result.rank()) == 1; });
  }

  [[gnu::noinline]] void lay_out_dense(std::span<const TensorRef> operands, const TensorRef& result) {
    using Slot = AttentionSlot;
    // Then the samples are one bag's queries, and fill the kernel's vectors.
    const bool runs_along_samples = shares_keys(operands, result.shape);
    const Shape leading(std::span(result.shape.begin() + (runs_along_samples ? 1 : 0), result.shape.end() - 2));
    const auto starts_of = [&](const Shape& shape) {
      Strides starts = broadcast_strides(leading, Shape(std::span(shape.begin(), std::max(shape.rank() - 2, 0))));
      for (int axis = 0; axis < starts.rank; ++axis) starts.steps[axis] *= shape.numel(std::max(shape.rank() - 2, 0));
      return starts;
    };
    const auto rows_of = [&](const TensorRef& x, bool has_key_rows) {
      const Index width = x.shape.end()[-1];
      const Index stride = runs_along_samples && !has_key_rows ? x.shape.numel() / result.shape[0] : width;
      return AttentionRows{x.data<float>(), width, stride, has_key_rows, 1, true, starts_of(x.shape)};
    };
    const Index bags = leading.numel();
    query_bags = {nullptr, bags, result.shape.numel() / result.shape.end()[-1]};
    key_bags = {nullptr, bags, checked_mul(bags, operands[Slot::key].shape.end()[-2])};
    query = rows_of(operands[Slot::query], false);
    key = rows_of(operands[Slot::key], true);
    if (has_values) value = rows_of(operands[Slot::value], true);
    output = rows_of(result, false);
    for (Index i = 0; i < Slot::mask_count; ++i) {
      const TensorRef& mask = operands[Slot::first_mask + i];
      if (!mask.present()) continue;
      masks[i] = mask_of(mask);
      masks[i].bags = starts_of(mask.shape);
    }
  }
};

/// What the backward pass reads and writes beside that. The gradients start as zeros.
struct AttentionGradients {
  AttentionRows incoming;
  AttentionRows query;
  AttentionRows key;
  AttentionRows value;
  /// Of the dense form: a row for each query, or null.
  float* scores;

  AttentionGradients(const AttentionLayout& layout, const KernelCall& call)
      : incoming(layout.output.in(call.operands[AttentionGradient::incoming_slot])),
        query(layout.query.in(call.outputs[AttentionSlot::query])),
        key(layout.key.in(call.outputs[AttentionSlot::key])),
        value(layout.value.in(call.outputs[AttentionSlot::value])),
        scores(call.outputs[AttentionGradient::scores_output].data<float>()) {}
};

}  // namespace jagrec::detail
