#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <map>
#include <numeric>
#include <span>
#include <utility>
#include <vector>

#include "jagrec/cpu/feature_gradient.hpp"
#include "jagrec/cpu/simd/prefetch.hpp"
#include "jagrec/ops/update.hpp"

namespace jagrec::detail {

/// What a use of a table's row adds to that row's gradient. The ids of an unweighted bag share one.
struct Contribution {
  const float* gradient;
  float scale;
};

/// The uses of a table's rows. Each is one word, so that sorting moves few bytes: the row, and below it the number of a
/// contribution.
struct Uses {
  std::span<std::uint64_t> words{};
  const Contribution* contributions = nullptr;
  int row_shift = 0;

  Index size() const { return std::ssize(words); }
  Index row(Index use) const { return static_cast<Index>(words[use] >> row_shift); }
  const Contribution& contribution(Index use) const {
    return contributions[words[use] & ((std::uint64_t{1} << row_shift) - 1)];
  }
  Uses part(Index first, Index count) const { return {words.subspan(first, count), contributions, row_shift}; }
};

/// Stable, so that a row's gradient is summed in one order whatever the threads do. A radix sort over only the bits
/// that row numbers have is several times faster than std::stable_sort here. The result is in `uses` or in `spare`.
inline Uses sort_by_row(Uses uses, std::span<std::uint64_t> spare, Index rows) {
  constexpr int most_digit_bits = 10;
  const auto bits = static_cast<int>(std::bit_width(static_cast<std::uint64_t>(rows - 1)));
  // Few items do not repay counting many digits. Over 7 bits scatter over more lines than L1 keeps. Measured, that
  // costs more than the pass that it saves on Zen 3, and less on Zen 5. Other makers' processors have not been timed.
  const int widest =
      std::clamp(static_cast<int>(std::bit_width(uses.words.size())), 4, is_amd_before_zen5() ? 7 : most_digit_bits);
  const int passes = (bits + widest - 1) / widest;
  if (passes == 0) return uses;
  const int digit_bits = (bits + passes - 1) / passes;
  const std::uint64_t mask = (std::uint64_t{1} << digit_bits) - 1;
  // Each pass counts the digits of the next.
  using Counts = std::array<Index, Index{1} << most_digit_bits>;
  Counts counts;
  std::fill_n(counts.begin(), mask + 1, 0);
  for (const std::uint64_t word : uses.words) ++counts[(word >> uses.row_shift) & mask];
  for (int pass = 0; pass < passes; ++pass) {
    const int shift = uses.row_shift + pass * digit_bits;
    Counts next;
    std::exclusive_scan(counts.begin(), counts.begin() + mask + 1, next.begin(), Index{0});
    std::fill_n(counts.begin(), mask + 1, 0);
    const bool is_last = pass + 1 == passes;
    for (const std::uint64_t word : uses.words) {
      const std::uint64_t digits = word >> shift;
      spare[next[digits & mask]++] = word;
      if (!is_last) ++counts[(digits >> digit_bits) & mask];
    }
    std::swap(uses.words, spare);
  }
  return uses;
}

/// Reads the terms of tables' sparse gradients. Those of one lookup share a batch, which it checks only once.
class TermReader {
 public:
  explicit TermReader(Scratch& scratch) : scratch_(scratch) {}

  /// `width` is the table's.
  FeatureGradient read(const SparseTerm<TensorRef>& term, Index width) {
    const JaggedView* batch = find(term);
    if (batch == nullptr) {
      const JaggedView view("Optimizer", term.bags, term.feature.key_count, scratch_);
      batch = &batches_[term.bags[JaggedSlot::offsets].address].emplace_back(&term, view).second;
      batch->check();
    }
    return {*batch, term.feature, term.output_gradient, width, scratch_};
  }

 private:
  const JaggedView* find(const SparseTerm<TensorRef>& term) {
    for (const auto& [first_term, batch] : batches_[term.bags[JaggedSlot::offsets].address]) {
      if (share_batch(*first_term, term)) return &batch;
    }
    return nullptr;
  }

  Scratch& scratch_;
  std::map<const void*, std::vector<std::pair<const SparseTerm<TensorRef>*, JaggedView>>>
      batches_;  // By their offsets.
};

}  // namespace jagrec::detail
