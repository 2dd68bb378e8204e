// Only one device thread runs at a time, so an atomic is a plain update that the checker is told about.
#include <algorithm>
#include <functional>
#include <utility>

#include "tests/emulator/include/device_functions.h"
#include "tests/emulator/src/checker.hpp"

namespace {

namespace checker = emulator::detail::checker;
using Wide = unsigned long long;

template <class T, class Combine>
T update(T* address, T value, Combine combine) {
  const checker::Pause pause("an atomic");
  checker::check(address, sizeof(T), checker::Use::atomic, sizeof(T));
  return std::exchange(*address, combine(*address, value));
}

template <class T>
T exchange(T* address, T value) {
  return update(address, value, [](T /*old*/, T replacement) { return replacement; });
}

template <class T>
T compare_and_swap(T* address, T expected, T value) {
  return update(address, value, [=](T old, T replacement) { return old == expected ? replacement : old; });
}

}  // namespace

float atomicAdd(float* address, float value) { return update(address, value, std::plus()); }
double atomicAdd(double* address, double value) { return update(address, value, std::plus()); }
unsigned atomicAdd(unsigned* address, unsigned value) { return update(address, value, std::plus()); }
Wide atomicAdd(Wide* address, Wide value) { return update(address, value, std::plus()); }
unsigned atomicMin(unsigned* address, unsigned value) { return update(address, value, std::ranges::min); }
Wide atomicMin(Wide* address, Wide value) { return update(address, value, std::ranges::min); }
unsigned atomicMax(unsigned* address, unsigned value) { return update(address, value, std::ranges::max); }
Wide atomicMax(Wide* address, Wide value) { return update(address, value, std::ranges::max); }
unsigned atomicExch(unsigned* address, unsigned value) { return exchange(address, value); }
Wide atomicExch(Wide* address, Wide value) { return exchange(address, value); }
unsigned atomicCAS(unsigned* address, unsigned expected, unsigned value) {
  return compare_and_swap(address, expected, value);
}
Wide atomicCAS(Wide* address, Wide expected, Wide value) { return compare_and_swap(address, expected, value); }

void __threadfence() {  // NOLINT(bugprone-reserved-identifier)
  const checker::Pause pause("__threadfence");
  checker::pass_fence();
}
