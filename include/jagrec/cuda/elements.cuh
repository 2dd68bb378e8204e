#pragma once

#include <cstddef>
#include <cstdint>

#include "jagrec/core/dtype.hpp"
#include "jagrec/cuda/status.cuh"
#include "jagrec/formats/elements.hpp"

namespace jagrec::detail::device {

inline constexpr Index vector_bytes = 16;

inline bool is_aligned(const void* address, Index bytes = vector_bytes) {
  return reinterpret_cast<std::uintptr_t>(address) % bytes == 0;
}

}  // namespace jagrec::detail::device
