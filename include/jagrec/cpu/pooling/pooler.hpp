#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <utility>

#include "jagrec/cpu/pooling/row_list.hpp"

namespace jagrec::detail {

/// Pools bags for one thread. It lists the rows of a few hundred ids at a time, and pools one list when the next is
/// complete. So the bags of many tables share a kernel call, and prefetching runs on from one table to the next. It
/// lives in a kernel's scratch, and begins with `start`.
class Pooler {
 public:
  /// The bytes that it needs beside itself, for rows up to this width.
  static Index spare_bytes(Index width) {
    return 2 * RowList::tail_bytes(width) + whole_lines(width) * (pieces * sizeof(float) + sizeof(double));
  }

  /// `spare` is aligned.
  void start(std::byte* spare, Index widest) {
    for (Stage& stage : stages_) {
      stage.list.tails = spare;
      spare += stage.list.tails_room = RowList::tail_bytes(widest);
      stage.clear();
    }
    piece_sums_ = reinterpret_cast<float*>(spare);
    totals_ = reinterpret_cast<double*>(piece_sums_ + pieces * whole_lines(widest));
    open_ = &stages_.front();
    closed_ = &stages_.back();
  }

  /// For the bags that are added from now on.
  void set_kind(const BagKind& kind, const PoolKernels& kernels, bool is_weighted) {
    close();
    open_->list.kind = kind;
    open_->list.kernels = kernels;
    open_->list.is_weighted = is_weighted;
  }

  /// Returns false, having read nothing out of bounds, for a bad offset, or a bad id that is an error. It uses up
  /// `bags`.
  [[gnu::always_inline]] bool add(FeatureBags& bags, const IdRules& rules) {
    while (bags.out.count > 0) {
      if (!open_->list.has_room_for(bags)) close();
      Index count = rules.overlay == nullptr ? add_one_hot(bags) : 0;
      if (count == 0) count = add_short_bags(bags, rules);
      if (count == 0) count = add_long_bag(bags, rules);
      if (count < 0) return false;
      if (count == bags.out.count) break;
      bags.skip(count);
    }
    return true;
  }

  /// Pools what is left.
  void finish() {
    close();
    pool_closed();
    finish_streaming();
  }

 private:
  static constexpr Index pieces = 16;  // Of a long bag, in one list.
  static constexpr Index failed = -1;

  /// A kernel's float sums lose more the longer a bag is. So a long one is cut into short pieces, which are pooled as
  /// if they were bags, and their sums are added up in double.
  struct PiecesOfBag {
    bool are_listed;
    bool are_first;
    /// Null unless they are the last.
    float* out;
    double scale;
  };

  struct Stage {
    RowList list;
    PiecesOfBag long_bag;

    void clear() {
      list.clear();
      long_bag.are_listed = false;
    }
  };

  /// Short enough that a quantized bag which is only just long loses no more than in FBGEMM. A code times an fp16 scale
  /// is exact, and times an fp32 one is not.
  static Index piece_length_of(DataType format) {
    if (format == DataType::int8_fp32_scale) return 4;
    return is_quantized(format) ? 8 : 64;
  }

  // Each of the next three lists some of the first bags, and returns how many: none if the first is not of its sort.

  [[gnu::always_inline]] Index add_one_hot(const FeatureBags& bags) {
    constexpr Index least_bags = 16;
    const Index count = std::min(bags.out.count, rows_per_list - (open_->list.is_one_hot ? open_->list.row_count : 0));
    if ((count < least_bags && !open_->list.is_one_hot) || open_->list.kernels.one_hot_blocks == nullptr) return 0;
    if (count > bags.end - bags.begin || (!bags.offsets.is_null() && !is_one_hot(bags.offsets, count))) return 0;
    if (!open_->list.is_one_hot) close();
    RowList& list = open_->list;
    if (!list.add_rows_in_place(bags, count)) return 0;
    list.is_one_hot = true;
    list.outputs[list.output_count++] = {bags.out.first, bags.out.stride, count};
    return count;
  }

