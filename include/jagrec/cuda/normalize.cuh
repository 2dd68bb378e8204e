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
    const auto count = static_cast<double>(norm.width);
    double sum = 0;
    for (Index i = thread % lanes; norm.centers && i < norm.width; i += lanes) sum += x[i];
    const auto center = static_cast<float>(device::group_sum(sum, lanes) / count);
    double squares = 0;
    for (Index i = thread % lanes; i < norm.width; i += lanes) squares += (x[i] - center) * (x[i] - center);
    const float scale = 1 / sqrtf(static_cast<float>(device::group_sum(squares, lanes) / count) + norm.epsilon);
    for (Index i = thread % lanes; i < norm.width; i += lanes) {
      const float weighted = (x[i] - center) * scale * (norm.weight != nullptr ? norm.weight[i] : 1);
      norm.y[start + i] = weighted + (norm.bias != nullptr ? norm.bias[i] : 0);
    }
  });
}

}  // namespace jagrec::detail
