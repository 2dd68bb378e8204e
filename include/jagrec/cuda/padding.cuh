#pragma once

#include <array>
#include <cstdint>
#include <string_view>

#include "jagrec/cuda/batch.cuh"
#include "jagrec/ops/padding.hpp"

namespace jagrec::detail {
namespace device {

/// The bags of `value_count` values, of which only the offsets are read.
inline Batch read_offsets(const Cuda& cuda, Scratch& scratch, std::string_view operation, const TensorRef& offsets,
                          Index value_count) {
  std::array<TensorRef, JaggedSlot::count> slots{};
  slots[JaggedSlot::values].shape = {value_count};
  slots[JaggedSlot::offsets] = offsets;
  return read_batch(cuda, scratch, operation, slots, 1);
}

/// It waits.
inline Index longest_bag(const Cuda& cuda, Scratch& scratch, const Batch& batch) {
  Word* const longest = scratch.take<Word>(1, cuda);
  cuda.fill_zero(longest, sizeof(Word));
  for_each(cuda, batch.bag_count,
           [=] __device__(Index bag) { atomicMax(longest, static_cast<Word>(batch.values_of(bag).size())); });
  return static_cast<Index>(download(cuda, longest, 1).front());
}

}  // namespace device

inline void kernel(const PadBags& op, const Cuda& cuda, const KernelCall& call) {
  const TensorRef& values = call.operands[0];
  const device::Batch batch = device::read_offsets(cuda, call.scratch, op.name, call.operands[1], values.shape[0]);
  if (const Shape& shape = call.outputs[0].shape; shape[1] == dynamic) {
    call.allocate(0, shape.with_size(1, device::longest_bag(cuda, call.scratch, batch)));
  }
  const void* const from = values.address;
  void* const to = call.outputs[0].address;
  const Index bytes = size_of(values.dtype);
  const Index width = values.shape.numel(1);
  const Index row = call.outputs[0].shape.numel(1);
  const std::uint64_t padding = op.padding;
  device::for_each(cuda, call.outputs[0].shape.numel(), [=] __device__(Index i) {
    const device::Range bag = batch.values_of(i / row);
    const Index at = bag.begin * width + i % row;
    store_bits(to, i, bytes, at < bag.end * width ? load_bits(from, at, bytes) : padding);
  });
}

inline void kernel(const UnpadBags& op, const Cuda& cuda, const KernelCall& call) {
  const TensorRef& dense = call.operands[0];
  const TensorRef& offsets = call.operands[1];
  const Index total = device::download(cuda, offsets.data<const Index>() + dense.shape[0], 1).front();
  const device::Batch batch = device::read_offsets(cuda, call.scratch, op.name, offsets, std::max<Index>(total, 0));
  const Index length = dense.shape[1];
  const device::FaultReporter faults = device::fault_reporter(cuda, op.name);
  device::for_each(cuda, op.extends ? 0 : batch.bag_count, [=] __device__(Index bag) {
    const Index count = batch.values_of(bag).size();
    if (count > length) faults.report(bag, device::Fault::unpadded_length, count, bag, length);
  });
  cuda.synchronize();  // A bad total must not size the output.

  const TensorRef& values = call.allocate(0, call.outputs[0].shape.with_size(0, total));
  const void* const from = dense.address;
  void* const to = values.address;
  const Index bytes = size_of(values.dtype);
  const Index width = values.shape.numel(1);
  device::for_each(cuda, values.shape.numel(), [=] __device__(Index i) {
    const Index bag = batch.bag_of_value(i / width);
    const Index at = i - batch.values_of(bag).begin * width;
    const bool is_inside = is_row(at, length * width);
    store_bits(to, i, bytes, is_inside ? load_bits(from, bag * length * width + at, bytes) : 0);
  });
}

}  // namespace jagrec::detail
