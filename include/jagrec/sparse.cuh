#pragma once

// <jagrec/sparse.hpp> with the Cuda backend, and its kernels for every op but `linear` and `matmul`. It needs CUDA's
// runtime and CUB.

#include "jagrec/cuda/attention.cuh"
#include "jagrec/cuda/bags.cuh"
#include "jagrec/cuda/columns.cuh"
#include "jagrec/cuda/elementwise.cuh"
#include "jagrec/cuda/graph.cuh"
#include "jagrec/cuda/initialize.cuh"
#include "jagrec/cuda/input_rules.cuh"
#include "jagrec/cuda/interaction_gradient.cuh"
#include "jagrec/cuda/jagged.cuh"
#include "jagrec/cuda/map_ids.cuh"
#include "jagrec/cuda/normalize.cuh"
#include "jagrec/cuda/padding.cuh"
#include "jagrec/cuda/position_weights.cuh"
#include "jagrec/cuda/samples.cuh"
#include "jagrec/cuda/top_items.cuh"
#include "jagrec/cuda/update.cuh"
#include "jagrec/cuda/weight_readers.cuh"
#include "jagrec/sparse.hpp"
