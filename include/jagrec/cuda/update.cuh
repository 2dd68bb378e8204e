#pragma once

#include <algorithm>
#include <optional>
#include <span>
#include <vector>

#include "jagrec/cuda/primitives.cuh"
#include "jagrec/cuda/step_checks.cuh"
#include "jagrec/cuda/uses.cuh"

namespace jagrec::detail {
namespace device {

template <bool IsWhole>
__device__ void update_dense_row(const DenseParameter& parameter, Index row, int lane) {
  const QuadAccess<IsWhole> quads{parameter.width};
  RowUpdate<IsWhole>(parameter, row, lane, parameter.lanes).run([&](Index column) {
    return quads.load(parameter.gradient + row * parameter.width, column);
  });
}

template <int Threads = block_threads>
__global__ void __launch_bounds__(Threads) dense_update_kernel(List<DenseParameter> parameters) {
  const DenseParameter& parameter = item_at(blockIdx.x, parameters);
  const Index row = (thread_number() - parameter.start * Threads) / parameter.lanes;
  const int lane = static_cast<int>(threadIdx.x) % parameter.lanes;
  if (row >= parameter.rows) return;
  parameter.has_whole_quads ? update_dense_row<true>(parameter, row, lane)
                            : update_dense_row<false>(parameter, row, lane);
}

}  // namespace device

/// What ops/update.hpp declares for the Cpu. A warp takes each row, at the first of its uses. It waits.
inline double sparse_squared_norm(const Cuda& cuda, const ParameterUpdate& update, Scratch& scratch) {
  double* const scales = scratch.take<double>(1, cuda);
  cuda.fill_zero(scales, sizeof(double));
  device::UseCollector uses(cuda, scratch);
  uses.add_table(update, scales);
  const device::UseList list = uses.sort().front().list;
  const Index width = update.weight.shape[1];
  float* const squares = scratch.take<float>(list.count + 1, cuda);
  device::for_each(cuda, list.count * device::warp_threads, [=] __device__(Index thread) {
    const Index first = thread / device::warp_threads;
    const device::Word row = list.rows[first];
    const bool leads = row != device::no_key && (first == 0 || list.rows[first - 1] != row);
    float own = 0;
    for (Index column = thread % device::warp_threads; leads && column < width; column += device::warp_threads) {
      float sum = 0;
      for (Index i = first; i < list.count && list.rows[i] == row; ++i) {
        const device::Use& use = list.uses[list.origins[i]];
        sum = fmaf(use.scale, use.gradient[column], sum);
      }
      own = fmaf(sum, sum, own);
    }
    own = device::group_sum(own, device::warp_threads);
    if (thread % device::warp_threads == 0) squares[first] = own;
  });
  sum_down(cuda, scratch, {{DType::float32, {list.count}}, squares}, {{DType::float32, {}}, squares + list.count}, 1);
  return device::download(cuda, squares + list.count, 1).front();
}

/// Updates every parameter, or throws with none changed: it waits for all that can fail, and then queues the writes. A
/// table's gradient is never stored; each of its rows is summed and applied at once.
///
/// With a `step` on the device it does not wait, and the device decides whether to write.
inline void apply_updates(const Cuda& cuda, std::span<const ParameterUpdate> updates, Scratch& scratch,
                          const std::optional<StepOnDevice>& step = std::nullopt) {
  const device::GradientBounds bounds(cuda, scratch, updates);
  device::UseCollector uses(cuda, scratch);
  std::vector<device::DenseParameter> dense;
  Index dense_blocks = 0;
  for (Index i = 0; i < std::ssize(updates); ++i) {
    const ParameterUpdate& update = updates[i];
    if (!update.sparse.empty()) uses.add_table(update, bounds.scales(i));
    if (!update.dense.present() || update.dense.bytes() == 0) continue;
    device::Parameter parameter = device::parameter_of(update, dense_blocks);
    parameter.has_whole_quads = parameter.has_whole_quads && device::is_aligned(update.dense.address);
    const int lanes = device::lanes_for(device::divide_up(parameter.width, device::quad_size));
    dense.push_back({parameter, update.dense.data<const float>(), lanes});
    dense_blocks += device::blocks_for(parameter.rows * lanes);
  }
  const std::vector<device::SumLevel> levels = uses.sort();
  const device::List<device::DenseParameter> dense_list = device::upload(cuda, scratch, dense);
  bounds.check();
  if (step) {
    device::begin_step(cuda, *step, levels.front().tables, dense_list);
  } else if (std::ranges::any_of(updates, &ParameterUpdate::must_be_bounded)) {
    cuda.synchronize();
  }

  for (const device::SumLevel& level : levels) device::run_level(cuda, level);
  device::launch(cuda, &device::dense_update_kernel<>, dense_blocks, dense_list);
}

}  // namespace jagrec::detail
