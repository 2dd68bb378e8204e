#pragma once

#include <jagrec/core/instruction_set.hpp>
#include <vector>

namespace test {

inline std::vector<jagrec::InstructionSet> supported_sets() {
  using jagrec::InstructionSet;
  std::vector sets{InstructionSet::portable, InstructionSet::neon, InstructionSet::avx2, InstructionSet::avx512};
  std::erase_if(sets, [](InstructionSet set) { return !is_supported(set); });
  return sets;
}

}  // namespace test
