#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string_view>

#include "jagrec/core/named_enum.hpp"

namespace jagrec {

/// The families of CPU kernels for lookups, updates, regroups and products. A build holds all those of its
/// architecture, whatever its `-m` flags.
enum class InstructionSet : std::uint8_t { portable, neon, avx2, avx512 };

/// The name of each InstructionSet, in order.
constexpr auto enum_names(InstructionSet /*tag*/) {
  return std::to_array<std::string_view>({"portable", "neon", "avx2", "avx512"});
}

/// Whether this processor runs `set`.
inline bool is_supported(InstructionSet set) {
#if defined(__x86_64__)
  __builtin_cpu_init();  // Not yet done if a static initialiser is calling.
  // The AVX2 kernels also use F16C, which every processor with these two has and older compilers cannot ask about.
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  if (set == InstructionSet::avx2) return avx2;
  if (set == InstructionSet::avx512) return avx2 && __builtin_cpu_supports("avx512f");
#elif defined(__aarch64__)
  if (set == InstructionSet::neon) return true;
#endif
  return set == InstructionSet::portable;
}

namespace detail {

inline InstructionSet best_instruction_set() {
  for (const auto set : {InstructionSet::avx512, InstructionSet::avx2, InstructionSet::neon}) {
    if (is_supported(set)) return set;
  }
  return InstructionSet::portable;
}

}  // namespace detail
}  // namespace jagrec
