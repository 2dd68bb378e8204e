#pragma once

// Matrix products. Eigen's use only the instructions that the caller's flags allow, and pack both operands: on the
// heap, or in tiles for the stack, where packing took 30% of DLRM's time. Here each element is summed in an order that
// does not depend on how `c` is cut into parts.

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <span>

#include "jagrec/cpu/product/product.hpp"
#include "jagrec/cpu/simd/sets.hpp"

#define JAGREC_KERNELS "jagrec/cpu/product/dots.inc"
#include "jagrec/cpu/simd/for_each_set.inc"

#define JAGREC_KERNELS "jagrec/cpu/product/panels.inc"
#include "jagrec/cpu/simd/for_each_set.inc"

#define JAGREC_KERNELS "jagrec/cpu/product/non_zeros.inc"
#include "jagrec/cpu/simd/for_each_set.inc"
