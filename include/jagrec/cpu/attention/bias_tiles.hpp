#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <cstring>
#include <limits>
#include <span>

#include "jagrec/cpu/attention/panels.hpp"

namespace jagrec::detail {

/// Finds how many boundaries a time is not below, nearly without branches: the top bits of a double say about where.
class TimeBuckets {
 public:
  TimeBuckets(std::span<const Index> boundaries, Scratch& scratch) {
    const std::span<Index> ends = scratch.take<Index>(std::ssize(boundaries) + 1);
    *std::ranges::copy(boundaries, ends.begin()).out = std::numeric_limits<Index>::max();
    ends_ = ends.data();
    for (Index cell = 0, bucket = 0; cell < std::ssize(first_buckets_); ++cell) {
      // The conversion to double may have rounded a large time up into the cell.
      const auto least = static_cast<Index>(std::bit_cast<double>((cell + first_cell) << cell_shift));
      while (ends_[bucket] <= least - 1 - (least >> 50)) ++bucket;
      first_buckets_[cell] = bucket;
    }
  }

  /// `time` is from 0 to 2^62.
  Index operator()(Index time) const {
    Index bucket = first_buckets_[(std::bit_cast<Index>(static_cast<double>(time + 1)) >> cell_shift) - first_cell];
    bucket += static_cast<Index>(time >= ends_[bucket]);
    while (time >= ends_[bucket]) [[unlikely]]
      ++bucket;
    return bucket;
  }

 private:
  // Four cells for each power of two.
  static constexpr int cell_shift = 50;
  static constexpr Index first_cell = 1023 * 4;

  const Index* ends_;
  std::array<Index, 62 * 4 + 1> first_buckets_;
};

/// Makes the tile that is added to a tile of scores, with `hidden_score` for what is not seen, and takes its gradient.
/// Heads share that tile unless an operand differs by head. A tile has `width` lanes, which is a multiple of 4.
class BiasTiles {
 public:
  enum class Tile : std::uint8_t { all_zeros, written, all_hidden };

  /// Sums of one time bucket's gradient, so that an addition need not wait for the last.
  static constexpr Index sums_per_bucket = 4;

  BiasTiles(const AttentionLayout& layout, std::span<const Index> time_boundaries, Scratch& scratch)
      : layout_(layout), buckets_(time_boundaries, scratch) {}

  [[gnu::noinline]] Tile fill(const QueryPanel& panel, const KeyBlock& block, Index head, Index width,
                              float* tile) const {
    bool is_written = fill_by_distance(panel, block, head, width, tile);
    const auto start = [&] {
      if (!std::exchange(is_written, true)) std::fill_n(tile, block.count * width, 0.0F);
    };
    for (const AttentionMask& mask : layout_.masks) {
      if (mask.data == nullptr) continue;
      const Index first = mask.start_of(panel.bag.number, head);
      bool sees_any = false;
      for (Index lane = 0; lane < (mask.query_stride != 0 ? panel.count : 1); ++lane) {
        if (hides_nothing(mask, first, panel.first + lane, block)) {
          sees_any = true;
          continue;
        }
        start();
        for (Index j = 0; j < block.count; ++j) {
          const float term = mask.at(first, panel.first + lane, block.first + j);
          sees_any = sees_any || term != hidden_score;
          mask.query_stride != 0 ? add(term, tile + j * width + lane) : add_to_row(term, tile + j * width, width);
        }
      }
      if (!sees_any) return Tile::all_hidden;
    }
    if (layout_.by_time.data != nullptr) {
      start();
      const float* const weights = layout_.by_time.data + head * layout_.by_time.head_stride;
      for_each_bucket(
          panel, block, [&](Index j, Index bucket) { add_to_row(weights[bucket], tile + j * width, width); },
          [&](Index j, Index lane, Index bucket) { add(weights[bucket], tile + j * width + lane); });
    }
    return is_written ? Tile::written : Tile::all_zeros;
  }

  /// The doubles that `add_gradient` adds to: those of the position bias, and then those of the time bias.
  Index sum_count() const { return layout_.by_position.total + layout_.by_time.total * sums_per_bucket; }

  [[gnu::noinline]] void add_gradient(const QueryPanel& panel, const KeyBlock& block, Index head, Index width,
                                      const float* tile, double* sums) const {
    if (layout_.by_position.data != nullptr) {
      const Diagonals diagonals(panel, block, width);
      Line line{};
      for (Index j = 0; j < block.count; ++j) {
        float* const row = &line[block.count - 1 - j];
        for (Index lane = 0; lane < panel.count; ++lane) row[lane * diagonals.step] += tile[j * width + lane];
      }
      for (Index i = 0; i < diagonals.count; ++i)
        sums[layout_.position_weight(head, diagonals.distance - i)] += line[i];
    }
    if (layout_.by_time.data == nullptr) return;
    double* const by_time = sums + layout_.by_position.total + head * layout_.by_time.head_stride * sums_per_bucket;
    const auto add_lane = [&](Index j, Index lane, Index bucket) {
      by_time[bucket * sums_per_bucket + (lane & (sums_per_bucket - 1))] += tile[j * width + lane];
    };
    const auto add_row = [&](Index j, Index bucket) {
      float sum = 0;
      for (Index lane = 0; lane < panel.count; ++lane) sum += tile[j * width + lane];
      by_time[bucket * sums_per_bucket] += sum;
    };
    for_each_bucket(panel, block, add_row, add_lane);
  }

