#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <numeric>
#include <span>
#include <utility>
#include <vector>

#include "jagrec/cpu/lookup_gradient.hpp"
#include "jagrec/ops/update.hpp"

namespace jagrec::detail {

/// One use of a table's row by one stored bag, which adds `scale` times `gradient` to that row's gradient.
struct Occurrence {
  Index row;
  const float* gradient;
  float scale;
};

/// Stable, so that a row's gradient is summed in one order whatever the threads do. A radix sort over only the bits
/// that row numbers have is several times faster than std::stable_sort here. Returns whichever span holds the result.
inline std::span<Occurrence> sort_by_row(std::span<Occurrence> from, std::span<Occurrence> to, Index rows) {
  // Digits of more bits scatter over more lines than L1 keeps, and few items do not repay counting many digits.
  constexpr Index most_bits = 8;
  const auto bits = static_cast<Index>(std::bit_width(static_cast<std::uint64_t>(rows - 1)));
  const Index widest = std::clamp<Index>(std::bit_width(from.size()), 4, most_bits);
  const Index passes = (bits + widest - 1) / widest;
  for (Index pass = 0; pass < passes; ++pass) {
    const Index digit_bits = (bits + passes - 1) / passes;
    const Index digits = Index{1} << digit_bits;
    const auto digit = [=](const Occurrence& item) { return (item.row >> (pass * digit_bits)) & (digits - 1); };
    std::array<Index, Index{1} << most_bits> starts;
    std::fill_n(starts.begin(), digits, 0);
    for (const Occurrence& item : from) ++starts[digit(item)];
    std::exclusive_scan(starts.begin(), starts.begin() + digits, starts.begin(), Index{0});
    for (const Occurrence& item : from) to[starts[digit(item)]++] = item;
    std::swap(from, to);
  }
  return from;
}

/// Reads the terms of tables' sparse gradients. Those of one lookup share a batch, which it checks only once.
class TermReader {
 public:
  explicit TermReader(Scratch& scratch) : scratch_(scratch) {}

  /// `width` is the table's.
  FeatureGradient read(const SparseTerm<TensorRef>& term, Index width) {
    const IdView* batch = find(term);
    if (batch == nullptr) {
      batch = &batches_.emplace_back(&term, IdView("Optimizer", term.bags, term.feature.key_count, scratch_)).second;
      batch->check();
    }
    return {*batch, term.feature, term.output_gradient, width, scratch_};
  }

 private:
  const IdView* find(const SparseTerm<TensorRef>& term) const {
    for (const auto& [first_term, batch] : batches_) {
      if (share_batch(*first_term, term)) return &batch;
    }
    return nullptr;
  }

  Scratch& scratch_;
  std::vector<std::pair<const SparseTerm<TensorRef>*, IdView>> batches_;
};

}  // namespace jagrec::detail
