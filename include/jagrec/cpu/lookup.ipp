#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <memory>
#include <numeric>
#include <span>
#include <utility>

#include "jagrec/cpu/jagged_view.hpp"
#include "jagrec/cpu/pooling/kernels.hpp"
#include "jagrec/cpu/pooling/prepare.hpp"
#include "jagrec/ops/lookup.hpp"

namespace jagrec::detail {

/// The batches among a lookup's operands. Other keys than its own are not read, so many lookups may share a batch.
inline std::span<const IdView> batches_of(const LookupPlan& plan, const KernelCall& call) {
  const std::span<IdView> batches = call.scratch.take<IdView>(std::ssize(plan.inputs()));
  for (Index i = 0; i < std::ssize(batches); ++i) {
    std::construct_at(&batches[i], plan.module(), call.operands.subspan(i * JaggedSlot::count),
                      plan.inputs()[i].keys.size(), call.scratch, IdView::Readable::prepared_keys);
    if (plan.is_pooled() && plan.inputs()[i].table_count > 0) batches[i].expect_rectangular();
  }
  for (const LookupFeature& feature : plan.features()) batches[feature.input].prepare_key(feature.key);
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
/// hot rows in cache; threads take consecutive ranges of that list. A large batch is first cut into a slice of samples
/// for each thread, so that threads do not write side by side in the output's rows. To an unpooled lookup, each id is a
/// bag.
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
    const int threads = cpu_.threads();
    slices_ = bags / std::ssize(jobs_) >= least_slice * threads ? threads : 1;
    const Index tasks = std::clamp<Index>(elements / (elements_per_task / 4), 1, threads > 1 ? 32 * threads : 1);
    const Index per_slice = (tasks + slices_ - 1) / slices_;
    cpu_.parallel_for(bags > 0 ? slices_ * per_slice : 0, 1, [&](Index task, Index /*end*/, int /*worker*/) {
      const Index piece = task % per_slice;
      pool({task / per_slice, bags * piece / per_slice, bags * (piece + 1) / per_slice});
    });
    if (plan_.is_pooled() && std::ranges::any_of(batches_, &IdView::is_deduplicated)) expand();
    count_bad_ids();
  }

 private:
  /// Bags of one feature, and what pools them.
  struct Work {
    BagRun run;
    PoolKernels kernels;
    bool is_in_scratch = false;
  };

  /// What is settled for a feature before the threads start. They describe most work for themselves, since reading what
  /// another core has just written takes longer.
  struct Job {
    Index end;  // Of its bags in the list.
    Index bad_ids;
    const Work* prepared;  // Null unless it may need scratch.
  };

  /// Bags [begin, end) of the list, which stand for as large a part of one slice.
  struct Task {
    Index slice;
    Index begin;
    Index end;
  };

  static constexpr float unit_weight = 1;

  // Tuned with benchmarks/compare.
  static constexpr Index prefetch_bytes = 16 << 10;        // In flight ahead of the row being added.
  static constexpr Index most_lookahead = 48;              // Rows, where they are narrow.
  static constexpr Index cached_tables_bytes = 512 << 10;  // Tables that stay in L2 gain nothing from prefetch.
  static constexpr Index least_slice = 256;                // Samples. Fewer would cut each feature's prefetching short.

