#pragma once

// Weights by name, in plain safetensors files: what passes between jagrec and TorchRec.

#include "jagrec/io/load_state_dict.hpp"
#include "jagrec/io/read_state_dict.hpp"
#include "jagrec/io/write_state_dict.hpp"
