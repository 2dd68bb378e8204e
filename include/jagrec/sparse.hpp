#pragma once

// The jagged and keyed types, the sparse modules and pytrees, on the CPU. It needs only the standard library.

#include "jagrec/cpu/reshape.hpp"
#include "jagrec/nn/embedding_bag_collection.hpp"
#include "jagrec/nn/hash_ids.hpp"
#include "jagrec/nn/regroup.hpp"
#include "jagrec/pytree/flatten.hpp"
#include "jagrec/pytree/map.hpp"
#include "jagrec/sparse/jagged_tensor.hpp"
#include "jagrec/sparse/keyed_jagged_tensor.hpp"
#include "jagrec/sparse/keyed_tensor.hpp"
