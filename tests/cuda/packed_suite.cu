// The suite that tools/gpu packs. It adds the cases that nvcc takes too long over for CI.

#include "tests/cuda/suite.cu"  // NOLINT(bugprone-suspicious-include)
// Then the cases with several ranks.
#include "tests/cuda/sharding_cases.cuh"
