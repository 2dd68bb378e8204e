#pragma once

#include <algorithm>
#include <cmath>
#include <limits>

#include "jagrec/cpu/elementwise_kernels.hpp"
#include "jagrec/ops/normalize.hpp"

#define JAGREC_KERNELS "jagrec/cpu/normalize.inc"
#include "jagrec/cpu/simd/for_each_set.inc"
