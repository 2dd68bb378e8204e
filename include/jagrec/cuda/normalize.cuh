#pragma once

#include <cmath>
#include <limits>

#include "jagrec/cuda/elementwise.cuh"
#include "jagrec/ops/normalize.hpp"

// A group of neighbouring threads takes each line.
namespace jagrec::detail {
namespace device {

/// A lane has enough elements to pay for its group's sums. If a line's lie apart, it is the threads of neighbouring
/// lines whose loads coalesce, so only a long one is shared.
inline int lanes_for_line(Index length, Index step) { return lanes_for(divide_up(length, step == 1 ? 8 : 64)); }

/// A row is normalised as (x − center) · scale.
struct RowMoments {
  float center;
  float scale;
};

/// For all `lanes` threads of the row at `x` to call.
__device__ inline RowMoments measure_row(const NormRows& norm, const float* x, Index lane, int lanes) {
  const auto count = static_cast<double>(norm.width);
  double sum = 0;
  for (Index i = lane; norm.centers && i < norm.width; i += lanes) sum += x[i];
  const auto center = static_cast<float>(group_sum(sum, lanes) / count);
  double squares = 0;
  for (Index i = lane; i < norm.width; i += lanes) squares += (x[i] - center) * (x[i] - center);
  return {center, 1 / sqrtf(static_cast<float>(group_sum(squares, lanes) / count) + norm.epsilon)};
}

}  // namespace device

inline void softmax_lines(const Cuda& cuda, const SoftmaxLines& softmax, const KernelCall& call) {
  const auto* const x = call.operands[0].data<const float>();
  auto* const y = call.outputs[0].data<float>();
  const Lines lines = softmax.lines;
  const bool takes_log = softmax.takes_log;
  const int lanes = device::lanes_for_line(lines.length, lines.step);
  const float lowest = -std::numeric_limits<float>::infinity();
  device::for_each(cuda, lines.count * lanes, [=] __device__(Index thread) {
    const Index start = lines.start(thread / lanes);
    const Index first = start + thread % lanes * lines.step;
    const Index end = start + lines.length * lines.step;
    const Index step = lanes * lines.step;
    float top = lowest;
    for (Index i = first; i < end; i += step) top = fmaxf(top, x[i]);
    for (int distance = lanes / 2; distance > 0; distance /= 2) {
      top = fmaxf(top, __shfl_xor_sync(device::group_mask(lanes), top, distance, lanes));
    }
    double own = 0;
    for (Index i = first; i < end; i += step) own += device::scalar::exp(x[i] - top);
    const auto total = static_cast<float>(device::group_sum(own, lanes));
    const float log_total = device::scalar::log(total);
    for (Index i = first; i < end; i += step) {
      y[i] = takes_log ? x[i] - top - log_total : device::scalar::exp(x[i] - top) / total;
    }
  });
}

inline void normalize_rows(const Cuda& cuda, const NormRows& norm) {
  const int lanes = device::lanes_for_line(norm.width, 1);
  device::for_each(cuda, norm.rows * lanes, [=] __device__(Index thread) {
    const Index start = thread / lanes * norm.width;
    const float* const x = norm.x + start;
    const auto [center, scale] = device::measure_row(norm, x, thread % lanes, lanes);
    for (Index i = thread % lanes; i < norm.width; i += lanes) {
      const float weighted = (x[i] - center) * scale * (norm.weight != nullptr ? norm.weight[i] : 1);
      norm.y[start + i] = weighted + (norm.bias != nullptr ? norm.bias[i] : 0);
    }
  });
}

inline void differentiate_rows(const Cuda& cuda, const NormRows& norm, const float* incoming, float* weight_terms) {
  const int lanes = device::lanes_for_line(norm.width, 1);
  device::for_each(cuda, norm.rows * lanes, [=] __device__(Index thread) {
    const Index start = thread / lanes * norm.width;
    const float* const x = norm.x + start;
    float* const y = norm.y + start;
    const auto [center, scale] = device::measure_row(norm, x, thread % lanes, lanes);
    double sum = 0;
    double sum_along = 0;
    for (Index i = thread % lanes; i < norm.width; i += lanes) {
      const float unit = (x[i] - center) * scale;
      float g = incoming[start + i];
      if (weight_terms != nullptr) {
        weight_terms[start + i] = g * unit;
        g *= norm.weight[i];
      }
      y[i] = g;
      sum += g;
      sum_along += g * unit;
    }
    const auto count = static_cast<double>(norm.width);
    const float mean = norm.centers ? static_cast<float>(device::group_sum(sum, lanes) / count) : 0;
    const auto mean_along = static_cast<float>(device::group_sum(sum_along, lanes) / count);
    for (Index i = thread % lanes; i < norm.width; i += lanes) {
      y[i] = (y[i] - mean - (x[i] - center) * scale * mean_along) * scale;
    }
  });
}

}  // namespace jagrec::detail
