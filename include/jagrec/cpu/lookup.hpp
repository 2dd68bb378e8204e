#pragma once

#include <algorithm>
#include <memory>
#include <numeric>
#include <span>

#include "jagrec/cpu/jagged_view.hpp"
#include "jagrec/cpu/pooling/kernels.hpp"
#include "jagrec/cpu/pooling/prepare.hpp"
#include "jagrec/ops/lookup.hpp"

namespace jagrec::detail {

/// The batches among a lookup's operands.
inline std::span<const IdView> batches_of(const LookupPlan& plan, const KernelCall& call) {
  const std::span<IdView> batches = call.scratch.take<IdView>(std::ssize(plan.inputs()));
  for (Index i = 0; i < std::ssize(batches); ++i) {
    std::construct_at(&batches[i], plan.module(), call.operands.subspan(i * JaggedSlot::count),
                      plan.inputs()[i].keys.size(), call.scratch);
    if (plan.is_pooled() && plan.inputs()[i].table_count > 0) batches[i].expect_rectangular();
  }
  return batches;
}

/// Throws for the first bad offset or id of a lookup. Kernels only notice that there is one, so that the message costs
/// nothing until then and does not depend on which thread noticed.
[[noreturn, gnu::cold]] inline void reject_lookup(const LookupPlan& plan, std::span<const IdView> batches) {
  for (const IdView& batch : batches) batch.check();
  for (const LookupFeature& feature : plan.features()) {
    const IdView& batch = batches[feature.input];
    const EmbeddingBagConfig& table = plan.tables()[feature.table];
    const Index* const offsets = batch.offsets(feature.key);
    for (Index bag = 0; table.bad_ids == BadIds::throw_error && bag < batch.bag_count(feature.key); ++bag) {
      for (Index i = offsets[bag]; i < offsets[bag + 1]; ++i) {
        if (is_row(batch.ids()[i], table.num_embeddings)) continue;
        reject_id(plan.module(), plan.inputs()[feature.input].keys[feature.key], table.name, batch.ids()[i],
                  table.num_embeddings, bag, batch.is_deduplicated());
      }
    }
  }
  fail(plan.module(), "the batch changed while it was being read");
}

/// One call of a lookup. The work is the list of every feature's bags, one feature after another, which keeps a table's
/// hot rows in cache; threads take consecutive ranges of that list. To an unpooled lookup, each id is a bag.
class LookupCall {
 public:
  LookupCall(const LookupPlan& plan, const Cpu& cpu, const KernelCall& call)
      : plan_(plan),
        cpu_(cpu),
        call_(call),
        batches_(batches_of(plan, call)),
        jobs_(call.scratch.take<Job>(std::ssize(plan.features()))) {}

  void run() {
    if (jobs_.empty()) return;
    if (!plan_.is_pooled()) prepare_unpooled();
    const Index elements = plan_jobs();
    const Index bags = jobs_.back().end;
    const Index tasks =
        std::clamp<Index>(elements / elements_per_task, 1, cpu_.threads() > 1 ? 32 * cpu_.threads() : 1);
    cpu_.parallel_for(bags, (bags + tasks - 1) / tasks,
                      [&](Index begin, Index end, int /*worker*/) { pool(begin, end); });
    if (std::ranges::any_of(jobs_, &Job::needs_expanding)) expand();
    count_bad_ids();
  }

 private:
  /// The work of one feature.
  struct Job {
    BagRun run;
    PoolKernels kernels;
    Index end;  // Of its bags in the list.
    Index bad_ids;
    bool needs_expanding;  // Its stored bags are pooled once, into scratch, and then copied to their samples.
  };

  static constexpr float unit_weight = 1;

  // Tuned with benchmarks/compare.
  static constexpr Index prefetch_bytes = 16 << 10;        // In flight ahead of the row being added.
  static constexpr Index most_lookahead = 32;              // Rows, where they are narrow.
  static constexpr Index cached_tables_bytes = 512 << 10;  // Tables that stay in L2 gain nothing from prefetch.

  /// Sizes the outputs, writes their offsets, and makes the offsets of bags of one id.
  void prepare_unpooled() {
    Index most_values = 0;
    for (const IdView& batch : batches_) {
      batch.check();
      most_values = std::max(most_values, batch.value_count());
    }
    const std::span<Index> counting = call_.scratch.take<Index>(most_values + 1);
    std::iota(counting.begin(), counting.end(), Index{0});
    single_ids_ = counting.data();

    for (const LookupFeature& feature : plan_.features()) {
      const Index* const offsets = batches_[feature.input].offsets(feature.key);
      const Index bags = batches_[feature.input].bag_count(feature.key);
      call_.allocate(feature.output, {offsets[bags] - offsets[0], plan_.output_widths()[feature.output]});
      const TensorRef& restarted = call_.allocate(std::ssize(jobs_) + feature.output, {bags + 1});
      copy_shifted(offsets, bags + 1, -offsets[0], restarted.data<Index>());
    }
  }

  /// Fills in a job for each feature, and returns how many elements they read and write.
  Index plan_jobs() {
    const InstructionSet set = cpu_.instruction_set();
    const bool is_cached = plan_.tables().bytes() <= cached_tables_bytes;
    Index elements = 0;
    Index bags = 0;
    for (Job* job = jobs_.data(); const LookupFeature& feature : plan_.features()) {
      const EmbeddingBagConfig& table = plan_.tables()[feature.table];
      const IdView& batch = batches_[feature.input];
      job->kernels = select_pool_kernels(set, table.data_type, table.embedding_dim, batch.is_weighted());
      BagRun& run = job->run;
      run.table = table_rows(call_.operands[plan_.table_operand(feature.table)], table.data_type, table.embedding_dim,
                             job->kernels.lanes, call_.scratch);
      run.lookahead = is_cached ? 0 : std::clamp<Index>(prefetch_bytes / run.table.row_bytes, 2, most_lookahead);
      run.prefetch_into_l1 = prefers_prefetch_into_l1();
      read_bags(feature, *job);
      place_rows(feature, *job);
      elements += (run.bags + run.offsets[run.bags] - run.offsets[0]) * table.embedding_dim;
      job++->end = bags += run.bags;
    }
    return elements;
  }

