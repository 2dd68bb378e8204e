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
#include "jagrec/ops/update.hpp"

namespace jagrec::detail {

/// One use of a table's row by one stored bag, which adds `scale` times `gradient` to that row's gradient.
struct Occurrence {
  Index row;
  const float* gradient;
  float scale;
};

/// Digits of more bits scatter over more lines than L1 keeps.
inline constexpr Index most_digit_bits = 8;

using DigitEnds = std::array<Index, Index{1} << most_digit_bits>;

/// A stable counting sort by `bits` bits of the row, from bit `shift` up. Returns where each digit's items end.
inline DigitEnds sort_by_digit(std::span<const Occurrence> from, std::span<Occurrence> to, Index shift, Index bits) {
  const Index digits = Index{1} << bits;
  const auto digit = [=](const Occurrence& item) { return (item.row >> shift) & (digits - 1); };
  DigitEnds next;
  std::fill_n(next.begin(), digits, 0);
  for (const Occurrence& item : from) ++next[digit(item)];
  std::exclusive_scan(next.begin(), next.begin() + digits, next.begin(), Index{0});
  for (const Occurrence& item : from) to[next[digit(item)]++] = item;
  return next;
}

/// Stable, so that a row's gradient is summed in one order whatever the threads do. A radix sort over only the bits
/// that row numbers have is several times faster than std::stable_sort here. Returns whichever span holds the result.
inline std::span<Occurrence> sort_by_row(std::span<Occurrence> from, std::span<Occurrence> to, Index rows) {
  const auto bits = static_cast<Index>(std::bit_width(static_cast<std::uint64_t>(rows - 1)));
  // A list that outgrows L2 is first split by its top bits, so that each part's passes stay there.
  const Index top_bits = from.size_bytes() >= (384 << 10) && bits > most_digit_bits ? 4 : 0;
  const Index low_bits = bits - top_bits;
  // Few items do not repay counting many digits.
  const Index widest = std::clamp<Index>(std::bit_width(from.size()), 4, most_digit_bits);
  const Index passes = (low_bits + widest - 1) / widest;
  const auto sort_part = [&](Index begin, Index end) {
    std::span<Occurrence> part = from.subspan(begin, end - begin);
    std::span<Occurrence> spare = to.subspan(begin, end - begin);
    for (Index pass = 0; pass < passes; ++pass) {
      const Index digit_bits = (low_bits + passes - 1) / passes;
      sort_by_digit(part, spare, pass * digit_bits, digit_bits);
      std::swap(part, spare);
    }
  };
  if (top_bits == 0) {
    sort_part(0, std::ssize(from));
  } else {
    const DigitEnds ends = sort_by_digit(from, to, low_bits, top_bits);
    std::swap(from, to);
    for (Index digit = 0; digit < Index{1} << top_bits; ++digit)
      sort_part(digit > 0 ? ends[digit - 1] : 0, ends[digit]);
  }
  return passes % 2 == 0 ? from : to;
}

/// Reads the terms of tables' sparse gradients. Those of one lookup share a batch, which it checks only once.
class TermReader {
 public:
  explicit TermReader(Scratch& scratch) : scratch_(scratch) {}

  /// `width` is the table's.
  FeatureGradient read(const SparseTerm<TensorRef>& term, Index width) {
    const IdView* batch = find(term);
    if (batch == nullptr) {
      const IdView view("Optimizer", term.bags, term.feature.key_count, scratch_);
      batch = &batches_[term.bags[JaggedSlot::offsets].address].emplace_back(&term, view).second;
      batch->check();
    }
    return {*batch, term.feature, term.output_gradient, width, scratch_};
  }

 private:
  const IdView* find(const SparseTerm<TensorRef>& term) {
    for (const auto& [first_term, batch] : batches_[term.bags[JaggedSlot::offsets].address]) {
      if (share_batch(*first_term, term)) return &batch;
    }
    return nullptr;
  }

  Scratch& scratch_;
  std::map<const void*, std::vector<std::pair<const SparseTerm<TensorRef>*, IdView>>> batches_;  // By their offsets.
};

}  // namespace jagrec::detail
