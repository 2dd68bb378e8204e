#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <string>
#include <string_view>

#include "jagrec/core/dtype.hpp"

namespace jagrec::detail {

/// XXH64 with a seed of 0, over bytes that come in any number of pieces. It is written out so that the headers need no
/// other library. It keeps up with memory in plain C++, where a CRC would need a kernel for each processor.
class Checksum {
 public:
  static constexpr std::size_t digits = 16;

  [[gnu::noinline]] void add(const void* data, Index bytes) {
    const auto* next = static_cast<const std::byte*>(data);
    const std::byte* const end = next + bytes;
    if (const Index held = total_ % stripe_bytes; held > 0) {
      const Index taken = std::min(bytes, stripe_bytes - held);
      std::copy_n(next, taken, tail_.begin() + held);
      next += taken;
      if (held + taken == stripe_bytes) add_stripes(tail_.data(), 1);
    }
    const Index stripes = (end - next) / stripe_bytes;
    add_stripes(next, stripes);
    std::copy(next + stripes * stripe_bytes, end, tail_.begin());
    total_ += bytes;
  }

  /// The sum of the bytes so far, in hexadecimal as `xxhsum` prints it.
  [[gnu::noinline]] std::string hex() const {
    std::string letters(digits, '0');
    std::uint64_t rest = digest();
    for (auto letter = letters.rbegin(); letter != letters.rend(); ++letter, rest /= 16) {
      *letter = "0123456789abcdef"[rest % 16];
    }
    return letters;
  }

  /// The same, as a number.
  std::uint64_t digest() const {
    std::uint64_t sum = prime5;
    if (total_ >= stripe_bytes) {
      sum = std::rotl(lanes_[0], 1) + std::rotl(lanes_[1], 7) + std::rotl(lanes_[2], 12) + std::rotl(lanes_[3], 18);
      for (const std::uint64_t lane : lanes_) sum = (sum ^ mix(0, lane)) * prime1 + prime4;
    }
    sum += static_cast<std::uint64_t>(total_);
    const std::byte* next = tail_.data();
    const std::byte* const end = next + total_ % stripe_bytes;
    for (; end - next >= 8; next += 8) sum = std::rotl(sum ^ mix(0, word_at(next)), 27) * prime1 + prime4;
    for (; end - next >= 4; next += 4)
      sum = std::rotl(sum ^ (word_at<std::uint32_t>(next) * prime1), 23) * prime2 + prime3;
    for (; next < end; ++next) sum = std::rotl(sum ^ (word_at<std::uint8_t>(next) * prime5), 11) * prime1;
    sum = (sum ^ (sum >> 33U)) * prime2;
    sum = (sum ^ (sum >> 29U)) * prime3;
    return sum ^ (sum >> 32U);
  }

 private:
  static constexpr Index stripe_bytes = 32;
  static constexpr std::uint64_t prime1 = 0x9E3779B185EBCA87U;
  static constexpr std::uint64_t prime2 = 0xC2B2AE3D27D4EB4FU;
  static constexpr std::uint64_t prime3 = 0x165667B19E3779F9U;
  static constexpr std::uint64_t prime4 = 0x85EBCA77C2B2AE63U;
  static constexpr std::uint64_t prime5 = 0x27D4EB2F165667C5U;

  template <class Word = std::uint64_t>
  static std::uint64_t word_at(const std::byte* bytes) {
    Word word;
    std::memcpy(&word, bytes, sizeof word);
    return word;
  }

  static std::uint64_t mix(std::uint64_t lane, std::uint64_t word) {
    return std::rotl(lane + word * prime2, 31) * prime1;
  }

  void add_stripes(const std::byte* bytes, Index count) {
    auto [a, b, c, d] = lanes_;  // Copies, which the bytes cannot alias.
    for (Index i = 0; i < count; ++i, bytes += stripe_bytes) {
      a = mix(a, word_at(bytes));
      b = mix(b, word_at(bytes + 8));
      c = mix(c, word_at(bytes + 16));
      d = mix(d, word_at(bytes + 24));
    }
    lanes_ = {a, b, c, d};
  }

  std::array<std::uint64_t, 4> lanes_{prime1 + prime2, prime2, 0, -prime1};
  std::array<std::byte, stripe_bytes> tail_{};
  Index total_ = 0;
};

inline std::uint64_t hash_bytes(const void* data, Index bytes) {
  Checksum sum;
  sum.add(data, bytes);
  return sum.digest();
}

inline std::string checksum_of(std::string_view bytes) {
  Checksum sum;
  sum.add(bytes.data(), std::ssize(bytes));
  return sum.hex();
}

}  // namespace jagrec::detail
