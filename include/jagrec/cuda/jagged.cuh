#pragma once

#include <cstdint>
#include <span>
#include <string_view>

#include "jagrec/cuda/batch.cuh"
#include "jagrec/cuda/scan.cuh"

namespace jagrec::detail {

/// Checks the contents of a batch where it enters the library. It does not wait.
inline void check_jagged(const Cuda& cuda, std::string_view operation, std::span<const TensorRef> slots,
                         Index key_count, bool /*offsets_checked*/) {
  device::check_batch(cuda, device::fault_reporter(cuda, operation), slots, key_count);
}

inline void kernel(const LengthsToOffsets& op, const Cuda& cuda, const KernelCall& call) {
  const Index bags = call.operands[0].shape[0];
  const auto* const lengths = call.operands[0].data<const Index>();
  auto* const offsets = call.outputs[0].data<Index>();
  cuda.copy_rows(offsets, lengths, 1, call.operands[0].bytes(), 0);
  device::lengths_to_offsets(cuda, call.scratch, offsets, bags);
  const device::FaultReporter faults = device::fault_reporter(cuda, op.name);
  device::for_each(cuda, bags, [=] __device__(Index bag) {
    if (lengths[bag] < 0 || offsets[bag + 1] < 0) faults.report(bag, device::Fault::length, lengths[bag], bag);
  });
}

inline void kernel(const OffsetsToLengths& /*op*/, const Cuda& cuda, const KernelCall& call) {
  // Unsigned, so that offsets from a corrupt graph wrap instead of overflowing.
  const auto* const offsets = call.operands[0].data<const std::uint64_t>();
  auto* const lengths = call.outputs[0].data<std::uint64_t>();
  device::for_each(cuda, call.outputs[0].shape[0],
                   [=] __device__(Index bag) { lengths[bag] = offsets[bag + 1] - offsets[bag]; });
}

inline void kernel(const OneBagOffsets& /*op*/, const Cuda& cuda, const KernelCall& call) {
  const Index values = call.operands[0].shape[0];
  auto* const offsets = call.outputs[0].data<Index>();
  device::for_each(cuda, 2, [=] __device__(Index i) { offsets[i] = i * values; });
}

}  // namespace jagrec::detail
