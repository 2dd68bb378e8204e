#pragma once

#include <concepts>

#include "jagrec/ops/reshape.hpp"

namespace jagrec::detail {

template <class T>
  requires std::same_as<T, Reshape> || std::same_as<T, ReshapeLike>
void kernel(const T& /*op*/, const Cpu& cpu, const KernelCall& call) {
  cpu.copy_rows(call.outputs[0].address, call.operands[0].address, 1, call.outputs[0].bytes(), 0);
}

}  // namespace jagrec::detail
