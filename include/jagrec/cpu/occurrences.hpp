#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <numeric>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include "jagrec/cpu/lookup_gradient.hpp"
#include "jagrec/ops/update.hpp"

namespace jagrec::detail {

/// One use of a table's row by one sample, which adds `scale` times `gradient` to that row's gradient.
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

/// Lists the uses of tables' rows from their sparse gradients. The terms of one lookup share a batch, which it checks
/// only once.
class OccurrenceLister {
 public:
  explicit OccurrenceLister(Scratch& scratch) : scratch_(scratch) {}

  /// Checks a term's batch, and bounds the number of uses. Every term comes here before any goes to `list`.
  Index most_uses(const SparseTerm<TensorRef>& term) {
    const IdView* batch = find(term);
    if (batch == nullptr) {
      batch = &batches_.emplace_back(&term, IdView(operation, term.bags, term.feature.key_count, scratch_)).second;
      batch->check_offsets();
    }
    const Index key = term.feature.key;
    if (!batch->is_deduplicated() || term.feature.reduction == Reduction::none) {
      return *batch->offsets(key + 1) - *batch->offsets(key);
    }
    Index uses = 0;
    for (Index sample = 0, samples = batch->stride(); sample < samples; ++sample) {
      const Index* const bag = batch->offsets(key) + batch->bag_of(key, sample);
      uses += bag[1] - bag[0];
    }
    return uses;
  }

  /// Writes the uses from `out` on, and returns their end. Threads may call it at once.
  Occurrence* list(const SparseTerm<TensorRef>& term, Index rows, Occurrence* out) const {
    const IdView& batch = *find(term);
    const float* const weights = batch.weights();
    const auto* const gradients = term.output_gradient.data<const float>();
    const Index stride = term.output_gradient.shape[1];
    const auto add = [&](Index output_row, Index i, Index row, float scale) {
      *out++ = {row, gradients + output_row * stride + term.feature.column,
                weights != nullptr ? scale * weights[i] : scale};
    };
    for_each_occurrence(batch, term.feature, rows, term.output_gradient.shape[0], add);
    return out;
  }

 private:
  static constexpr std::string_view operation = "Optimizer";

  const IdView* find(const SparseTerm<TensorRef>& term) const {
    const auto same = [](const TensorRef& a, const TensorRef& b) {
      return a.address == b.address && a.shape == b.shape;
    };
    for (const auto& [first_term, batch] : batches_) {
      if (first_term->feature.key_count == term.feature.key_count &&
          std::equal(term.bags.begin(), term.bags.end(), first_term->bags.begin(), same)) {
        return &batch;
      }
    }
    return nullptr;
  }

  Scratch& scratch_;
  std::vector<std::pair<const SparseTerm<TensorRef>*, IdView>> batches_;
};

}  // namespace jagrec::detail
