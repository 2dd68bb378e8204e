#pragma once

// What a server needs: to load a model, compile it, build requests and run them, on the CPU. With
// JAGREC_SEPARATE_COMPILATION it needs only the standard library, and compiles in seconds. Without, it needs Eigen and
// nlohmann/json.

#if __cplusplus < 202002L
#error "jagrec needs C++20: compile with -std=c++20"
#endif

#include "jagrec/core/counters.hpp"
#include "jagrec/deploy/live_model.hpp"
#include "jagrec/deploy/verify.hpp"
#include "jagrec/io/load.hpp"
#include "jagrec/runtime/live_program.hpp"
#include "jagrec/runtime/program.hpp"
#include "jagrec/sparse/builder.hpp"

#ifndef JAGREC_SEPARATE_COMPILATION
#include "jagrec/cpu/kernels.hpp"
#include "jagrec/deploy/follow.hpp"
#include "jagrec/deploy/reference.hpp"
#include "jagrec/io/model_file.hpp"
#include "jagrec/runtime/compile.hpp"
#endif
