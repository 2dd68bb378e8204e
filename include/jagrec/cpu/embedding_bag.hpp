#pragma once

#include <algorithm>
#include <numeric>
#include <span>

#include "jagrec/cpu/jagged_view.hpp"
#include "jagrec/cpu/pooling/kernels.hpp"
#include "jagrec/ops/embedding_bag.hpp"

namespace jagrec::detail {

/// Throws for the first bad offset or id of a lookup, if there is one. Kernels only notice that there is, so that the
/// message costs nothing until then and does not depend on which thread noticed.
inline void check_lookup(const LookupPlan& plan, const JaggedView& batch, const Index* ids) {
  batch.check_offsets();
  for (const LookupFeature& feature : plan.features()) {
    const EmbeddingBagConfig& table = plan.tables()[feature.table];
    const Index* const offsets = batch.offsets(feature.key);
    for (Index bag = 0; bag < batch.bag_count(feature.key); ++bag) {
      for (Index i = offsets[bag]; i < offsets[bag + 1]; ++i) {
        if (ids[i] >= 0 && ids[i] < table.num_embeddings) continue;
        fail("EmbeddingBagCollection", "key \"", plan.keys()[feature.key],
             batch.is_deduplicated() ? "\", stored bag " : "\", sample ", bag, ": expected an id in [0, ",
             table.num_embeddings, ") for table \"", table.name, "\", got ", ids[i]);
      }
    }
  }
}

/// One call of a pooled lookup. The work is the list of every feature's bags, one feature after another, which keeps
/// a table's hot rows in cache; threads take consecutive ranges of that list.
class PooledLookupCall {
 public:
  PooledLookupCall(const LookupPlan& plan, const Cpu& cpu, const KernelCall& call)
      : plan_(plan),
        cpu_(cpu),
        call_(call),
        batch_("EmbeddingBagCollection", call.operands, plan.keys().size(), call.scratch),
        ids_(batch_.wide_ids(call.scratch)),
        runs_(call.scratch.take<BagRun>(std::ssize(plan.features()))),
        ends_(call.scratch.take<Index>(std::ssize(plan.features()))) {}

  void run() {
    batch_.expect_rectangular();
    if (runs_.empty()) return;
    const Index elements = plan_runs();
    const Index tasks =
        std::clamp<Index>(elements / elements_per_task, 1, cpu_.threads() > 1 ? 32 * cpu_.threads() : 1);
    cpu_.parallel_for(ends_.back(), (ends_.back() + tasks - 1) / tasks,
                      [&](Index begin, Index end, int /*worker*/) { pool(begin, end); });
    if (batch_.is_deduplicated()) expand();
  }

 private:
  static constexpr float unit_weight = 1;

  // Tuned with //benchmarks:lookup.
  static constexpr Index prefetch_bytes = 12 << 10;        // In flight ahead of the row being added.
  static constexpr Index most_lookahead = 32;              // Rows, where they are narrow.
  static constexpr Index cached_tables_bytes = 512 << 10;  // Tables that stay in L2 gain nothing from prefetch.
  static constexpr Index streamed_output_bytes = 8 << 20;  // A larger output would only evict the hot rows.

  /// Fills in a run for each feature, and returns how many elements they read and write.
  Index plan_runs() {
    const TensorRef& output = call_.outputs[0];
    Index table_bytes = 0;
    for (const TensorRef& table : call_.operands.subspan(JaggedSlot::count)) table_bytes += table.bytes();
    // Stored bags are pooled once, into scratch, and then copied to their samples.
    Index stored_elements = 0;
    for (const LookupFeature& feature : plan_.features()) {
      stored_elements += batch_.bag_count(feature.key) * plan_.tables()[feature.table].embedding_dim;
    }
    const bool direct = !batch_.is_deduplicated();
    float* stored = direct ? nullptr : call_.scratch.take<float>(stored_elements).data();

    Index elements = stored_elements;
    for (Index i = 0, bags = 0; const LookupFeature& feature : plan_.features()) {
      const EmbeddingBagConfig& table = plan_.tables()[feature.table];
      const Index width = table.embedding_dim;
      BagRun& run = runs_[i] = {.table = call_.operands[JaggedSlot::count + feature.table].data<const float>(),
                                .rows = table.num_embeddings,
                                .width = width,
                                .ids = ids_,
                                .weights = batch_.weights() != nullptr ? batch_.weights() : &unit_weight,
                                .weight_stride = batch_.weights() != nullptr ? 1 : 0,
                                .offsets = batch_.offsets(feature.key),
                                .bags = batch_.bag_count(feature.key),
                                .out = direct ? output.data<float>() + feature.column : stored,
                                .out_stride = direct ? plan_.output_width() : width,
                                .lookahead = table_bytes <= cached_tables_bytes
                                                 ? 0
                                                 : std::clamp<Index>(prefetch_bytes / (4 * width), 2, most_lookahead),
                                .mean = feature.mean,
                                .stream = direct && output.bytes() >= streamed_output_bytes && width >= 32 &&
                                          (width | feature.column | plan_.output_width()) % floats_per_line == 0};
      check_ends(run);
      if (!direct) stored += run.bags * width;
      elements += (run.offsets[run.bags] - run.offsets[0]) * width;
      ends_[i++] = bags += run.bags;
    }
    return elements;
  }

