#pragma once

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <span>

#include "jagrec/cpu/attention/bias_tiles.hpp"
#include "jagrec/cpu/normalize_kernels.hpp"
#include "jagrec/cpu/product/product.hpp"

#define JAGREC_KERNELS "jagrec/cpu/attention/tiles.inc"
#include "jagrec/cpu/simd/for_each_set.inc"

#define JAGREC_KERNELS "jagrec/cpu/attention/forward.inc"
#include "jagrec/cpu/simd/for_each_set.inc"

#define JAGREC_KERNELS "jagrec/cpu/attention/backward.inc"
#include "jagrec/cpu/simd/for_each_set.inc"

namespace jagrec::detail {

/// Shares one call's panels among the threads. A task is a range of rows and not of bags, so many threads share a long
/// history, and one takes many short ones.
class AttentionTasks {
 public:
  AttentionTasks(const Attention& op, const Cpu& cpu, const KernelCall& call, const TensorRef& output)
      : cpu_(cpu),
        call_(call),
        layout_(op, cpu, call.operands, output),
        biases_(layout_, op.time_boundaries, call.scratch),
        width_(JAGREC_KERNEL_FOR(cpu.instruction_set(), panel_lanes)),
        room_(PanelMemory().cut(layout_, nullptr)),
        memory_(call.scratch.take<float>(checked_mul(room_, cpu.threads())).data()) {}

  /// See `attend` for `terms`.
  void run_forward(SoftmaxTerms* terms) const {
    const BagRanges& bags = layout_.query_bags;
    const auto run = JAGREC_KERNEL_FOR(cpu_.instruction_set(), attend);
    cpu_.parallel_for(bags.rows, grain_beside(layout_.key_bags), [&](Index begin, Index end, int worker) {
      const PanelMemory memory = memory_of(worker);
      for (Index number = bags.bag_of(begin); number < bags.count && bags[number].begin < end; ++number) {
        const AttentionBag bag = layout_.bag(number);
        // A panel is the task's in which it starts, so a query's result does not depend on the other bags.
        const Index from = std::max<Index>(begin - bag.queries.begin, 0);
        for (Index first = from / width_ * width_; first < std::min(end, bag.queries.end) - bag.queries.begin;) {
          const QueryPanel panel = QueryPanel::at(bag, first, bag.queries.size(), width_, {0, bag.keys.size()});
          if (first >= from) run(layout_, biases_, panel, memory, terms);
          first += panel.count;
        }
      }
    });
  }

  /// A long bag's queries and keys are each cut into parts. In round r, part k of the keys meets part k + r of the
  /// queries, so no two tasks add to one row, and the order of the sums follows from the lengths alone.
  void run_backward() const {
    const BagRanges& bags = layout_.key_bags;
    SoftmaxTerms* terms = nullptr;
    if (layout_.is_softmax && layout_.has_values) {
      terms = call_.scratch.take<SoftmaxTerms>(layout_.query_bags.rows * layout_.heads).data();
      run_forward(terms);
    }
    Index rounds = 0;
    for (Index number = 0; number < bags.count; ++number) rounds = std::max(rounds, parts_of(layout_.bag(number)));

    // Each task has sums of its own for the biases.
    const Index most_tasks = std::clamp<Index>((Index{1} << 21) / (biases_.sum_count() + 1), most_parts, 128);
    const Index grain = std::max(grain_beside(layout_.query_bags), bags.rows / most_tasks + 1);
    const std::span<double> sums = call_.scratch.take<double>((bags.rows / grain + 1) * biases_.sum_count());
    std::ranges::fill(sums, 0);
    const AttentionGradients gradients(layout_, call_);
    for (Index round = 0; round < rounds; ++round) {
      cpu_.parallel_for(bags.rows, grain, [&](Index begin, Index end, int worker) {
        double* const own_sums = sums.empty() ? nullptr : &sums[begin / grain * biases_.sum_count()];
        for (Index number = bags.bag_of(begin); number < bags.count && bags[number].begin < end; ++number) {
          run_parts(layout_.bag(number), {begin, end}, round, [&](const QueryPanel& panel) {
            JAGREC_KERNEL_FOR(cpu_.instruction_set(), attend_backward)(layout_, gradients, biases_, panel,
                                                                       memory_of(worker), terms, own_sums);
          });
        }
      });
    }
    write_bias_gradients(sums);
  }

