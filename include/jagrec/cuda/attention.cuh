#pragma once

#include <algorithm>
#include <limits>

#include "jagrec/cuda/bags.cuh"
#include "jagrec/cuda/elementwise.cuh"
#include "jagrec/ops/attention_layout.hpp"

// A warp takes one head of one query, and the keys a tile of 32 at a time: each lane scores a key, and then sums a
// column of their values. The keys' gradients come from a second pass, in which a warp takes a key and tiles of
// queries. So nothing is added atomically, and no score is stored.
namespace jagrec::detail {
namespace device {

/// What one query's softmax has come to. A score's weight is exp(score − top) · factor.
struct QueryTerms {
  float top;
  float factor;
  /// The weighted mean of the weights' gradients.
  float mean;
};

/// A query and a key.
struct AttendedPair {
  float score = hidden_score;
  /// Which weights of the biases the score has, counted through both, or −1.
  Index position_weight = -1;
  Index time_weight = -1;
};

struct PairGradient {
  float weight = 0;
  float of_score = 0;
};

__device__ inline int lane_number() { return static_cast<int>(threadIdx.x) % warp_threads; }

__device__ inline float dot_of_rows(const float* a, const float* b, Index count) {
  float sum = 0;
  for (Index i = 0; i < count; ++i) sum = fmaf(a[i], b[i], sum);
  return sum;
}

/// sums = sums · keep + the tile's rows, each times its lane's `weight`. The whole warp must call it.
__device__ inline void add_weighted_rows(float weight, HeadRows rows, RowRange tile, Index width, float keep,
                                         float* sums) {
  for (Index column = lane_number(); column - lane_number() < width; column += warp_threads) {
    float sum = 0;
    for (int i = 0; i < tile.size(); ++i) {
      const float own = __shfl_sync(~0U, weight, i);
      if (column < width) sum = fmaf(own, rows[tile.begin + i][column], sum);
    }
    if (column < width) sums[column] = fmaf(sums[column], keep, sum);
  }
}

struct WarpAttention {
  AttentionLayout layout;
  List<Index> time_boundaries;

  /// The first tile of keys that a query may see from key `from` on. It is empty if there is none.
  __device__ RowRange tile_from(const AttentionBag& bag, Index query, Index from) const {
    const RowRange seen = layout.history_seen(bag, query, query);
    const Index begin = from > seen.begin ? from : seen.begin;
    if (begin < seen.end) return {begin, within(seen.end, begin, begin + warp_threads)};
    const Index own = query + bag.shift;
    return bag.is_candidate(query) && own >= from ? RowRange{own, own + 1} : RowRange{};
  }

  __device__ AttendedPair pair(const AttentionBag& bag, Index head, Index query, Index key) const {
    const Index distance = key >= bag.history ? 0 : key - bag.position_of(query);
    if (key >= bag.history ? key != query + bag.shift : !layout.sees_at(distance)) return {};
    AttendedPair pair{0};
    for (const AttentionMask& mask : layout.masks) {
      if (mask.data != nullptr) pair.score += mask.at(mask.start_of(bag.number, head), query, key);
    }
    if (layout.by_position.data != nullptr) {
      pair.position_weight = layout.position_weight(head, distance);
      pair.score += layout.by_position.data[pair.position_weight];
    }
    if (layout.by_time.data != nullptr) {
      const Index time = AttentionLayout::time_between(layout.query_times[bag.queries.begin + query],
                                                       layout.key_times[bag.keys.begin + key]);
      const Index weight =
          head * layout.by_time.head_stride +
          last_starting_by(time, layout.by_time.size, [this](Index i) { return time_boundaries[i - 1]; });
      pair.time_weight = layout.by_position.total + weight;
      pair.score += layout.by_time.data[weight];
    }
    if (pair.score == hidden_score) return {};
    pair.score += layout.scale *
                  dot_of_rows(layout.query.of(bag, head)[query], layout.key.of(bag, head)[key], layout.query.width);
    return pair;
  }

