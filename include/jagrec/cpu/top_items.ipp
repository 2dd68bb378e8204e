#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <functional>
#include <span>

#include "jagrec/cpu/product/kernels.hpp"
#include "jagrec/formats/elements.hpp"
#include "jagrec/ops/bag_ranges.hpp"
#include "jagrec/ops/top_items.hpp"

#define JAGREC_KERNELS "jagrec/cpu/widen_row.inc"
#include "jagrec/cpu/simd/for_each_set.inc"

namespace jagrec::detail {

/// Scores a block of the table against a group of queries at a time. Each thread keeps a heap of each query's best
/// keys, with the worst on top. Keys are all different, so it does not matter which thread finds one.
class ItemSearch {
 public:
  ItemSearch(const TopItems& op, const Cpu& cpu, const KernelCall& call)
      : op_(op),
        cpu_(cpu),
        call_(call),
        width_(call.operands[0].shape[1]),
        rows_(call.operands[1].shape[0]),
        kept_(std::min(op.k, rows_)),
        group_(std::min(call.operands[0].shape[0], most_queries)),
        room_(block_rows * (width_ + most_queries) + Product{.columns = most_queries, .depth = width_}.packed_floats()),
        floats_(call.scratch.take<float>(room_ * cpu.threads()).data()),
        heaps_(call.scratch.take<Index>(checked_mul(group_ * cpu.threads(), kept_))) {
    const TensorRef& ids = call.operands[2];
    if (!ids.present()) return;
    excluded_bags_ = BagRanges::checked(cpu, op.name, call.operands[3], ids.shape[0]);
    excluded_ = call.scratch.take<Index>(ids.shape[0]).data();
    for_each_item(cpu, excluded_bags_.count, 16 * ids.shape[0] / excluded_bags_.count, [&](Index bag) {
      const RowRange own = excluded_bags_[bag];
      for (Index i = own.begin; i < own.end; ++i) excluded_[i] = load_integer(ids.address, i, ids.dtype);
      std::sort(excluded_ + own.begin, excluded_ + own.end);
    });
  }

  void run() const {
    for (Index first = 0, all = call_.operands[0].shape[0]; first < all; first += group_) {
      const RowRange queries{first, std::min(first + group_, all)};
      std::ranges::fill(heaps_, RankKey::none);
      const Index blocks_per_task = 1 + grain_for(block_rows * width_ * queries.size() / 16);
      cpu_.parallel_for(rows_, block_rows * blocks_per_task, [&](Index begin, Index end, int worker) {
        for (; begin < end; begin += block_rows) search({begin, std::min(begin + block_rows, end)}, queries, worker);
      });
      for_each_item(cpu_, queries.size(), 16 * kept_, [&](Index i) { write_best(i, first + i); });
    }
  }

 private:
  static constexpr Index block_rows = 240;
  static constexpr Index most_queries = 64;

  /// Every thread's, one after another.
  std::span<Index> heaps_of(Index member) const {
    return heaps_.subspan(member * cpu_.threads() * kept_, cpu_.threads() * kept_);
  }

  const float* as_floats(RowRange rows, float* buffer) const {
    const TensorRef& table = call_.operands[1];
    if (op_.data_type == DataType::fp32) return table.data<const float>() + rows.begin * width_;
    const auto decode =
        bits_per_number(op_.data_type) == 8 ? JAGREC_KERNEL_FOR(cpu_.instruction_set(), widen_int8_row) : decode_row;
    const Index bytes = row_bytes(op_.data_type, width_);
    for (Index i = 0; i < rows.size(); ++i)
      decode(op_.data_type, table.data<const std::byte>() + (rows.begin + i) * bytes, width_, buffer + i * width_);
    return buffer;
  }

  void search(RowRange rows, RowRange queries, int worker) const {
    float* const scores = floats_ + worker * room_;
    float* const widened = scores + block_rows * most_queries;
    const Index count = queries.size();
    const Product product{
        {as_floats(rows, widened), width_},
        MatrixView{call_.operands[0].data<const float>() + queries.begin * width_, width_}.transposed(),
        nullptr,
        scores,
        count,
        rows.size(),
        count,
        width_};
    if (count <= 4) {
      JAGREC_KERNEL_FOR(cpu_.instruction_set(), multiply_by_dots)(product);
    } else {
      JAGREC_KERNEL_FOR(cpu_.instruction_set(), multiply_by_panels)(product, widened + block_rows * width_, nullptr);
    }

    for (Index member = 0; member < count; ++member) {
      const std::span<Index> heap = heaps_of(member).subspan(worker * kept_, kept_);
      float least = RankKey::score(heap.front());
      for (Index i = 0; i < rows.size(); ++i) {
        if (scores[i * count + member] < least) [[likely]]
          continue;
        const Index key = RankKey::of(scores[i * count + member], rows.begin + i);
        if (key < heap.front() || is_excluded(queries.begin + member, rows.begin + i)) continue;
        std::ranges::pop_heap(heap, std::greater());
        heap.back() = key;
        std::ranges::push_heap(heap, std::greater());
        least = RankKey::score(heap.front());
      }
    }
  }

  bool is_excluded(Index query, Index row) const {
    if (excluded_ == nullptr) return false;
    return std::binary_search(excluded_ + excluded_bags_[query].begin, excluded_ + excluded_bags_[query].end, row);
  }

  void write_best(Index member, Index query) const {
    const std::span<Index> keys = heaps_of(member);
    std::ranges::sort(keys, std::greater());
    for (Index i = 0; i < op_.k; ++i) {
      const Index key = i < kept_ ? keys[i] : RankKey::none;
      call_.outputs[0].data<float>()[query * op_.k + i] = RankKey::score(key);
      call_.outputs[1].data<Index>()[query * op_.k + i] = RankKey::row(key);
    }
  }

  const TopItems& op_;
  const Cpu& cpu_;
  const KernelCall& call_;
  Index width_;
  Index rows_;
  Index kept_;
  Index group_;  // Queries at a time.
  Index room_;   // A thread's floats: scores, widened rows and packed queries.
  float* floats_;
  std::span<Index> heaps_;
  BagRanges excluded_bags_{};
  Index* excluded_ = nullptr;  // Sorted within each bag.
};

JAGREC_INLINE void kernel(const TopItems& op, const Cpu& cpu, const KernelCall& call) {
  if (call.outputs[0].bytes() > 0) ItemSearch(op, cpu, call).run();
}

}  // namespace jagrec::detail