 private:
  static constexpr Index most_parts = 16;

  static Index parts_of(const AttentionBag& bag) {
    constexpr Index least_rows = 256;
    return std::clamp<Index>(std::max(bag.queries.size(), bag.keys.size()) / least_rows, 1, most_parts);
  }

  /// The rows of a task, each of which meets an average bag of `others`.
  Index grain_beside(const BagRanges& others) const {
    constexpr double multiplies_per_task = 1 << 20;
    const double per_pair = static_cast<double>(layout_.heads * (layout_.query.width + layout_.value.width + 16));
    const Index mean_length = others.rows / others.count;
    const auto pairs = static_cast<double>(mean_length + widest_panel);
    return std::max(static_cast<Index>(multiplies_per_task / per_pair / pairs), widest_panel);
  }

  PanelMemory memory_of(int worker) const {
    PanelMemory memory{};
    memory.cut(layout_, memory_ + worker * room_);
    return memory;
  }

  /// Visits a round's panels for the parts of a bag's keys that start among `key_rows`.
  void run_parts(const AttentionBag& bag, RowRange key_rows, Index round,
                 FunctionRef<void(const QueryPanel&)> visit) const {
    const Index parts = parts_of(bag);
    const auto part_of = [&](Index count, Index part) {
      const Index size = (count / parts / widest_panel + 1) * widest_panel;
      return RowRange{std::min(part * size, count), std::min(part * size + size, count)};
    };
    for (Index part = 0; round < parts && part < parts; ++part) {
      const RowRange keys = part_of(bag.keys.size(), part);
      if (keys.size() == 0 || !is_row(bag.keys.begin + keys.begin - key_rows.begin, key_rows.size())) continue;
      const RowRange queries = part_of(bag.queries.size(), (part + round) % parts);
      for (Index first = queries.begin; first < queries.end;) {
        const QueryPanel panel = QueryPanel::at(bag, first, queries.end, width_, keys);
        visit(panel);
        first += panel.count;
      }
    }
  }

  /// From the sums of each task, one task after another.
  void write_bias_gradients(std::span<double> sums) const {
    const Index count = biases_.sum_count();
    for (Index at = count; at < std::ssize(sums); at += count) {
      for (Index i = 0; i < count; ++i) sums[i] += sums[at + i];
    }
    const Index positions = layout_.by_position.total;
    for (Index i = 0; i < positions; ++i)
      call_.outputs[AttentionSlot::position_bias].data<float>()[i] = static_cast<float>(sums[i]);
    for (Index i = 0; i < layout_.by_time.total; ++i) {
      const auto own = sums.subspan(positions + i * BiasTiles::sums_per_bucket, BiasTiles::sums_per_bucket);
      call_.outputs[AttentionSlot::time_bias].data<float>()[i] =
          static_cast<float>(std::accumulate(own.begin(), own.end(), 0.0));
    }
  }

  const Cpu& cpu_;
  const KernelCall& call_;
  AttentionLayout layout_;
  BiasTiles biases_;
  Index width_;  // Of a panel.
  Index room_;   // Of a thread's memory.
  float* memory_;
};

JAGREC_INLINE void kernel(const Attention& op, const Cpu& cpu, const KernelCall& call) {
  if (call.outputs[0].bytes() > 0) AttentionTasks(op, cpu, call, call.outputs[0]).run_forward(nullptr);
}

JAGREC_INLINE void kernel(const AttentionGradient& op, const Cpu& cpu, const KernelCall& call) {
  for (const TensorRef& gradient : call.outputs) cpu.fill_zero(gradient.address, gradient.bytes());
  const TensorRef& output = call.operands[op.output_slot];
  if (output.bytes() > 0) AttentionTasks(op.forward, cpu, call, output).run_backward();
}

}  // namespace jagrec::detail
