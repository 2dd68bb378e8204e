#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "jagrec/ops/cast.hpp"

namespace jagrec::detail {

/// Copies `count` elements, whose types must be convertible. Two floating types meet at float, as in PyTorch.
[[gnu::noinline]] inline void convert(DType from_type, const void* from, DType to_type, void* to, Index count) {
  if (count == 0) return;
  if (from_type == to_type) {
    std::memcpy(to, from, count * size_of(to_type));
    return;
  }
  if (to_type == DType::int64) {
    std::copy_n(static_cast<const std::int32_t*>(from), count, static_cast<Index*>(to));
    return;
  }
  std::array<float, 256> floats;
  for (Index done = 0; done < count; done += std::ssize(floats)) {
    const Index run = std::min(count - done, std::ssize(floats));
    with_floating_type(from_type, [&]<class From>(From /*tag*/) {
      for (Index i = 0; i < run; ++i) floats[i] = static_cast<float>(static_cast<const From*>(from)[done + i]);
    });
    with_floating_type(to_type, [&]<class To>(To /*tag*/) {
      for (Index i = 0; i < run; ++i) static_cast<To*>(to)[done + i] = static_cast<To>(floats[i]);
    });
  }
}

/// The address of an element of a tensor of any type.
inline std::byte* element_at(const TensorRef& tensor, Index position) {
  return tensor.data<std::byte>() + position * size_of(tensor.dtype);
}

inline void kernel(const Cast& /*op*/, const Cpu& cpu, const KernelCall& call) {
  const TensorRef& from = call.operands[0];
  const TensorRef& to = call.outputs[0];
  cpu.parallel_for(to.present() ? to.shape.numel() : 0, elements_per_task, [&](Index begin, Index end, int /*worker*/) {
    convert(from.dtype, element_at(from, begin), to.dtype, element_at(to, begin), end - begin);
  });
}

}  // namespace jagrec::detail
