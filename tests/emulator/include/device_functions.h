#pragma once

#include <math.h>

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "vector_types.h"

namespace emulator::detail {

/// Where the running thread is in its launch.
struct Position {
  uint3 thread, block;
  dim3 block_size, grid_size;
};
extern Position position;

enum class Shuffle : uint8_t { by_index, by_xor, greatest };

/// Waits for the lanes in `mask` that have not returned, and gives the `bits` of the lane that `operand` selects,
/// or the greatest that any has, as an int.
uint64_t shuffle_bits(Shuffle kind, unsigned mask, uint64_t bits, int operand, int width);

template <class T>
  requires std::is_arithmetic_v<T> && (sizeof(T) == 4 || sizeof(T) == 8)
T shuffle(Shuffle kind, unsigned mask, T value, int operand, int width) {
  using Bits = std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>;
  const uint64_t received = shuffle_bits(kind, mask, __builtin_bit_cast(Bits, value), operand, width);
  return __builtin_bit_cast(T, static_cast<Bits>(received));
}

[[noreturn]] void fault_misaligned(const void* address, size_t alignment);

/// The checker alone would miss some, since g++ may split a vector's load or store into its parts.
template <class T>
T* aligned(T* address) {
  if (reinterpret_cast<uintptr_t>(address) % alignof(T) != 0) fault_misaligned(address, alignof(T));
  return address;
}

}  // namespace emulator::detail

inline constexpr const uint3& threadIdx = emulator::detail::position.thread;
inline constexpr const uint3& blockIdx = emulator::detail::position.block;
inline constexpr const dim3& blockDim = emulator::detail::position.block_size;
inline constexpr const dim3& gridDim = emulator::detail::position.grid_size;
inline constexpr int warpSize = 32;

// NOLINTBEGIN(bugprone-reserved-identifier): these are CUDA's names.

void __syncthreads();
void __threadfence();

/// The unary plus promotes narrow integers, as CUDA's overloads do.
template <class T>
auto __shfl_sync(unsigned mask, T value, int source_lane, int width = warpSize) {
  return emulator::detail::shuffle(emulator::detail::Shuffle::by_index, mask, +value, source_lane, width);
}

template <class T>
auto __shfl_xor_sync(unsigned mask, T value, int lane_mask, int width = warpSize) {
  return emulator::detail::shuffle(emulator::detail::Shuffle::by_xor, mask, +value, lane_mask, width);
}

inline int __reduce_max_sync(unsigned mask, int value) {
  return emulator::detail::shuffle(emulator::detail::Shuffle::greatest, mask, value, 0, warpSize);
}

template <class T>
T __ldg(const T* address) {
  return *emulator::detail::aligned(address);
}

template <class T>
T __ldca(const T* address) {
  return *emulator::detail::aligned(address);
}

template <class T>
void __stwb(T* address, std::type_identity_t<T> value) {
  *emulator::detail::aligned(address) = value;
}

template <class T>
void __stcs(T* address, std::type_identity_t<T> value) {
  *emulator::detail::aligned(address) = value;
}

/// Each of the selector's four low nibbles picks one of the eight bytes of `low` and `high`.
inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  const uint64_t bytes = uint64_t{high} << 32 | low;
  unsigned picked = 0;
  for (int i = 0; i < 4; ++i) picked |= static_cast<unsigned>(bytes >> 8 * (selector >> 4 * i & 7) & 0xFF) << 8 * i;
  return picked;
}

inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }

// NOLINTEND(bugprone-reserved-identifier)

float atomicAdd(float* address, float value);
double atomicAdd(double* address, double value);
unsigned atomicAdd(unsigned* address, unsigned value);
unsigned long long atomicAdd(unsigned long long* address, unsigned long long value);
unsigned atomicMin(unsigned* address, unsigned value);
unsigned long long atomicMin(unsigned long long* address, unsigned long long value);
unsigned atomicMax(unsigned* address, unsigned value);
unsigned long long atomicMax(unsigned long long* address, unsigned long long value);
unsigned atomicExch(unsigned* address, unsigned value);
unsigned long long atomicExch(unsigned long long* address, unsigned long long value);
unsigned atomicCAS(unsigned* address, unsigned expected, unsigned value);
unsigned long long atomicCAS(unsigned long long* address, unsigned long long expected, unsigned long long value);