  /// Pools bags [begin, end) of the list.
  void pool(Index begin, Index end) const {
    const InstructionSet set = cpu_.instruction_set();
    Index feature = std::upper_bound(ends_.begin(), ends_.end(), begin) - ends_.begin();
    BagRun run = part(feature, begin, end);
    warm(run);
    while (true) {
      const bool is_last = ends_[feature] >= end;
      const BagRun next = is_last ? BagRun{} : part(feature + 1, begin, end);
      warm(next);
      if (!select_pool_kernel(set, run)(run)) reject();
      if (is_last) return;
      run = next;
      ++feature;
    }
  }

  /// The bags of a feature that lie within [begin, end) of the list.
  BagRun part(Index feature, Index begin, Index end) const {
    BagRun run = runs_[feature];
    const Index first = ends_[feature] - run.bags;
    const Index skipped = std::max(begin, first) - first;
    run.offsets += skipped;
    run.out += skipped * run.out_stride;
    run.bags = std::min(end, ends_[feature]) - first - skipped;
    check_ends(run);
    return run;
  }

  /// Prefetches the rows that the kernel's own lookahead skips. With small batches that is all of them, so this is
  /// done a feature early.
  static void warm(const BagRun& run) {
    if (run.lookahead == 0) return;
    const Index stop = std::min(run.offsets[0] + run.lookahead, run.offsets[run.bags]);
    for (Index i = run.offsets[0]; i < stop; ++i) {
      for (Index at = 0; at < run.width; at += floats_per_line)
        prefetch_row<floats_per_line>(run.table + at, run.ids[i], run.width);
    }
  }

  void expand() const {
    const TensorRef& output = call_.outputs[0];
    cpu_.parallel_for(output.shape[0], grain_for(plan_.output_width()), [&](Index begin, Index end, int /*worker*/) {
      for (Index sample = begin; sample < end; ++sample) {
        float* out = output.data<float>() + sample * plan_.output_width();
        for (Index i = 0; const LookupFeature& feature : plan_.features()) {
          const BagRun& run = runs_[i++];
          out = std::copy_n(run.out + batch_.bag_of(feature.key, sample) * run.width, run.width, out);
        }
      }
    });
  }

  void check_ends(const BagRun& run) const {
    const Index first = run.offsets[0];
    const Index last = run.offsets[run.bags];
    if (first < 0 || first > last || last > batch_.value_count()) reject();
  }

  [[noreturn]] void reject() const {
    check_lookup(plan_, batch_, ids_);
    fail("EmbeddingBagCollection", "the batch changed while it was being read");
  }

  const LookupPlan& plan_;
  const Cpu& cpu_;
  const KernelCall& call_;
  JaggedView batch_;
  const Index* ids_;
  std::span<BagRun> runs_;
  std::span<Index> ends_;  // Where each feature's bags end in the list.
};

inline void kernel(const PooledLookup& op, const Cpu& cpu, const KernelCall& call) {
  PooledLookupCall(op, cpu, call).run();
}

/// Calls `visit(sample, i, scale)` for each id that a feature gives each sample. `i` is its place among the values,
/// and `scale` is what pooling multiplies it by, its own weight aside. The offsets must have been checked.
template <class Visit>
void for_each_occurrence(const JaggedView& batch, const FeaturePlacement& feature, Index samples, const Visit& visit) {
  for (Index sample = 0; sample < samples; ++sample) {
    const Index* const bag = batch.offsets(feature.key) + batch.bag_of(feature.key, sample);
    const float scale = feature.mean && bag[1] > bag[0] ? 1.0F / static_cast<float>(bag[1] - bag[0]) : 1.0F;
    for (Index i = bag[0]; i < bag[1]; ++i) visit(sample, i, scale);
  }
}

inline void kernel(const PooledLookupWeightGradient& op, const Cpu& cpu, const KernelCall& call) {
  const JaggedView batch(op.name, call.operands, op.keys().size(), call.scratch);
  batch.expect_rectangular();
  const TensorRef& incoming = call.operands.back();
  cpu.fill_zero(call.outputs[0].address, call.outputs[0].bytes());
  const Index* const ids = batch.wide_ids(call.scratch);
  check_lookup(op, batch, ids);
  for (const LookupFeature& feature : op.features()) {
    const TensorRef& table = call.operands[JaggedSlot::count + feature.table];
    const Index width = table.shape[1];
    for_each_occurrence(batch, feature, incoming.shape[0], [&](Index sample, Index i, float scale) {
      const float* row = table.data<const float>() + ids[i] * width;
      const float* gradient = incoming.data<const float>() + sample * op.output_width() + feature.column;
      call.outputs[0].data<float>()[i] += scale * std::inner_product(row, row + width, gradient, 0.0F);
    });
  }
}

}  // namespace jagrec::detail