  /// Goes through a query's keys. Unless `sums` is null it adds up their values there, not yet divided by the total.
  __device__ QueryTerms scan_keys(const AttentionBag& bag, Index head, Index query, float* sums) const {
    float top = std::numeric_limits<float>::lowest();
    float total = 0;
    for (RowRange tile = tile_from(bag, query, 0); tile.size() > 0; tile = tile_from(bag, query, tile.end)) {
      const Index key = tile.begin + lane_number();
      const float score = key < tile.end ? pair(bag, head, query, key).score : hidden_score;
      float weight = score == hidden_score ? 0 : score * scalar::sigmoid(score);
      float keep = 1;
      if (layout.is_softmax) {
        const float earlier = top;
        top = fmaxf(top, score);
        for (int distance = warp_threads / 2; distance > 0; distance /= 2)
          top = fmaxf(top, __shfl_xor_sync(~0U, top, distance));
        keep = scalar::exp(earlier - top);
        weight = scalar::exp(score - top);
        total = fmaf(total, keep, group_sum(weight, warp_threads));
      }
      if (sums != nullptr) add_weighted_rows(weight, layout.value.of(bag, head), tile, layout.value.width, keep, sums);
    }
    return {top, !layout.is_softmax ? 1 : total == 0 ? 0 : 1 / total, 0};
  }

  /// The forward pass. The output starts as zeros.
  __device__ void operator()(Index thread) const {
    const Index row = thread / warp_threads / layout.heads;
    const Index head = thread / warp_threads % layout.heads;
    const AttentionBag bag = layout.bag(layout.query_bags.bag_of(row));
    const Index query = row - bag.queries.begin;
    if (!is_row(query, bag.queries.size())) return;
    float* const output = layout.output.of(bag, head)[query];
    const QueryTerms terms = scan_keys(bag, head, query, layout.has_values ? output : nullptr);
    for (Index column = lane_number(); column < layout.output.width; column += warp_threads) {
      output[column] = layout.has_values   ? output[column] * terms.factor * layout.output_scale
                       : terms.factor == 0 ? hidden_score
                                           : terms.top - scalar::log(terms.factor);
    }
  }
};

struct WarpGradients {
  WarpAttention forward;
  AttentionGradients gradients;
  QueryTerms* terms;  // For each query and head.

  __device__ PairGradient differentiate(const AttentionBag& bag, Index head, Index query, Index key, float score,
                                        const QueryTerms& own) const {
    if (score == hidden_score) return {};
    const AttentionLayout& layout = forward.layout;
    const float of_weight =
        !layout.has_values ? 0
                           : layout.output_scale * dot_of_rows(gradients.incoming.of(bag, head)[query],
                                                               layout.value.of(bag, head)[key], layout.value.width);
    if (layout.is_softmax) {
      const float weight = scalar::exp(score - own.top) * own.factor;
      return {weight, weight * (of_weight - own.mean)};
    }
    const float gate = scalar::sigmoid(score);
    return {score * gate, of_weight * gate * (1 + score - score * gate)};
  }

  /// Writes a query's terms and its gradient, and adds to the warp's `bias_sums` unless they are null.
  __device__ void of_query(Index row, Index head, float* bias_sums) const {
    const AttentionLayout& layout = forward.layout;
    const AttentionBag bag = layout.bag(layout.query_bags.bag_of(row));
    const Index query = row - bag.queries.begin;
    if (!is_row(query, bag.queries.size())) return;
    QueryTerms own = layout.is_softmax ? forward.scan_keys(bag, head, query, nullptr) : QueryTerms{};
    const float* const incoming = gradients.incoming.of(bag, head)[query];
    own.mean =
        layout.has_values ? dot_of_rows(incoming, layout.output.of(bag, head)[query], layout.value.width) : -*incoming;
    if (lane_number() == 0) terms[row * layout.heads + head] = own;

    for (RowRange tile = forward.tile_from(bag, query, 0); tile.size() > 0;
         tile = forward.tile_from(bag, query, tile.end)) {
      const Index key = tile.begin + lane_number();
      const AttendedPair pair = key < tile.end ? forward.pair(bag, head, query, key) : AttendedPair{};
      const float gradient = differentiate(bag, head, query, key, pair.score, own).of_score;
      add_weighted_rows(gradient * layout.scale, layout.key.of(bag, head), tile, layout.key.width, 1,
                        gradients.query.of(bag, head)[query]);
      if (gradients.scores != nullptr && key < tile.end) gradients.scores[row * bag.keys.size() + key] = gradient;
      // Lane 0 adds for the position bias and lane 1 for the time bias, in the order of the keys.
      for (int i = 0; bias_sums != nullptr && i < tile.size(); ++i) {
        const float term = __shfl_sync(~0U, gradient, i);
        const Index by_position = __shfl_sync(~0U, pair.position_weight, i);
        const Index by_time = __shfl_sync(~0U, pair.time_weight, i);
        const Index weight = lane_number() == 0 ? by_position : lane_number() == 1 ? by_time : -1;
        if (weight >= 0) bias_sums[weight] += term;
      }
    }
  }

