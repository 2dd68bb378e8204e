#pragma once

#include <algorithm>
#include <array>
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
  constexpr unsigned digit_bits = 8;
  constexpr std::uint64_t digits = 1U << digit_bits;
  for (unsigned shift = 0; static_cast<std::uint64_t>(rows - 1) >> shift != 0; shift += digit_bits) {
    const auto digit = [shift](const Occurrence& item) {
      return (static_cast<std::uint64_t>(item.row) >> shift) % digits;
    };
    std::array<Index, digits> starts{};
    for (const Occurrence& item : from) ++starts[digit(item)];
    std::exclusive_scan(starts.begin(), starts.end(), starts.begin(), Index{0});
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
