#pragma once

// The library on the CPU. It needs Eigen and nlohmann/json. Readers of data sets are in <jagrec/datasets/>.

#include "jagrec/cpu/kernels.hpp"
#include "jagrec/graph/dot.hpp"
#include "jagrec/graph/replay.hpp"
#include "jagrec/graph/trace.hpp"
#include "jagrec/interop/leaf_table.hpp"
#include "jagrec/io/model_file.hpp"
#include "jagrec/io/serialize.hpp"
#include "jagrec/models/dlrm.hpp"
#include "jagrec/nn/linear.hpp"
#include "jagrec/nn/mlp.hpp"
#include "jagrec/ops/loss.hpp"
#include "jagrec/passes/compile.hpp"
#include "jagrec/passes/replace_leaf.hpp"
#include "jagrec/sparse.hpp"
#include "jagrec/train/gradients.hpp"
#include "jagrec/train/metrics.hpp"
#include "jagrec/train/optimizer.hpp"
#include "jagrec/train/pipeline.hpp"