  [[gnu::always_inline]] Index add_short_bags(const FeatureBags& bags, const IdRules& rules) {
    if (open_->list.is_one_hot) close();
    RowList& list = open_->list;
    const Index longest = longest_short_bag(list.kind.format);
    const Index most = std::min(bags.out.count, rows_per_list - list.bag_count);
    const Index shift = list.row_count - bags.begin;
    Index* const ends = &list.ends[list.bag_count];
    Index count = 0;
    Index last = bags.begin;
    for (; count < most && last + shift < rows_per_list; ++count) {
      const Index end = bags.end_of(count);
      if (end < last || end > bags.end) return failed;
      if (end - last > longest) break;
      ends[count] = (last = end) + shift;
    }
    if (count == 0) return 0;
    if (rules.overlay != nullptr || !list.add_rows_in_place(bags, last - bags.begin)) {
      std::uintptr_t tail = 0;
      for (Index bag = 0, begin = bags.begin; bag < count; ++bag) {
        const Index end = ends[bag] - shift;
        if (!list.add_any_rows(bags, rules, std::exchange(begin, end), end, tail)) return failed;
        ends[bag] = list.row_count;
      }
    }
    list.outputs[list.output_count++] = {bags.out.first, bags.out.stride, count};
    list.bag_count += count;
    return count;
  }

  [[gnu::noinline]] Index add_long_bag(FeatureBags bags, const IdRules& rules) {
    const Index begin = bags.begin;
    const Index end = bags.end_of(0);
    if (end <= begin || end > bags.end) return failed;
    close();
    const BagKind kind = open_->list.kind;
    const Index piece_length = piece_length_of(kind.format);
    for (Index length = 0; bags.begin < end; close()) {
      RowList& list = open_->list;
      const Index count = std::min(pieces * piece_length, end - bags.begin);
      std::uintptr_t tail = 0;
      const bool are_in_place = rules.overlay == nullptr && list.add_rows_in_place(bags, count);
      if (!are_in_place && !list.add_any_rows(bags, rules, bags.begin, bags.begin + count, tail)) return failed;
      for (Index i = 0; i < pieces; ++i) list.ends[i] = std::min((i + 1) * piece_length, list.row_count);
      list.outputs[list.output_count++] = {piece_sums_, whole_lines(kind.width), pieces};
      length += list.row_count;
      open_->long_bag = {true, bags.begin == begin, bags.begin + count == end ? bags.out.first : nullptr,
                         kind.mean && length > 0 ? 1 / static_cast<double>(length) : 1};
      bags.begin += count;
    }
    return 1;
  }

  /// Pools the list before, and starts another of the same kind.
  [[gnu::noinline]] void close() {
    const RowList& list = open_->list;
    if (list.output_count == 0) return;
    for (Index i = 0; closed_->list.output_count == 0 && i < std::min(list.kind.prefetching.lookahead, list.row_count);
         ++i)
      prefetch_range(list.rows[i], list.kind.row_bytes, list.kind.prefetching.into_l1);
    pool_closed();
    std::swap(open_, closed_);
    open_->list.kind = list.kind;
    open_->list.kernels = list.kernels;
    open_->list.is_weighted = list.is_weighted;
  }

  void pool_closed() {
    auto& [list, long_bag] = *closed_;
    if (list.output_count == 0) return;
    if (long_bag.are_listed) list.kind.mean = list.kind.stream = false;
    list.pool(open_->list);
    if (long_bag.are_listed) add_up(long_bag, list.kind.width);
    closed_->clear();
  }

  void add_up(const PiecesOfBag& bag, Index width) {
    using Lanes = portable::Lanes;
    const Index stride = whole_lines(width);
    if (bag.are_first) std::fill_n(totals_, stride, 0.0);
    for (Index i = 0; i < width; i += Lanes::count) {
      const Index lanes = std::min(Lanes::count, width - i);
      Quad sum{};
      JAGREC_UNROLL for (Index piece = 0; piece < pieces; ++piece) sum +=
          Lanes::load_first(piece_sums_ + piece * stride + i, lanes);
      JAGREC_UNROLL for (Index lane = 0; lane < Lanes::count; ++lane) totals_[i + lane] += sum[lane];
    }
    for (Index i = 0; bag.out != nullptr && i < width; ++i) bag.out[i] = static_cast<float>(totals_[i] * bag.scale);
  }

  Stage* open_;
  Stage* closed_;
  float* piece_sums_;
  double* totals_;
  std::array<Stage, 2> stages_;
};

}  // namespace jagrec::detail
