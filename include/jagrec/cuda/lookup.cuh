#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <vector>

#include "jagrec/cuda/pooling.cuh"
#include "jagrec/ops/lookup.hpp"

namespace jagrec::detail {
namespace device {

inline Table table_of(const LookupPlan& plan, const KernelCall& call, const LookupFeature& feature) {
  const EmbeddingBagConfig& table = plan.tables()[feature.table];
  return table_of(call.operands[plan.table_operand(feature.table)].address, table.num_embeddings, table.embedding_dim,
                  table.data_type);
}

/// Sizes the outputs of one input's unpooled features, and writes their offsets. It waits.
inline void allocate_unpooled(const LookupPlan& plan, const Cuda& cuda, const KernelCall& call, Index input,
                              const Batch& batch) {
  Range* const on_device = call.scratch.take<Range>(2 * batch.key_count, cuda);
  for_each(cuda, batch.key_count, [=] __device__(Index key) {
    on_device[2 * key] = batch.bags_of(key);
    on_device[2 * key + 1] = batch.values_of_key(key);
  });
  const std::vector<Range> ranges = download(cuda, on_device, 2 * batch.key_count);
  for (const LookupFeature& feature : plan.features()) {
    if (feature.input != input) continue;
    const Range bags = ranges[2 * feature.key];
    call.allocate(feature.output, {ranges[2 * feature.key + 1].size(), plan.output_widths()[feature.output]});
    auto* const restarted =
        call.allocate(std::ssize(plan.features()) + feature.output, {bags.size() + 1}).data<Index>();
    const Index* const offsets = batch.offsets + bags.begin;
    for_each(cuda, bags.size() + 1, [=] __device__(Index bag) { restarted[bag] = offsets[bag] - offsets[0]; });
  }
}

/// Its blocks are yet to be placed in a launch.
inline PoolJob job_of(const LookupPlan& plan, const KernelCall& call, Index number, int bags_per_group) {
  const LookupFeature& feature = plan.features()[number];
  const TensorRef& output = call.outputs[feature.output];
  const Table table = table_of(plan, call, feature);
  const int lanes = lanes_for(divide_up(table.width, PoolKernel::for_table(table).numbers_per_piece));
  float* const out = output.data<float>() + (output.shape[0] > 0 ? feature.column : 0);
  const bool has_int32_ids =
      call.operands[feature.input * JaggedSlot::count + JaggedSlot::values].dtype != DType::int64;
  const bool counts = feature.bad_ids != BadIds::throw_error && !feature.is_repeat;
  return {.start = 0,
          .blocks = std::max<Index>(blocks_for(divide_up(output.shape[0], bags_per_group) * lanes), 1),
          .table = table,
          .id_bound = has_int32_ids ? std::min(table.rows, Index{1} << 31) : table.rows,
          .out = out,
          .out_stride = output.shape[1],
          .bad_id_count = counts
                              ? call.operands[plan.table_operand(plan.tables().counter_of(feature.table))].data<Word>()
                              : nullptr,
          .key = static_cast<int>(feature.key),
          .table_number = static_cast<int>(feature.table),
          .feature_number = static_cast<int>(number),
          .lane_bits = static_cast<std::uint8_t>(std::countr_zero(static_cast<unsigned>(lanes))),
          .is_out_aligned = is_aligned(out) && output.shape[1] % 4 == 0,
          .reduction = feature.reduction,
          .bad_ids = feature.bad_ids};
}

struct KernelJobs {
  PoolKernel kernel;
  std::vector<PoolJob> jobs{};
  Index blocks = 0;
};

inline std::vector<KernelJobs> jobs_by_kernel(const LookupPlan& plan, const KernelCall& call, Index input,
                                              int bags_per_group) {
  std::vector<KernelJobs> kernels;
  for (Index number = 0; number < std::ssize(plan.features()); ++number) {
    if (plan.features()[number].input != input) continue;
    PoolJob job = job_of(plan, call, number, bags_per_group);
    const PoolKernel kernel = PoolKernel::for_table(job.table);
    const auto known = std::ranges::find(kernels, kernel, &KernelJobs::kernel);
    KernelJobs& own = known != kernels.end() ? *known : kernels.emplace_back(KernelJobs{kernel});
    job.start = own.blocks;
    own.blocks += job.blocks;
    own.jobs.push_back(job);
  }
  return kernels;
}

/// Only the device knows how many ids a key has, so the one with the most jobs may have them all. A batch with
/// no more ids than a group can sum is spared the list, and its launch.
inline PartList part_list_for(const Cuda& cuda, Scratch& scratch, const Batch& batch,
                              const std::vector<PoolJob>& jobs) {
  std::vector<Index> jobs_of_key(batch.key_count);
  Index widest = 0;
  for (const PoolJob& job : jobs) {
    ++jobs_of_key[job.key];
    widest = std::max(widest, job.table.width);
  }
  const Index ids = batch.value_count > longest_short ? std::ranges::max(jobs_of_key) * batch.value_count : 0;
  return make_part_list(cuda, scratch, ids, widest);
}

inline const Word* find_first_samples(const Cuda& cuda, Scratch& scratch, const Batch& batch) {
  Word* const first_samples = scratch.take<Word>(batch.bag_count + 1, cuda);
  fill_ones(cuda, first_samples, batch.bag_count + 1);
  for_each(cuda, batch.key_count * batch.samples, [=] __device__(Index i) {
    const Index sample = i % batch.samples;
    atomicMin(first_samples + batch.bag_of(i / batch.samples, sample), static_cast<Word>(sample));
  });
  return first_samples;
}

/// Gives each sample the row that its bag's first sample has.
inline void copy_shared_rows(const Cuda& cuda, const PoolLaunch& pooled) {
  const Index samples = pooled.batch.samples;
  for_each(cuda, pooled.jobs.size * samples * warp_threads, [=] __device__(Index thread) {
    const PoolJob& job = pooled.jobs[thread / warp_threads / samples];
    const Index sample = thread / warp_threads % samples;
    const auto first = static_cast<Index>(pooled.first_samples[pooled.batch.bag_of(job.key, sample)]);
    for (Index column = thread % warp_threads; first != sample && column < job.table.width; column += warp_threads) {
      job.out[sample * job.out_stride + column] = job.out[first * job.out_stride + column];
    }
  });
}

/// All the features of one input.
inline void look_up(const LookupPlan& plan, const Cuda& cuda, const KernelCall& call, Index input,
                    const FaultReporter& faults) {
  const auto slots = call.operands.subspan(input * JaggedSlot::count);
  const Index keys = plan.inputs()[input].keys.size();
  // The kernel checks the offsets that it reads, which is all that a fixed batch has to check.
  const Batch batch = plan.is_pooled() && !slots[JaggedSlot::strides].present()
                          ? view_of(slots, keys)
                          : read_batch(cuda, call.scratch, plan.module(), slots, keys,
                                       plan.is_pooled() ? Needs::bag_for_each_sample : Needs::nothing);
  if (std::max(batch.value_count, batch.bag_count) > INT32_MAX) {
    fail(plan.module(), "expected fewer than 2^31 ids and bags on a GPU, got ", batch.value_count, " and ",
         batch.bag_count);
  }
  if (!plan.is_pooled()) allocate_unpooled(plan, cuda, call, input, batch);

  const bool shares_rows = plan.is_pooled() && slots[JaggedSlot::inverse].present();
  const Word* const first_samples = shares_rows ? find_first_samples(cuda, call.scratch, batch) : nullptr;
  const int bags_per_group = !plan.is_pooled() || batch.value_count == batch.bag_count ? rows_in_flight : 1;
  for (const auto& [kernel, jobs, blocks] : jobs_by_kernel(plan, call, input, bags_per_group)) {
    const PoolLaunch work{.batch = batch,
                          .jobs = upload(cuda, call.scratch, jobs),
                          .bags_per_group = bags_per_group,
                          .is_pooled = plan.is_pooled(),
                          .first_samples = first_samples,
                          .long_bags = plan.is_pooled() ? part_list_for(cuda, call.scratch, batch, jobs) : PartList{},
                          .faults = faults};
    launch(cuda, kernel.function, blocks, work);
    launch(cuda, kernel.for_long_bags, std::min(work.long_bags.part_count, most_blocks_for_parts), work);
    if (shares_rows) copy_shared_rows(cuda, work);
  }
}

}  // namespace device

inline void kernel(const LookupPlan& op, const Cuda& cuda, const KernelCall& call) {
  device::Word ticket = 0;
  for (Index input = 0; input < std::ssize(op.inputs()); ++input) {
    device::FaultReporter faults =
        device::fault_reporter(cuda, op.module(), op.inputs()[input].keys, op.tables().names());
    // The launches are one call, so the first bad id of any is the one reported.
    faults.ticket = ticket = input == 0 ? faults.ticket : ticket;
    if (op.inputs()[input].table_count > 0) device::look_up(op, cuda, call, input, faults);
  }
}

}  // namespace jagrec::detail