 private:
  using Four = float __attribute__((vector_size(16)));
  using Line = std::array<float, block_keys + widest_panel>;

  /// The distances in a tile, as a line that falls from `distance`. Row j starts at `block.count` − 1 − j of it, and
  /// goes on by `step`, which is 0 for candidates, since they all have one position.
  struct Diagonals {
    Index step;
    Index count;
    Index distance;

    Diagonals(const QueryPanel& panel, const KeyBlock& block, Index width)
        : step(panel.bag.is_candidate(panel.first) && !block.is_own ? 0 : 1),
          count(block.count + step * (width - 1)),
          distance(block.first + block.count - 1 -
                   (block.is_own ? panel.first + panel.bag.shift : panel.bag.position_of(panel.first))) {}
  };

  /// Whether a mask adds 0 to all of a query's scores in a block, as it mostly does.
  static bool hides_nothing(const AttentionMask& mask, Index start, Index query, const KeyBlock& block) {
    if (mask.at(start, query, block.first + block.count - 1) != 0) return false;
    if (mask.key_stride == 0) return true;
    const Index first = start + query * mask.query_stride + block.first;
    if (mask.is_boolean) return std::memchr(static_cast<const char*>(mask.data) + first, 0, block.count) == nullptr;
    static constexpr std::array<float, block_keys> zeros{};
    return std::memcmp(static_cast<const float*>(mask.data) + first, zeros.data(), block.count * sizeof(float)) == 0;
  }

  static void add(float term, float* to) { *to += term; }

  static Four load(const float* from) {
    Four four;
    std::memcpy(&four, from, sizeof four);
    return four;
  }

  static void store(float* to, Four four) { std::memcpy(to, &four, sizeof four); }

  static void add_to_row(float term, float* row, Index width) {
    for (Index lane = 0; lane < width; lane += 4) store(row + lane, load(row + lane) + term);
  }

  /// What the causal mask, the window and the position bias give. It writes nothing, and says so, if that is all zeros.
  bool fill_by_distance(const QueryPanel& panel, const KeyBlock& block, Index head, Index width, float* tile) const {
    const Diagonals diagonals(panel, block, width);
    const auto sees = [&](Index distance) { return block.is_own ? distance == 0 : layout_.sees_at(distance); };
    const float* const weights = layout_.by_position.data;
    if (weights == nullptr && sees(diagonals.distance) && sees(diagonals.distance - diagonals.count + 1)) return false;
    Line line;
    for (Index i = 0; i < diagonals.count; ++i) {
      const Index distance = diagonals.distance - i;
      line[i] = !sees(distance)      ? hidden_score
                : weights != nullptr ? weights[layout_.position_weight(head, distance)]
                                     : 0;
    }
    for (Index j = 0; j < block.count; ++j) {
      const float* const row = &line[block.count - 1 - j];
      for (Index lane = 0; lane < width; lane += 4) {
        store(tile + j * width + lane, diagonals.step == 0 ? Four{} + *row : load(row + lane));
      }
    }
    return true;
  }

  /// Calls `for_row(j, bucket)` for a key that is in one bucket for every query, as most old keys are, and otherwise
  /// `for_lane(j, lane, bucket)` for each query.
  template <class ForRow, class ForLane>
  void for_each_bucket(const QueryPanel& panel, const KeyBlock& block, const ForRow& for_row,
                       const ForLane& for_lane) const {
    const Index* const asked = layout_.query_times + panel.bag.queries.begin + panel.first;
    const Index* const times = layout_.key_times + panel.bag.keys.begin + block.first;
    const auto [earliest, latest] = std::ranges::minmax(std::span(asked, panel.count));
    for (Index j = 0; j < block.count; ++j) {
      const Index time = times[j];
      const Index nearest = buckets_(AttentionLayout::time_between(time, within(time, earliest, latest)));
      const Index farthest = buckets_(
          std::max(AttentionLayout::time_between(time, earliest), AttentionLayout::time_between(time, latest)));
      if (nearest == farthest) {
        for_row(j, nearest);
        continue;
      }
      for (Index lane = 0; lane < panel.count; ++lane)
        for_lane(j, lane, buckets_(AttentionLayout::time_between(time, asked[lane])));
    }
  }

  const AttentionLayout& layout_;
  TimeBuckets buckets_;
};

}  // namespace jagrec::detail
