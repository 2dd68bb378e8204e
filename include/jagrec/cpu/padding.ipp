#pragma once

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <span>

#include "jagrec/cpu/jagged_view.hpp"
#include "jagrec/ops/padding.hpp"

namespace jagrec::detail {

inline std::span<const Index> offsets_in(const TensorRef& offsets) {
  return {offsets.data<const Index>(), static_cast<std::size_t>(offsets.shape[0])};
}

JAGREC_INLINE void kernel(const PadBags& op, const Cpu& cpu, const KernelCall& call) {
  const TensorRef& values = call.operands[0];
  const std::span<const Index> offsets = offsets_in(call.operands[1]);
  check_offsets(op.name, call.operands[1], values.shape[0]);
  const Index bags = std::ssize(offsets) - 1;
  if (const Shape& shape = call.outputs[0].shape; shape[1] == dynamic) {
    Index longest = 0;
    for (Index bag = 0; bag < bags; ++bag) longest = std::max(longest, offsets[bag + 1] - offsets[bag]);
    call.allocate(0, shape.with_size(1, longest));
  }

  const TensorRef& dense = call.outputs[0];
  if (dense.bytes() == 0) return;
  const Index element = size_of(values.dtype);
  const Index value_bytes = values.shape.numel(1) * element;
  const Index length = dense.shape[1];
  // Each bag copies its padding from a row of nothing else.
  const std::span<std::byte> padding = call.scratch.take<std::byte>(length * value_bytes);
  for (Index at = 0; at < std::ssize(padding); at += element) std::memcpy(&padding[at], &op.padding, element);
  cpu.parallel_for(bags, grain_for(dense.shape.numel(1)), [&](Index begin, Index end, int /*worker*/) {
    for (Index bag = begin; bag < end; ++bag) {
      const Index bytes = std::min(offsets[bag + 1] - offsets[bag], length) * value_bytes;
      std::byte* const row = dense.data<std::byte>() + bag * std::ssize(padding);
      std::copy_n(values.data<const std::byte>() + offsets[bag] * value_bytes, bytes, row);
      std::copy(padding.begin() + bytes, padding.end(), row + bytes);
    }
  });
}

JAGREC_INLINE void kernel(const UnpadBags& op, const Cpu& cpu, const KernelCall& call) {
  const TensorRef& dense = call.operands[0];
  const std::span<const Index> offsets = offsets_in(call.operands[1]);
  check_offsets(op.name, call.operands[1], offsets.back());
  const Index length = dense.shape[1];
  for (Index bag = 0; !op.extends && bag < dense.shape[0]; ++bag) {
    if (offsets[bag + 1] - offsets[bag] <= length) continue;
    reject_unpadded_length(op.name, offsets[bag + 1] - offsets[bag], bag, length);
  }

  const TensorRef& values = call.allocate(0, call.outputs[0].shape.with_size(0, offsets.back()));
  const Index value_bytes = values.shape.numel(1) * size_of(values.dtype);
  cpu.parallel_for(dense.shape[0], grain_for(dense.shape.numel(1)), [&](Index begin, Index end, int /*worker*/) {
    for (Index bag = begin; bag < end; ++bag) {
      std::byte* const first = values.data<std::byte>() + offsets[bag] * value_bytes;
      const Index count = offsets[bag + 1] - offsets[bag];
      std::fill(std::copy_n(dense.data<const std::byte>() + bag * length * value_bytes,
                            std::min(count, length) * value_bytes, first),
                first + count * value_bytes, std::byte{});
    }
  });
}

}  // namespace jagrec::detail
