#pragma once

#include "jagrec/core/instruction_set.hpp"
#include "jagrec/cpu/pooling/avx2.hpp"
#include "jagrec/cpu/pooling/avx512.hpp"
#include "jagrec/cpu/pooling/neon.hpp"
#include "jagrec/cpu/pooling/portable.hpp"

namespace jagrec::detail {

struct PoolKernelChoice {
  PoolKernel pool;
  Index lanes;  // It reads a row as if its width were a multiple of this.
};

namespace {

/// The kernel with the widest vectors that `set` allows and the rows can use.
inline PoolKernelChoice select_pool_kernel([[maybe_unused]] InstructionSet set, DataType format,
                                           [[maybe_unused]] Index width, bool weighted) {
#if defined(__x86_64__)
  if (set == InstructionSet::avx512 && width > avx2::Lanes::count) {
    return {avx512::kernel_for(format, weighted), avx512::Lanes::count};
  }
  if (set >= InstructionSet::avx2) return {avx2::kernel_for(format, weighted), avx2::Lanes::count};
#elif defined(__aarch64__)
  if (set == InstructionSet::neon) return {neon::kernel_for(format, weighted), neon::Lanes::count};
#endif
  return {portable::kernel_for(format, weighted), portable::Lanes::count};
}

}  // namespace
}  // namespace jagrec::detail
