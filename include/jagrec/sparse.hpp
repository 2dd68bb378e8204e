#pragma once

// The jagged and keyed types, the sparse modules and pytrees, on the CPU. It needs only the standard library.

#if __cplusplus < 202002L
#error "jagrec needs C++20: compile with -std=c++20"
#endif

#include "jagrec/cpu/sparse_kernels.hpp"
#include "jagrec/nn/embedding_bag_collection.hpp"
#include "jagrec/nn/embedding_collection.hpp"
#include "jagrec/nn/feature_processed.hpp"
#include "jagrec/nn/input_modules.hpp"
#include "jagrec/nn/map_ids.hpp"
#include "jagrec/nn/pooled_embedding_arch.hpp"
#include "jagrec/nn/position_weighted.hpp"
#include "jagrec/nn/quantize.hpp"
#include "jagrec/nn/regroup.hpp"
#include "jagrec/ops/reshape.hpp"
#include "jagrec/pytree/compare.hpp"
#include "jagrec/pytree/flatten.hpp"
#include "jagrec/pytree/map.hpp"
#include "jagrec/sparse/builder.hpp"
#include "jagrec/sparse/jagged_tensor.hpp"
#include "jagrec/sparse/keyed_jagged_tensor.hpp"
#include "jagrec/sparse/keyed_tensor.hpp"
#include "jagrec/sparse/mark_batch.hpp"
