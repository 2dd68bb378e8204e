#pragma once

// The CPU kernels that the sparse modules call. They need only the standard library.

#ifndef JAGREC_SEPARATE_COMPILATION
#include "jagrec/cpu/batch_kernels.hpp"
#include "jagrec/cpu/cast.ipp"
#include "jagrec/cpu/input_rules.ipp"
#include "jagrec/cpu/lookup.ipp"
#include "jagrec/cpu/map_ids.ipp"
#include "jagrec/cpu/position_weights.ipp"
#endif
