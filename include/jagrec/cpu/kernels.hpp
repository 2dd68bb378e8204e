#pragma once

// The CPU kernel of every built-in op.

#include "jagrec/cpu/broadcast.hpp"
#include "jagrec/cpu/cast.hpp"
#include "jagrec/cpu/columns.hpp"
#include "jagrec/cpu/elementwise.hpp"
#include "jagrec/cpu/input_rules.hpp"
#include "jagrec/cpu/interaction.hpp"
#include "jagrec/cpu/jagged.hpp"
#include "jagrec/cpu/linear.hpp"
#include "jagrec/cpu/lookup_gradient.hpp"
#include "jagrec/cpu/padding.hpp"
#include "jagrec/cpu/permute.hpp"
#include "jagrec/cpu/position_weights.hpp"
#include "jagrec/cpu/reduce.hpp"
#include "jagrec/cpu/samples.hpp"
#include "jagrec/ops/reshape.hpp"
