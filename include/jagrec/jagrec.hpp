#pragma once

// The library on the CPU. It needs Eigen and nlohmann/json. Readers of data sets are in <jagrec/datasets/>.

#if __cplusplus < 202002L
#error "jagrec needs C++20: compile with -std=c++20"
#endif

#include "jagrec/cpu/kernels.hpp"
#include "jagrec/dist/save.hpp"
#include "jagrec/graph/dot.hpp"
#include "jagrec/graph/replay.hpp"
#include "jagrec/graph/trace.hpp"
#include "jagrec/interop/leaf_table.hpp"
#include "jagrec/io/model_file.hpp"
#include "jagrec/io/serialize.hpp"
#include "jagrec/io/state_dict.hpp"
#include "jagrec/models/dlrm.hpp"
#include "jagrec/models/dlrm_dcn.hpp"
#include "jagrec/nn/activations.hpp"
#include "jagrec/nn/attention.hpp"
#include "jagrec/nn/embedding.hpp"
#include "jagrec/nn/linear.hpp"
#include "jagrec/nn/mlp.hpp"
#include "jagrec/nn/norms.hpp"
#include "jagrec/nn/sequential.hpp"
#include "jagrec/ops/loss.hpp"
#include "jagrec/passes/replace_leaf.hpp"
#include "jagrec/runtime/compile.hpp"
#include "jagrec/runtime/live_program.hpp"
#include "jagrec/serve.hpp"
#include "jagrec/sparse.hpp"
#include "jagrec/train/compiled_pipeline.hpp"
#include "jagrec/train/gradients.hpp"
#include "jagrec/train/metrics.hpp"
#include "jagrec/train/optimizer.hpp"
#include "jagrec/train/pipeline.hpp"
#include "jagrec/train/sparse_dist_pipeline.hpp"
