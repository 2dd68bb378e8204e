#pragma once

#include <jagrec/interop/leaf_table.hpp>

namespace jagrec::python {

/// The modules that leaf_api.h can run. The extension and the example's library each define it.
const LeafTable<>& leaves();

}  // namespace jagrec::python
