#pragma once

#include <algorithm>
#include <memory>
#include <span>
#include <utility>

#include "jagrec/cpu/jagged_view.hpp"
#include "jagrec/cpu/pooling/pooler.hpp"
#include "jagrec/ops/lookup.hpp"

namespace jagrec::detail {

/// The batches among a lookup's operands. Other keys than its own are not read, so many lookups may share a batch.
inline std::span<const JaggedView> batches_of(const LookupPlan& plan, const KernelCall& call) {
  const std::span<JaggedView> batches = call.scratch.take<JaggedView>(std::ssize(plan.inputs()));
  for (Index i = 0; i < std::ssize(batches); ++i) {
    std::construct_at(&batches[i], plan.module(), call.operands.subspan(i * JaggedSlot::count),
                      plan.inputs()[i].keys.size(), call.scratch);
    if (plan.is_pooled() && plan.inputs()[i].table_count > 0) batches[i].expect_rectangular();
  }
  return batches;
}

/// Throws for the first bad offset or id of a lookup. Kernels only notice that there is one, so that the message costs
/// nothing until then and does not depend on which thread noticed.
[[noreturn, gnu::cold]] inline void reject_lookup(const LookupPlan& plan, std::span<const JaggedView> batches) {
  for (const JaggedView& batch : batches) batch.check();
  for (const LookupFeature& feature : plan.features()) {
    const JaggedView& batch = batches[feature.input];
    const EmbeddingBagConfig& table = plan.tables()[feature.table];
    const Integers offsets = batch.offsets(feature.key);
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

/// One call of a lookup. A task takes a share of the bags of some features, one feature after another, which keeps a
/// table's hot rows in cache. Nothing is done for a feature before its task comes to it, unless the batch is
/// deduplicated or the lookup unpooled. To an unpooled lookup, each id is a bag.
class LookupCall {
 public:
  LookupCall(const LookupPlan& plan, const Cpu& cpu, const KernelCall& call)
      : plan_(plan), cpu_(cpu), call_(call), batches_(batches_of(plan, call)) {}

  void run() {
    if (plan_.features().empty()) return;
    const bool is_deduplicated = std::ranges::any_of(batches_, &JaggedView::is_deduplicated);
    if (!plan_.is_pooled()) prepare_unpooled();
    if (plan_.is_pooled() && is_deduplicated) make_room_for_stored_bags();
    bad_id_counts_ = call_.scratch.take<Index>(plan_.counts_bad_ids() ? std::ssize(plan_.features()) : 0);
    std::ranges::fill(bad_id_counts_, 0);
    poolers_ = call_.scratch.take<Pooler>(cpu_.threads()).data();
    spares_ = call_.scratch.take<std::byte>(cpu_.threads() * Pooler::spare_bytes(plan_.order().widest())).data();

    const std::span<const PrefetchSetting> settings = prefetch_settings(plan_.tables().bytes());
    const Index rows = estimate_rows();
    features_ahead_ = 2 + rows_per_list * std::ssize(plan_.features()) / (rows + 1);
    plan_.tuner_for(rows).run(static_cast<int>(settings.size()), rows, [&](int setting) {
      setting_ = settings[setting];
      pool_all(rows);
    });
    if (!stored_bags_.empty()) expand();
    count_bad_ids();
  }

 private:
  using Member = FeatureOrder::Member;

  /// Share `share` of `shares` of the bags of the members [begin, end) of the plan's FeatureOrder.
  struct Task {
    Index begin;
    Index end;
    Index share;
    Index shares;
  };

  /// Sizes the outputs, and writes their offsets.
  void prepare_unpooled() const {
    for (const LookupFeature& feature : plan_.features()) batches_[feature.input].check_key(feature.key);
    for (const LookupFeature& feature : plan_.features()) {
      const Integers offsets = batches_[feature.input].offsets(feature.key);
      const Index bags = batches_[feature.input].bag_count(feature.key);
      call_.allocate(feature.output, {offsets[bags] - offsets[0], plan_.output_widths()[feature.output]});
      const TensorRef& restarted = call_.allocate(std::ssize(plan_.features()) + feature.output, {bags + 1});
      copy_shifted(offsets, bags + 1, -offsets[0], restarted.data<Index>());
    }
  }

  /// Bags that samples share are pooled once, into scratch, and then copied to those samples.
  void make_room_for_stored_bags() {
    stored_bags_ = call_.scratch.take<float*>(std::ssize(plan_.features()));
    for (float** room = stored_bags_.data(); const LookupFeature& feature : plan_.features()) {
      const JaggedView& batch = batches_[feature.input];
      batch.check_inverse_indices(feature.key);
      *room++ = batch.has_bags_in_order(feature.key)
                    ? nullptr
                    : call_.scratch.take<float>(checked_mul(batch.bag_count(feature.key), feature.width)).data();
    }
  }

  /// How many rows are read and written, as if every key had as many.
  Index estimate_rows() const {
    Index rows = 0;
    Index keys = 0;
    for (const JaggedView& batch : batches_) {
      rows += batch.value_count() + batch.bag_count();
      keys += batch.key_count();
    }
    double share = static_cast<double>(plan_.features().size()) / static_cast<double>(keys);
    if (call_.tile != nullptr) share *= static_cast<double>(call_.tile->count) / static_cast<double>(call_.tile->all);
    return static_cast<Index>(static_cast<double>(rows) * share);
  }

  /// A large batch is first cut into a slice of samples for each thread. Those are even whichever features have long
  /// bags, and threads do not write side by side in the output's rows. A small one is evened out by having many tasks.
  void pool_all(Index rows) const {
    constexpr Index least_slice = 256;  // Samples. Fewer would cut each feature's prefetching short.
    const Index features = std::ssize(plan_.features());
    const int threads = cpu_.threads();
    const Index slices = call_.outputs[0].shape[0] >= least_slice * threads ? threads : 1;
    const Index most_tasks = rows / std::max<Index>(grain_for(plan_.order().mean_cost()), 1);
    // Prefetching starts afresh in each task, so a slice has no more than it needs.
    const Index per_thread = slices > 1 ? std::clamp<Index>(most_tasks / 32 / threads, 4, 32) : 32;
    const Index tasks = std::min(most_tasks, per_thread * threads);
    if (threads == 1 || tasks < 2) return pool({0, features, 0, 1}, 0);
    const Index per_slice = (tasks + slices - 1) / slices;
    const Index groups = std::min(per_slice, features);
    const Index shares = per_slice / groups;
    cpu_.parallel_for(slices * groups * shares, 1, [&](Index task, Index /*end*/, int worker) {
      const Index group = task / shares % groups;
      const Index share = task / shares / groups * shares + task % shares;
      pool({plan_.order().start_of_part(group, groups), plan_.order().start_of_part(group + 1, groups), share,
            slices * shares},
           worker);
    });
  }

  void pool(const Task& task, int worker) const {
    Pooler& pooler = poolers_[worker];
    pooler.start(spares_ + worker * Pooler::spare_bytes(plan_.order().widest()), plan_.order().widest());
    for (Index begin = task.begin; const FeatureOrder::Kind& kind : plan_.order().kinds()) {
      const Index end = std::min(kind.end, task.end);
      if (begin < end) pool_kind(kind, plan_.order().members().subspan(begin, end - begin), task, pooler);
      begin = std::max(begin, end);
    }
    pooler.finish();
  }

  void pool_kind(const FeatureOrder::Kind& of_members, std::span<const Member> members, const Task& task,
                 Pooler& pooler) const {
    constexpr Index least_in_place = 64;  // Ids.
    const LookupFeature& first = of_members.first;
    const JaggedView& batch = batches_[first.input];
    const bool streams = of_members.is_in_whole_lines && first.width >= 32 && stored_bags_.empty() &&
                         call_.outputs[first.output].bytes() >= streamed_output_bytes;
    const BagKind kind{first.format,    first.width,
                       first.row_bytes, first.reduction == Reduction::mean,
                       streams,         setting_.for_rows_of(first.row_bytes)};
    const PoolKernels kernels =
        select_pool_kernels(cpu_.instruction_set(), kind.format, kind.width, batch.is_weighted());
    const bool may_pool_in_place = kernels.pool_in_place != nullptr && plan_.tables().bytes() <= cached_tables_bytes;
    const Index last_rows = count_last_rows(first, kernels.lanes);
    pooler.set_kind(kind, kernels, batch.is_weighted());

    FeatureBags bags{};
    bags.ids = batch.ids();
    bags.weights = batch.weights();
    for (Index i = 0, later = 0; i < std::ssize(members); ++i) {
      for (; later < std::min(i + features_ahead_, std::ssize(members)); ++later) prefetch_ids(batch, members[later]);
      const Member& member = members[i];
      describe(batch, member, first.width, task, bags);
      bags.rows_in_place = std::max<Index>(member.rows - last_rows, 0);
      const IdRules rules{member.bad_ids, bad_id_counts_.empty() ? nullptr : &bad_id_counts_[member.number],
                          overlay_of(call_.overlays, tables_[member.table])};
      if (may_pool_in_place && rules.overlay == nullptr && bags.end - bags.begin >= least_in_place)
        bags.skip(kernels.pool_in_place(kind, bags));
      if (!pooler.add(bags, rules)) reject_lookup(plan_, batches_);
    }
  }

  /// Features are not taken in the batch's order, so the processor cannot foresee their first ids.
  [[gnu::always_inline]] void prefetch_ids(const JaggedView& batch, const Member& member) const {
    const Integers offsets = batch.offsets(member.key) + first_row_;
    const Index begin = within(offsets[0], 0, batch.value_count());
    const Index end =
        within(offsets[count_bags(batch, member)], begin, std::min(begin + rows_per_list, batch.value_count()));
    const std::uintptr_t first = (batch.ids() + begin).address();
    prefetch_range(first, static_cast<Index>((batch.ids() + end).address() - first), true);
    __builtin_prefetch(static_cast<const void*>(&tables_[member.table].address));
  }

  Index count_bags(const JaggedView& batch, const Member& member) const {
    return call_.tile != nullptr ? call_.tile->count : batch.bag_count(member.key);
  }

  /// Those for which vectors of `lanes` would run past the end of the table.
  static Index count_last_rows(const LookupFeature& feature, Index lanes) {
    const Index overrun =
        number_bytes(feature.format, feature.width + (-feature.width & (lanes - 1))) - feature.row_bytes;
    return overrun > 0 ? (overrun + feature.row_bytes - 1) / feature.row_bytes : 0;
  }

  /// Fills in a task's share of one feature, and checks where that lies. Copying a struct whose fields were just
  /// written would stall the processor.
  [[gnu::always_inline]] void describe(const JaggedView& batch, const Member& member, Index width, const Task& task,
                                       FeatureBags& bags) const {
    const Integers offsets = batch.offsets(member.key) + first_row_;
    Index count = count_bags(batch, member);
    bags.table = reinterpret_cast<std::uintptr_t>(tables_[member.table].address);
    bags.rows = member.rows;
    bags.offsets = plan_.is_pooled() ? offsets : Integers();
    bags.begin = offsets[0];
    bags.end = offsets[count];
    expect_within(bags, 0, batch.value_count());
    if (!plan_.is_pooled()) count = bags.end - bags.begin;
    if (float* const stored = stored_bags_.empty() ? nullptr : stored_bags_[member.number]) {
      bags.out = {stored, width, count};
    } else {
      bags.out = {call_.outputs[member.output].data<float>() + (count > 0 ? member.column : 0),
                  plan_.output_widths()[member.output], count};
    }
    if (task.shares == 1) return;

    const Index least = bags.begin;
    const Index most = bags.end;
    const Index first = count * task.share / task.shares;
    bags.skip(first);
    bags.out.count = count * (task.share + 1) / task.shares - first;
    bags.end = bags.end_of(bags.out.count - 1);
    expect_within(bags, least, most);
  }

  [[gnu::always_inline]] void expect_within(const FeatureBags& bags, Index least, Index most) const {
    if (bags.begin < least || bags.begin > bags.end || bags.end > most) reject_lookup(plan_, batches_);
  }

  void expand() const {
    const Index grain = grain_for(plan_.tables().output_layout().total_width());
    cpu_.parallel_for(call_.outputs[0].shape[0], grain, [&](Index begin, Index end, int /*worker*/) {
      for (float* const* next = stored_bags_.data(); const LookupFeature& feature : plan_.features()) {
        const float* const stored = *next++;
        if (stored == nullptr) continue;
        const Index stride = plan_.output_widths()[feature.output];
        float* const out = call_.outputs[feature.output].data<float>() + feature.column;
        for (Index sample = begin; sample < end; ++sample) {
          const Index bag = batches_[feature.input].bag_of(feature.key, sample);
          std::copy_n(stored + bag * feature.width, feature.width, out + sample * stride);
        }
      }
    });
  }

  /// Only counters are written to, among a kernel's operands.
  void count_bad_ids() const {
    for (Index i = 0; i < std::ssize(bad_id_counts_); ++i) {
      const LookupFeature& feature = plan_.features()[i];
      if (bad_id_counts_[i] == 0 || feature.is_repeat) continue;
      const TensorRef& counter = tables_[plan_.tables().counter_of(feature.table)];
      __atomic_fetch_add(counter.data<Index>(), bad_id_counts_[i], __ATOMIC_RELAXED);
    }
  }

  const LookupPlan& plan_;
  const Cpu& cpu_;
  const KernelCall& call_;
  std::span<const JaggedView> batches_;
  std::span<const TensorRef> tables_ = call_.operands.subspan(plan_.table_operand(0));
  Index first_row_ = call_.tile != nullptr ? call_.tile->first : 0;
  PrefetchSetting setting_{};
  Index features_ahead_ = 0;
  // For each feature, or for none.
  std::span<float*> stored_bags_;
  std::span<Index> bad_id_counts_;
  // For each thread.
  Pooler* poolers_ = nullptr;
  std::byte* spares_ = nullptr;
};

JAGREC_INLINE void kernel(const LookupPlan& op, const Cpu& cpu, const KernelCall& call) {
  LookupCall(op, cpu, call).run();
}

}  // namespace jagrec::detail
