#pragma once

#include <jagrec/interop/leaf_table.hpp>

namespace examples {

/// The modules that the ONNX Runtime and PyTorch libraries can run. Add your own in leaves.cc, which is a file apart
/// because it is slow to compile.
const jagrec::LeafTable<>& leaves();

}  // namespace examples