  /// Adds what one head of the queries gives to the gradients of a key and its value.
  __device__ void of_key(Index row, Index head) const {
    const AttentionLayout& layout = forward.layout;
    const AttentionBag bag = layout.bag(layout.key_bags.bag_of(row));
    const Index key = row - bag.keys.begin;
    if (!is_row(key, bag.keys.size())) return;
    const bool is_candidate = key >= bag.history;
    const Index first = is_candidate || layout.is_causal ? key : key - layout.window + 1;
    const Index last = is_candidate                        ? key
                       : key + layout.window > bag.history ? layout.unlimited
                                                           : key + layout.window - 1;
    const Index end = within(last + 1 - bag.shift, 0, bag.queries.size());
    for (Index begin = within(first - bag.shift, 0, end); begin < end; begin += warp_threads) {
      const RowRange tile{begin, within(end, begin, begin + warp_threads)};
      PairGradient gradient;
      if (const Index query = begin + lane_number(); query < tile.end) {
        gradient = differentiate(bag, head, query, key, forward.pair(bag, head, query, key).score,
                                 terms[(bag.queries.begin + query) * layout.heads + head]);
      }
      add_weighted_rows(gradient.of_score * layout.scale, layout.query.of(bag, head), tile, layout.query.width, 1,
                        gradients.key.of(bag, head)[key]);
      if (!layout.has_values) continue;
      add_weighted_rows(gradient.weight * layout.output_scale, gradients.incoming.of(bag, head), tile,
                        layout.value.width, 1, gradients.value.of(bag, head)[key]);
    }
  }
};

inline WarpAttention warp_attention(const Attention& op, const Cuda& cuda, const KernelCall& call,
                                    const TensorRef& output) {
  return {AttentionLayout(op, cuda, call.operands, output), upload(cuda, call.scratch, op.time_boundaries)};
}

}  // namespace device

inline void kernel(const Attention& op, const Cuda& cuda, const KernelCall& call) {
  const TensorRef& output = call.outputs[0];
  if (output.bytes() == 0) return;
  cuda.fill_zero(output.address, output.bytes());
  const device::WarpAttention attention = device::warp_attention(op, cuda, call, output);
  const AttentionLayout& layout = attention.layout;
  if (layout.query_bags.count == 0) return;  // Which has been reported.
  device::for_each(cuda, layout.query_bags.rows * layout.heads * device::warp_threads, attention);
}

inline void kernel(const AttentionGradient& op, const Cuda& cuda, const KernelCall& call) {
  for (const TensorRef& gradient : call.outputs) cuda.fill_zero(gradient.address, gradient.bytes());
  const TensorRef& output = call.operands[op.output_slot];
  if (output.bytes() == 0) return;
  const device::WarpAttention forward = device::warp_attention(op.forward, cuda, call, output);
  const AttentionLayout& layout = forward.layout;
  if (layout.query_bags.count == 0) return;
  const Index heads = layout.heads;
  const Index items = layout.query_bags.rows * heads;
  const device::WarpGradients pass{forward, AttentionGradients(layout, call),
                                   call.scratch.take<device::QueryTerms>(items, cuda)};

  // Each warp has sums of its own for the biases, so it then takes several queries.
  constexpr Index most_sums = Index{1} << 24;
  const Index weights = layout.by_position.total + layout.by_time.total;
  const Index warps = weights == 0 ? items : within(most_sums / weights, 1, items);
  float* const sums = call.scratch.take<float>((warps + 1) * weights, cuda);
  cuda.fill_zero(sums, warps * weights * Index{sizeof(float)});
  device::for_each(cuda, warps * device::warp_threads, [=] __device__(Index thread) {
    const Index warp = thread / device::warp_threads;
    for (Index item = warp; item < items; item += warps)
      pass.of_query(item / heads, item % heads, weights > 0 ? sums + warp * weights : nullptr);
  });
  const Index group = layout.key.group;
  device::for_each(cuda, layout.key_bags.rows * heads / group * device::warp_threads, [=] __device__(Index thread) {
    const Index first = thread / device::warp_threads * group;
    for (Index item = first; item < first + group; ++item) pass.of_key(item / heads, item % heads);
  });

  if (weights == 0) return;
  const float* totals = sums + warps * weights;
  sum_down(cuda, call.scratch, {{DType::float32, {warps, weights}}, sums},
           {{DType::float32, {weights}}, sums + warps * weights}, 1);
  for (const TensorRef& gradient : call.outputs.subspan(AttentionSlot::position_bias, 2)) {
    if (!gradient.present()) continue;
    cuda.copy_rows(gradient.address, totals, 1, gradient.bytes(), 0);
    totals += gradient.shape.numel();
  }
}

}  // namespace jagrec::detail
