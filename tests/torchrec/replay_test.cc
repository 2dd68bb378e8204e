// The answers recorded from TorchRec, on the CPU. tests/cuda/suite.cu runs the same cases on Cuda.

#include <jagrec/core/cpu.hpp>

namespace test {
using Tested = jagrec::Cpu;
}

#include "tests/torchrec/replay_cases.hpp"
