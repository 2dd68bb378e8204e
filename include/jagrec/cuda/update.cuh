#pragma once

#include <algorithm>
#include <cmath>
#include <map>
#include <span>
#include <vector>

#include "jagrec/cuda/primitives.cuh"
#include "jagrec/cuda/uses.cuh"

namespace jagrec::detail {
namespace device {

/// A tensor whose squares are summed by the blocks from `start` on.
struct SquaredTensor {
  Index start;
  const float* elements;
  Index count;
};

inline constexpr Index squares_per_block = 64 * block_threads;

/// Adds each tensor's squares to its zero in `sums`. The order varies, which is harmless since they are only a bound.
inline void sum_squares(const Cuda& cuda, List<SquaredTensor> tensors, Index blocks, double* sums) {
  for_each(cuda, blocks * block_threads, [=] __device__(Index thread) {
    const SquaredTensor& tensor = item_at(thread / block_threads, tensors);
    const Index first = (thread / block_threads - tensor.start) * squares_per_block;
    const Index last = within(tensor.count, first, first + squares_per_block);
    float sum = 0;
#pragma unroll 8
    for (Index i = first + threadIdx.x; i < last; i += block_threads) sum += tensor.elements[i] * tensor.elements[i];
    sum = block_sum(sum);
    if (threadIdx.x == 0) atomicAdd(sums + (&tensor - tensors.items), double{sum});
  });
}

/// What bounds a step's gradients, gathered on the device so that the host waits for it once.
class GradientBounds {
 public:
  /// Queues the norms.
  GradientBounds(const Cuda& cuda, Scratch& scratch, std::span<const ParameterUpdate> updates)
      : cuda_(cuda), updates_(updates) {
    std::vector<SquaredTensor> tensors;
    Index blocks = 0;
    for (const ParameterUpdate& update : updates) {
      update.for_each_bounding_tensor([&](const TensorRef& tensor) {
        if (!place_of_.try_emplace(tensor.address, updates.size() + tensors.size()).second) return;
        tensors.push_back({blocks, tensor.data<const float>(), tensor.shape.numel()});
        blocks += divide_up(tensor.shape.numel(), squares_per_block);
      });
    }
    sums_ = scratch.take<double>(sum_count(), cuda);
    cuda.fill_zero(sums_, sum_count() * sizeof(double));
    sum_squares(cuda, upload(cuda, scratch, tensors), blocks, sums_ + updates.size());
  }

  /// Where the scales of an update's uses are to be added.
  double* scales(Index update) const { return sums_ + update; }

  /// Waits, and throws for any fault that kernels have found, or a gradient that is too great.
  void check() const {
    const std::vector<double> sums = download(cuda_, sums_, sum_count());
    std::vector<double> greatest(updates_.size());
    for (std::size_t i = 0; i < updates_.size(); ++i) {
      updates_[i].for_each_bounding_tensor([&](const TensorRef& tensor) {
        const double norm = std::sqrt(sums[place_of_.at(tensor.address)]);
        check_gradient_bound(updates_[i].name, norm);
        greatest[i] = std::max(greatest[i], norm);
      });
    }
    for (std::size_t i = 0; i < updates_.size(); ++i) {
      if (updates_[i].must_be_bounded) check_gradient_bound(updates_[i].name, sums[i] * greatest[i]);
    }
  }

 private:
  Index sum_count() const { return std::ssize(updates_) + std::ssize(place_of_); }

  const Cuda& cuda_;
  std::span<const ParameterUpdate> updates_;
  std::map<const void*, std::size_t> place_of_;  // The tables of a collection share one output gradient.
  double* sums_;                                 // Each update's scales, and then each tensor's squares.
};

/// A parameter with a dense gradient, which the blocks from `start` on update.
struct DenseParameter : Parameter {
  const float* gradient;
  int lanes;
};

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
inline void apply_updates(const Cuda& cuda, std::span<const ParameterUpdate> updates, Scratch& scratch) {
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

  for (const device::SumLevel& level : levels) device::run_level(cuda, level);
  device::launch(cuda, &device::dense_update_kernel<>, dense_blocks, dense_list);
}

}  // namespace jagrec::detail
