#pragma once

#include <string_view>

#include "jagrec/cuda/jagged.cuh"
#include "jagrec/cuda/primitives.cuh"
#include "jagrec/cuda/run_writer.cuh"
#include "jagrec/ops/bags.hpp"

namespace jagrec::detail {

inline void check_counts(const Cuda& cuda, std::string_view operation, const Index* counts, const BagRanges& bags) {
  const device::FaultReporter faults = device::fault_reporter(cuda, operation);
  device::for_each(cuda, bags.count, [=] __device__(Index bag) {
    const Index length = bags[bag].size();
    if (!is_row(counts[bag], length + 1)) faults.report(bag, device::Fault::count, counts[bag], bag, length);
  });
}

namespace device {

inline void rearrange(const SplitBags& op, RunWriter& out) {
  const Batch batch = out.read_input(1);
  const auto* const counts = out.call().operands[JaggedSlot::count].data<const Index>();
  check_counts(out.cuda(), op.name, counts, {batch.offsets, batch.bag_count, batch.value_count});
  const bool takes_rest = op.takes_rest;
  const Runs runs = out.take_runs(batch.bag_count);
  for_each(out.cuda(), runs.count, [=] __device__(Index bag) {
    const Range all = batch.values_of(bag);
    const Index cut = all.begin + within(counts[bag], 0, all.size());
    runs.set(bag, takes_rest ? Range{cut, all.end} : Range{all.begin, cut});
  });
  out.write(runs, {runs.count});
}

inline void rearrange(const ConcatBags& /*op*/, RunWriter& out) {
  const Index inputs = out.input_count();
  for (Index input = 0; input < inputs; ++input) out.read_input(1);
  const List<Source> sources = upload(out.cuda(), out.scratch(), out.sources());
  const Index bags = out.sources().front().batch.bag_count;
  const Runs runs = out.take_runs(bags * inputs);
  Index* const first_runs = out.scratch().take<Index>(bags + 1, out.cuda());
  for_each(out.cuda(), runs.count + 1, [=] __device__(Index run) {
    if (run % inputs == 0) first_runs[run / inputs] = run;
    const Source& source = sources[run % inputs];
    if (run < runs.count) runs.set(run, source.batch.values_of(run / inputs), source.start);
  });
  out.write(runs, {bags, first_runs, out.source_values()});
}

}  // namespace device

inline void kernel(const SameBags& op, const Cuda& cuda, const KernelCall& call) {
  const auto* const first = call.operands[0].data<const Index>();
  const auto* const second = call.operands[1].data<const Index>();
  auto* const copy = call.outputs[0].data<Index>();
  const device::FaultReporter faults = device::fault_reporter(cuda, op.name);
  device::for_each(cuda, call.outputs[0].shape[0], [=] __device__(Index i) {
    if (first[i] != second[i]) faults.report(i, device::Fault::other_bags, first[i], second[i], i);
    copy[i] = first[i];
  });
}

}  // namespace jagrec::detail
