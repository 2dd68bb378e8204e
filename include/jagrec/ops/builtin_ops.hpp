#pragma once

#include "jagrec/graph/op_table.hpp"

namespace jagrec {

/// The library's ops. Add your own to load a graph that uses them. Its body, and so every op, is in ops/builtin.hpp.
template <Eager B = Cpu>
OpTable<B> builtin_ops();

JAGREC_PRECOMPILED(OpTable<Cpu> builtin_ops<Cpu>());

}  // namespace jagrec
