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
  FeatureGradient(const IdView& batch, const FeaturePlacement& feature, const TensorRef& incoming, Index width,
                  Scratch& scratch)
      : batch_(batch),
        feature_(feature),
        gradients_(incoming.data<const float>() + (incoming.shape[0] > 0 ? feature.column : 0)),
        stride_(incoming.shape[1]) {
    if (!batch.is_deduplicated() || feature.reduction == Reduction::none) return;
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

  Index most_uses() const { return *batch_.offsets(feature_.key + 1) - *batch_.offsets(feature_.key); }

  /// The id's own weight, or 1.
  float weight_of(const IdUse& use) const { return batch_.is_weighted() ? batch_.weights()[use.position] : 1; }

  /// Calls `visit(IdUse)` for each id that reached the output.
  template <class Visit>
  void for_each_use(Index table_rows, const Visit& visit) const {
    const Index* const ids = batch_.ids();
    const Index* const offsets = batch_.offsets(feature_.key);
    const auto is_good = [table_rows](Index id) { return is_row(id, table_rows); };
    for (Index bag = 0; bag < batch_.bag_count(feature_.key); ++bag) {
      const Index samples = samples_.empty() ? 1 : samples_[bag];
      const Index begin = offsets[bag];
      const Index end = samples > 0 ? offsets[bag + 1] : begin;
      float scale = 1;
      if (feature_.reduction == Reduction::mean) {
        const Index length =
            feature_.bad_ids == BadIds::skip ? std::count_if(ids + begin, ids + end, is_good) : end - begin;
        scale /= static_cast<float>(std::max<Index>(length, 1));
      }
      for (Index i = begin; i < end; ++i) {
        if (!is_good(ids[i]) && feature_.bad_ids == BadIds::skip) continue;
        if (!is_good(ids[i]) && feature_.bad_ids == BadIds::throw_error) reject_id_in_gradient(ids[i], table_rows);
        const Index output_row = feature_.reduction == Reduction::none ? i - offsets[0] : bag;
        visit(IdUse{i, is_good(ids[i]) ? ids[i] : 0, scale, gradients_ + output_row * stride_, samples});
      }
    }
  }

 private:
  IdView batch_;
  FeaturePlacement feature_;
  const float* gradients_;
  Index stride_;
  std::span<Index> samples_;  // For each stored bag; empty if each has one.
};

}  // namespace jagrec::detail