  /// Sizes the outputs, writes their offsets, and makes the offsets of bags of one id.
  void prepare_unpooled() {
    Index most_values = 0;
    for (const LookupFeature& feature : plan_.features()) {
      const IdView& batch = batches_[feature.input];
      batch.check_key(feature.key);
      most_values = std::max(most_values, *batch.offsets(feature.key + 1) - *batch.offsets(feature.key));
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

  /// Checks where each feature's bags lie and fills in its job. Returns how many elements they read and write.
  Index plan_jobs() {
    Work* spare = call_.scratch.take<Work>(std::ssize(jobs_)).data();
    Index elements = 0;
    Index end = 0;
    for (Job* job = jobs_.data(); const LookupFeature& feature : plan_.features()) {
      const IdView& batch = batches_[feature.input];
      const Index* const offsets = batch.offsets(feature.key);
      const Index bags = batch.bag_count(feature.key);
      batch.check_inverse_indices(feature.key);
      expect_ends_within(offsets, bags, 0, batch.value_count());
      const Index ids = offsets[bags] - offsets[0];
      elements += (bags + ids) * feature.width;
      *job = Job{end += plan_.is_pooled() ? bags : ids, 0, nullptr};
      if (feature.width % floats_per_line != 0 || feature.bad_ids != BadIds::throw_error || needs_expanding(feature) ||
          call_.overlays != nullptr) {
        job->bad_ids = prepare(feature, *spare);
        job->prepared = spare++;
      }
      ++job;
    }
    return elements;
  }

  /// Whether its stored bags are pooled once, into scratch, and then copied to their samples.
  bool needs_expanding(const LookupFeature& feature) const {
    return plan_.is_pooled() && !batches_[feature.input].has_bags_in_order(feature.key);
  }

  /// Pads the table's last rows, repairs bad ids, follows any overlay and makes room for stored bags. Returns the
  /// number of bad ids.
  Index prepare(const LookupFeature& feature, Work& work) const {
    describe(feature, work);
    BagRun& run = work.run;
    const RowOverlay* const overlay = overlay_of(call_.overlays, tables_[feature.table]);
    if (overlay == nullptr) pad_last_rows(run.table, work.kernels.lanes, call_.scratch);
    if (needs_expanding(feature)) {
      run.out = call_.scratch.take<float>(checked_mul(run.bags, run.table.width)).data();
      run.out_stride = run.table.width;
      run.stream = false;
      work.is_in_scratch = true;
    }
    const bool is_lenient = feature.bad_ids != BadIds::throw_error;
    if (!is_lenient && overlay == nullptr) return 0;
    if (!never_fall(run.offsets, run.bags)) reject_lookup(plan_, batches_);
    const Index bad_ids = is_lenient ? repair_ids(run, feature.bad_ids, call_.scratch) : 0;
    if (overlay != nullptr) read_through_overlay(run, *overlay, call_.scratch);
    return bad_ids;
  }

  /// This and `part` avoid dividing, which would be 5% of a batch of one on Skylake. They fill `work` in
  /// place, since copying a struct whose fields were just written stalls the processor.
  void describe(const LookupFeature& feature, Work& work) const {
    const IdView& batch = batches_[feature.input];
    const Index width = feature.width;
    BagRun& run = work.run;
    run.table = {tables_[feature.table].data<const std::byte>(),
                 nullptr,
                 feature.rows,
                 feature.rows,
                 feature.row_bytes,
                 width,
                 feature.format};
    run.ids = batch.ids();
    run.weights = batch.is_weighted() ? batch.weights() : &unit_weight;
    run.weight_stride = batch.is_weighted() ? 1 : 0;
    run.offsets = batch.offsets(feature.key);
    run.bags = batch.bag_count(feature.key);
    run.mean = feature.reduction == Reduction::mean;
    if (feature.reduction == Reduction::none) {
      run.bags = run.offsets[run.bags] - run.offsets[0];
      run.ids += run.offsets[0];
      run.offsets = single_ids_;
    }

    const Index rows_in_flight = prefetch_bytes >> (std::bit_width(static_cast<std::size_t>(run.table.row_bytes)) - 1);
    run.lookahead = is_cached_ ? 0 : std::clamp<Index>(rows_in_flight, 2, most_lookahead);
    run.prefetch_into_l1 = prefetches_into_l1_;

    const TensorRef& output = call_.outputs[feature.output];
    const Index output_rows = *output.shape.begin();
    run.out = output.data<float>() + (output_rows > 0 ? feature.column : 0);
    run.out_stride = plan_.output_widths()[feature.output];
    run.stream = output_rows * run.out_stride * Index{sizeof(float)} >= streamed_output_bytes && width >= 32 &&
                 (width | feature.column | run.out_stride) % floats_per_line == 0;
    run.prefetch_stop = 0;
    run.is_one_hot = false;
    work.kernels = select_pool_kernels(set_, feature.format, width, batch.is_weighted());
    work.is_in_scratch = false;
  }

  void pool(const Task& task) const {
    if (task.begin == task.end) return;
    Index job = std::ranges::upper_bound(jobs_, task.begin, {}, &Job::end) - jobs_.begin();
    std::array<Work, 2> works{};
    Work* work = &works.front();
    Work* next = &works.back();
    part(job, task, *work);
    prefetch_first_rows(work->run);
    for (; jobs_[job].end < task.end; ++job) {
      part(job + 1, task, *next);
      // A feature early, so that they have time to arrive, unless that feature's own prefetching would evict them.
      const bool is_long = work->run.prefetch_stop > work->run.offsets[0];
      if (!is_long) prefetch_first_rows(next->run);
      if (!pool_run(work->kernels, work->run)) reject_lookup(plan_, batches_);
      if (is_long) prefetch_first_rows(next->run);
      std::swap(work, next);
    }
    if (!pool_run(work->kernels, work->run)) reject_lookup(plan_, batches_);
    finish_streaming();
  }

  /// A task's share of one job.
  void part(Index number, const Task& task, Work& work) const {
    const Job& job = jobs_[number];
    if (job.prepared != nullptr) {
      work = *job.prepared;
    } else {
      describe(plan_.features()[number], work);
    }
    BagRun& run = work.run;
    const Index* const offsets = run.offsets;
    const Index bags = run.bags;
    const auto bag_at = [&](Index place) {
      const Index bag = task.slice * bags + place - (job.end - bags);
      return slices_ > 1 ? bag / slices_ : bag;
    };
    const Index skipped = bag_at(std::max(task.begin, job.end - bags));
    run.offsets += skipped;
    run.out += skipped * run.out_stride;
    run.bags = bag_at(std::min(task.end, job.end)) - skipped;
    expect_ends_within(run.offsets, run.bags, offsets[0], offsets[bags]);
    run.is_one_hot = run.table.padded_rest == nullptr && is_one_hot(run.offsets, run.bags);
    run.prefetch_stop = run.lookahead > 0 ? run.offsets[run.bags] - run.lookahead : 0;
  }

  void expand() const {
    const Index grain = grain_for(plan_.tables().output_layout().total_width());
    cpu_.parallel_for(call_.outputs[0].shape[0], grain, [&](Index begin, Index end, int /*worker*/) {
      for (const Job* job = jobs_.data(); const LookupFeature& feature : plan_.features()) {
        const Work* const work = job++->prepared;
        if (work == nullptr || !work->is_in_scratch) continue;
        const BagRun& run = work->run;
        const Index stride = plan_.output_widths()[feature.output];
        float* const out = call_.outputs[feature.output].data<float>() + feature.column;
        for (Index sample = begin; sample < end; ++sample) {
          const Index bag = batches_[feature.input].bag_of(feature.key, sample);
          std::copy_n(run.out + bag * run.out_stride, run.table.width, out + sample * stride);
        }
      }
    });
  }

  /// Only counters are written to, among a kernel's operands.
  void count_bad_ids() const {
    for (const Job* job = jobs_.data(); const LookupFeature& feature : plan_.features()) {
      const Index count = job++->bad_ids;
      if (count == 0 || feature.is_repeat) continue;
      const TensorRef& counter = tables_[plan_.tables().counter_of(feature.table)];
      __atomic_fetch_add(counter.data<Index>(), count, __ATOMIC_RELAXED);
    }
  }

  void expect_ends_within(const Index* offsets, Index bags, Index least, Index most) const {
    if (offsets[0] < least || offsets[0] > offsets[bags] || offsets[bags] > most) reject_lookup(plan_, batches_);
  }

  const LookupPlan& plan_;
  const Cpu& cpu_;
  const KernelCall& call_;
  std::span<const IdView> batches_;
  std::span<Job> jobs_;
  std::span<const TensorRef> tables_ = call_.operands.subspan(plan_.table_operand(0));
  InstructionSet set_ = cpu_.instruction_set();
  bool is_cached_ = plan_.tables().bytes() <= cached_tables_bytes;
  bool prefetches_into_l1_ = prefers_prefetch_into_l1();
  const Index* single_ids_ = nullptr;
  Index slices_ = 1;
};

JAGREC_INLINE void kernel(const LookupPlan& op, const Cpu& cpu, const KernelCall& call) {
  LookupCall(op, cpu, call).run();
}

}  // namespace jagrec::detail
