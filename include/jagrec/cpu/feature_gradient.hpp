#pragma once

#include <algorithm>
#include <cstddef>
#include <numeric>
#include <span>

#include "jagrec/cpu/jagged_view.hpp"
#include "jagrec/ops/lookup.hpp"

namespace jagrec::detail {

/// The gradient of the rows that one feature looked up.
class FeatureGradient {
 public:
  /// `batch` must have been checked. The samples that share a stored bag have their gradients summed here, so that the
  /// backward pass too does that bag's work once.
  FeatureGradient(const JaggedView& batch, const FeaturePlacement& feature, const TensorRef& incoming, Index width,
                  Scratch& scratch)
      : batch_(batch),
        feature_(feature),
        gradients_(incoming.data<const float>() + (incoming.shape[0] > 0 ? feature.column : 0)),
        stride_(incoming.shape[1]) {
    if (batch.has_bags_in_order(feature.key) || feature.reduction == Reduction::none) return;
    const std::span<double> sums = scratch.take<double>(checked_mul(batch.bag_count(feature.key), width));
    samples_ = scratch.take<Index>(batch.bag_count(feature.key));
    std::ranges::fill(sums, 0);
    std::ranges::fill(samples_, 0);
    for (Index sample = 0; sample < incoming.shape[0]; ++sample) {
      const Index bag = batch.bag_of(feature.key, sample);
      ++samples_[bag];
      for (Index i = 0; i < width; ++i) sums[bag * width + i] += gradients_[sample * stride_ + i];
    }
    float* const narrowed = scratch.take<float>(std::ssize(sums)).data();
    convert(DType::float64, sums.data(), DType::float32, narrowed, std::ssize(sums));
    gradients_ = narrowed;
    stride_ = width;
  }

  Index most_uses() const { return batch_.first_value(feature_.key + 1) - batch_.first_value(feature_.key); }

  /// The id's own weight, or 1.
  float weight_of(const IdUse& use) const { return weights_ != nullptr ? weights_[use.position] : 1; }

  /// Calls `visit(IdUse)` for each id that reached the output.
  template <class Visit>
  [[gnu::always_inline]] void for_each_use(Index table_rows, const Visit& visit) const {
    const Integers ids = batch_.ids();
    const Integers offsets = batch_.offsets(feature_.key);
    const auto is_good = [table_rows](Index id) { return is_row(id, table_rows); };
    const Index first = offsets[0];
    for (Index bag = 0, bags = batch_.bag_count(feature_.key); bag < bags; ++bag) {
      const Index samples = samples_.empty() ? 1 : samples_[bag];
      const Index begin = offsets[bag];
      const Index end = samples > 0 ? offsets[bag + 1] : begin;
      float scale = 1;
      if (feature_.reduction == Reduction::mean) {
        Index length = end - begin;
        for (Index i = begin; feature_.bad_ids == BadIds::skip && i < end; ++i) length -= is_good(ids[i]) ? 0 : 1;
        scale /= static_cast<float>(std::max<Index>(length, 1));
      }
      for (Index i = begin; i < end; ++i) {
        Index id = ids[i];
        if (!is_good(id)) [[unlikely]] {
          if (feature_.bad_ids == BadIds::skip) continue;
          if (feature_.bad_ids == BadIds::throw_error) reject_id_in_gradient(id, table_rows);
          id = 0;
        }
        const Index output_row = feature_.reduction == Reduction::none ? i - first : bag;
        visit(IdUse{i, id, scale, gradients_ + output_row * stride_, samples});
      }
    }
  }

 private:
  JaggedView batch_;
  const float* weights_ = batch_.weights();
  FeaturePlacement feature_;
  const float* gradients_;
  Index stride_;
  std::span<Index> samples_;  // For each stored bag; empty if each has one.
};

}  // namespace jagrec::detail
