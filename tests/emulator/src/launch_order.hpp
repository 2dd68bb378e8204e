#pragma once

#include <cstdint>
#include <numeric>

namespace emulator::detail {

/// An order of [0, size): the i-th element is (first + i * stride) % size. It needs no storage, however large the grid.
class Order {
 public:
  Order() = default;

  /// Forward, reversed or shuffled, by turns as `launch` counts up. `salt` gives one launch unrelated shuffles.
  Order(uint64_t size, uint64_t launch, uint64_t salt) : size_(size) {
    if (launch % 3 == 1) {
      next_ = stride_ = size - 1;
    } else if (launch % 3 == 2) {
      const uint64_t random = mix(launch * 4 + salt);
      next_ = random % size;
      stride_ = mix(random) % size;
      while (std::gcd(stride_, size) != 1) ++stride_;
    }
  }

  /// After `size` calls, the order repeats.
  uint64_t next() {
    const uint64_t value = next_;
    next_ += stride_;
    if (next_ >= size_) next_ -= size_;
    return value;
  }

 private:
  /// SplitMix64.
  static uint64_t mix(uint64_t x) {
    x += 0x9E3779B97F4A7C15;
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9;
    x = (x ^ x >> 27) * 0x94D049BB133111EB;
    return x ^ x >> 31;
  }

  uint64_t size_ = 1;
  uint64_t next_ = 0;
  uint64_t stride_ = 1;
};

}  // namespace emulator::detail
