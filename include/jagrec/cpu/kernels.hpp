#pragma once

// The CPU kernel of every op. Each is declared beside its op, so only the headers that users include need this one.

#ifndef JAGREC_SEPARATE_COMPILATION
#include "jagrec/cpu/attention.ipp"
#include "jagrec/cpu/bags.ipp"
#include "jagrec/cpu/elementwise.ipp"
#include "jagrec/cpu/interaction.ipp"
#include "jagrec/cpu/linear.ipp"
#include "jagrec/cpu/lookup_gradient.ipp"
#include "jagrec/cpu/needed_rows.ipp"
#include "jagrec/cpu/normalize.ipp"
#include "jagrec/cpu/packed_linear.ipp"
#include "jagrec/cpu/primitives.ipp"
#include "jagrec/cpu/sparse_kernels.hpp"
#include "jagrec/cpu/top_items.ipp"
#include "jagrec/cpu/update.ipp"
#endif
