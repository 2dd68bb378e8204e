#pragma once

#include <cstdint>
#include <string_view>

namespace jagrec::detail {

/// Random numbers by position (SplitMix64): any part of a stream can be made alone, on any thread or rank, and comes
/// out the same with every compiler. That is what the standard engines and distributions do not offer.
class RandomStream {
 public:
  constexpr explicit RandomStream(std::uint64_t seed) : key_(mix(seed)) {}

  /// An unrelated stream for each branch.
  constexpr RandomStream fork(std::uint64_t branch) const { return RandomStream(bits(branch)); }

  constexpr RandomStream fork(std::string_view branch) const {
    RandomStream stream = *this;
    for (const char letter : branch) stream = stream.fork(static_cast<unsigned char>(letter));
    return stream;
  }

  constexpr std::uint64_t bits(std::uint64_t position) const { return mix(key_ + (position + 1) * golden_gamma); }

  /// Uniform between `low` and `high`. The product is exact in double, so a fused multiply-add changes nothing.
  constexpr float uniform(std::uint64_t position, float low, float high) const {
    const double unit = static_cast<double>(static_cast<std::int32_t>(bits(position) >> 40U)) * 0x1p-24;
    return static_cast<float>(low + unit * (high - low));
  }

  /// One to one, and each bit of the result depends on every bit of `x`.
  static constexpr std::uint64_t mix(std::uint64_t x) {
    x = (x ^ (x >> 30U)) * 0xbf58476d1ce4e5b9U;
    x = (x ^ (x >> 27U)) * 0x94d049bb133111ebU;
    return x ^ (x >> 31U);
  }

 private:
  static constexpr std::uint64_t golden_gamma = 0x9e3779b97f4a7c15U;

  std::uint64_t key_;
};

}  // namespace jagrec::detail
