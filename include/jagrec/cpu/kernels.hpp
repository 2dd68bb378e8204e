#pragma once

// The CPU kernel of every built-in op.

#include "jagrec/cpu/broadcast.hpp"
#include "jagrec/cpu/columns.hpp"
#include "jagrec/cpu/elementwise.hpp"
#include "jagrec/cpu/embedding_bag.hpp"
#include "jagrec/cpu/hash_ids.hpp"
#include "jagrec/cpu/interaction.hpp"
#include "jagrec/cpu/jagged.hpp"
#include "jagrec/cpu/linear.hpp"
#include "jagrec/cpu/reduce.hpp"
#include "jagrec/cpu/reshape.hpp"
