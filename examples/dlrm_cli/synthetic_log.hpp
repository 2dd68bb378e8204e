#pragma once

#include <array>
#include <cmath>
#include <cstdint>
#include <filesystem>
#include <fstream>
#include <random>
#include <stdexcept>

namespace dlrm {

/// Writes made-up rows in Criteo's format. The log-odds of a click are planted: they follow the first count, the first
/// category, and whether the second and third categories agree, which only an interaction can learn.
inline void write_synthetic_rows(std::ostream& out, int rows, std::uint64_t seed) {
  std::mt19937_64 random(seed);
  const auto uniform = [&] { return static_cast<double>(random() >> 11U) * 0x1p-53; };
  const auto long_tailed = [&](double limit) { return static_cast<std::uint32_t>(std::pow(limit, uniform())) - 1; };
  const auto sign = [](std::uint32_t id) { return id % 2 == 0 ? 1.0 : -1.0; };

  for (int row = 0; row < rows; ++row) {
    std::array<std::uint32_t, 13> counts{};
    std::array<std::uint32_t, 26> categories{};
    for (std::uint32_t& count : counts) count = long_tailed(1000);
    for (std::uint32_t& category : categories) category = long_tailed(200);
    const double log_odds =
        0.4 * std::log1p(counts[0]) + sign(categories[0]) + sign(categories[1]) * sign(categories[2]) - 2.8;

    out << std::dec << (uniform() < 1 / (1 + std::exp(-log_odds)) ? 1 : 0);
    for (const std::uint32_t count : counts) out << '\t' << count;
    // Real ids are hashes, so spread these over 32 bits too.
    for (const std::uint32_t category : categories) out << '\t' << std::hex << category * 2654435761U;
    out << '\n';
  }
}

inline void write_synthetic_log(const std::filesystem::path& path, int rows, std::uint64_t seed) {
  std::ofstream out(path);
  write_synthetic_rows(out, rows, seed);
  if (!out.flush()) throw std::runtime_error(path.string() + ": cannot write it");
}

}  // namespace dlrm
