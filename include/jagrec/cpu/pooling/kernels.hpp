#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <utility>

#include "jagrec/cpu/pooling/listed_bags.hpp"
#include "jagrec/cpu/simd/sets.hpp"

namespace jagrec::detail {

/// A list is pooled once it has this many rows. Its last bag may take it further.
inline constexpr Index rows_per_list = 256;
inline constexpr Index most_listed_rows = rows_per_list + longest_short_bag(DataType::fp32);

/// Multiplying by 1 is exact.
inline constexpr auto unit_weights = [] {
  std::array<float, most_listed_rows> ones{};
  ones.fill(1);
  return ones;
}();

}  // namespace jagrec::detail

#define JAGREC_KERNELS "jagrec/cpu/pooling/pool_bags.inc"
#include "jagrec/cpu/simd/for_each_set.inc"

namespace jagrec::detail {

/// The kernels with the widest vectors that `set` allows and the rows can use.
inline PoolKernels select_pool_kernels(InstructionSet set, DataType format, Index width, bool weighted) {
  if (set == InstructionSet::avx512 && width <= 8) set = InstructionSet::avx2;
  return JAGREC_KERNEL_FOR(set, kernels_for)(format, width, weighted);
}

}  // namespace jagrec::detail
