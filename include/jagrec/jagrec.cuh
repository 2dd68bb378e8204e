#pragma once

// <jagrec/jagrec.hpp> with the Cuda backend. It also needs cuBLAS.

#include "jagrec/cuda/linear.cuh"
#include "jagrec/cuda/quantized_linear.cuh"
#include "jagrec/jagrec.hpp"
#include "jagrec/runtime/captured_program.cuh"
#include "jagrec/sparse.cuh"
