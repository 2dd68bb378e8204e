#pragma once

#include <cmath>
#include <cstdint>

#include "jagrec/cpu/simd/sets.hpp"
#include "jagrec/formats/elements.hpp"
#include "jagrec/ops/elementwise_op.hpp"

#define JAGREC_KERNELS "jagrec/cpu/elementwise.inc"
#include "jagrec/cpu/simd/for_each_set.inc"