  void read_bags(const LookupFeature& feature, Job& job) const {
    const IdView& batch = batches_[feature.input];
    BagRun& run = job.run;
    run.ids = batch.ids();
    run.weights = batch.is_weighted() ? batch.weights() : &unit_weight;
    run.weight_stride = batch.is_weighted() ? 1 : 0;
    run.offsets = batch.offsets(feature.key);
    run.bags = batch.bag_count(feature.key);
    run.mean = feature.reduction == Reduction::mean;
    batch.check_inverse_indices(feature.key);
    expect_ends_within(run, 0, batch.value_count());
    if (feature.reduction == Reduction::none) {
      run.bags = run.offsets[run.bags] - run.offsets[0];
      run.offsets = single_ids_ + run.offsets[0];
    }
    job.bad_ids = 0;
    if (feature.bad_ids == BadIds::throw_error) return;
    if (!never_fall(run.offsets, run.bags)) reject_lookup(plan_, batches_);
    job.bad_ids = repair_ids(run, feature.bad_ids, call_.scratch);
  }

  void place_rows(const LookupFeature& feature, Job& job) const {
    const TensorRef& output = call_.outputs[feature.output];
    BagRun& run = job.run;
    const Index width = run.table.width;
    job.needs_expanding = plan_.is_pooled() && batches_[feature.input].is_deduplicated();
    run.out = job.needs_expanding ? call_.scratch.take<float>(Shape{run.bags, width}.numel()).data()
                                  : output.data<float>() + (run.bags > 0 ? feature.column : 0);
    run.out_stride = job.needs_expanding ? width : plan_.output_widths()[feature.output];
    run.stream = !job.needs_expanding && run.bags * run.out_stride * Index{sizeof(float)} >= streamed_output_bytes &&
                 width >= 32 && (width | feature.column | run.out_stride) % floats_per_line == 0;
  }

  /// Pools bags [begin, end) of the list.
  void pool(Index begin, Index end) const {
    auto job = std::ranges::upper_bound(jobs_, begin, {}, &Job::end);
    BagRun run = part(*job, begin, end);
    prefetch_first_rows(run);
    for (; job->end < end; ++job) {
      const BagRun next = part(job[1], begin, end);
      prefetch_first_rows(next);  // A feature early, so that they have time to arrive.
      if (!pool_run(job->kernels, run)) reject_lookup(plan_, batches_);
      run = next;
    }
    if (!pool_run(job->kernels, run)) reject_lookup(plan_, batches_);
    finish_streaming();
  }

  /// The bags of a job that lie within [begin, end) of the list.
  BagRun part(const Job& job, Index begin, Index end) const {
    BagRun run = job.run;
    const Index first = job.end - run.bags;
    const Index skipped = std::max(begin, first) - first;
    run.offsets += skipped;
    run.out += skipped * run.out_stride;
    run.bags = std::min(end, job.end) - first - skipped;
    expect_ends_within(run, job.run.offsets[0], job.run.offsets[job.run.bags]);
    run.prefetch_stop = run.lookahead > 0 ? run.offsets[run.bags] - run.lookahead : 0;
    return run;
  }

  void expand() const {
    const Index grain = grain_for(plan_.tables().output_layout().total_width());
    cpu_.parallel_for(call_.outputs[0].shape[0], grain, [&](Index begin, Index end, int /*worker*/) {
      for (const Job* job = jobs_.data(); const LookupFeature& feature : plan_.features()) {
        const BagRun& run = job->run;
        if (!job++->needs_expanding) continue;
        const Index stride = plan_.output_widths()[feature.output];
        float* const out = call_.outputs[feature.output].data<float>() + feature.column;
        for (Index sample = begin; sample < end; ++sample) {
          const Index bag = batches_[feature.input].bag_of(feature.key, sample);
          std::copy_n(run.out + bag * run.out_stride, run.table.width, out + sample * stride);
        }
      }
    });
  }

  /// The one place where a kernel writes to an operand.
  void count_bad_ids() const {
    for (const Job* job = jobs_.data(); const LookupFeature& feature : plan_.features()) {
      const Index count = job++->bad_ids;
      if (count == 0 || feature.is_repeat) continue;
      const TensorRef& counter = call_.operands[plan_.table_operand(plan_.tables().counter_of(feature.table))];
      __atomic_fetch_add(counter.data<Index>(), count, __ATOMIC_RELAXED);
    }
  }

  void expect_ends_within(const BagRun& run, Index least, Index most) const {
    const Index first = run.offsets[0];
    const Index last = run.offsets[run.bags];
    if (first < least || first > last || last > most) reject_lookup(plan_, batches_);
  }

  const LookupPlan& plan_;
  const Cpu& cpu_;
  const KernelCall& call_;
  std::span<const IdView> batches_;
  std::span<Job> jobs_;
  const Index* single_ids_ = nullptr;
};

inline void kernel(const LookupPlan& op, const Cpu& cpu, const KernelCall& call) { LookupCall(op, cpu, call).run(); }

}  // namespace jagrec::detail
