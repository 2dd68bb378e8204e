#pragma once

#include <algorithm>

#include "jagrec/cuda/interaction.cuh"

// A vector's gradient is the sum of its sample's other vectors, each times the gradient of their product.
namespace jagrec::detail {
namespace device {

/// A team of threads takes some columns of one panel's gradients: a group of `lanes` for each tile, and a quad a lane.
struct InteractionGradientLaunch {
  InteractionVectors vectors;
  InteractionVectors gradients;
  const float* incoming;
  Index columns;
  Index samples;
  int lanes = std::max(lanes_for(divide_up(vectors.width, quad_size)), bank_quads);
  Index spans = divide_up(vectors.width, lanes* quad_size);  // Of columns, that a vector is cut into.
  int teams_per_block = block_threads / (vectors.tiles * lanes);

  constexpr Index teams() const { return samples * vectors.panels * spans; }
};

/// One thread's share of a team's work, on one staged panel after another.
template <bool IsWhole>
class TileGradient {
 public:
  /// For each team, a panel's vectors; for each group, the factors of each of those in its tile's gradients.
  struct Staged {
    alignas(vector_bytes) float vectors[block_threads * tile_size][quad_size];
    alignas(vector_bytes) float factors[block_threads * tile_size][tile_size];
  };

  __device__ explicit TileGradient(const InteractionGradientLaunch& launch) : launch_(launch) {
    const InteractionVectors& vectors = launch.vectors;
    const int group = static_cast<int>(threadIdx.x) / launch.lanes;
    const int own_team = group / vectors.tiles;
    const Index team = Index{blockIdx.x} * launch.teams_per_block + own_team;
    const Index panel = team / launch.spans;
    lane_ = static_cast<int>(threadIdx.x) - group * launch.lanes;
    in_panel_ = (group - own_team * vectors.tiles) * tile_size;
    first_quad_ = own_team * vectors.panel_size() * launch.lanes + lane_;
    first_factors_ = group * vectors.panel_size();
    sample_ = panel / vectors.panels;
    first_ = (panel - sample_ * vectors.panels) * vectors.panel_size() + in_panel_;
    column_ = ((team - panel * launch.spans) * launch.lanes + lane_) * quad_size;
    has_team_ = own_team < launch.teams_per_block && sample_ < launch.samples;
    if (has_quad() && first_ == 0) sums_[0] = quads().load_each(incoming(), DType::float32, column_);
  }

  /// Stages the thread's share of the `count` vectors from `start` on.
  __device__ void stage(Index start, int count, Staged& staged) const {
    if (!has_team_) return;
    Quad loaded[tile_size];
#pragma unroll
    for (int i = 0; i < tile_size; ++i) {
      const bool exists = has_quad() && in_panel_ + i < count;
      loaded[i] = exists ? quads().load(launch_.vectors(sample_, start + in_panel_ + i), column_) : Quad{};
    }
#pragma unroll 1
    for (int j = lane_; j < count; j += launch_.lanes) {
      set_shared_quad(staged.factors[first_factors_ + j], factors_of(start + j));
    }
#pragma unroll
    for (int i = 0; i < tile_size; ++i) set_shared_quad(staged.vectors[quad_of(in_panel_ + i)], loaded[i]);
  }

  __device__ void add(int count, const Staged& staged) {
    if (!has_quad()) return;
#pragma unroll 4
    for (int j = 0; j < count; ++j) {
      const Quad vector = shared_quad(staged.vectors[quad_of(j)]);
      const Quad factors = shared_quad(staged.factors[first_factors_ + j]);
#pragma unroll
      for (int i = 0; i < tile_size; ++i) sums_[i].add(factors.numbers[i], vector);
    }
  }

  __device__ void store() const {
#pragma unroll
    for (int i = 0; i < tile_size; ++i) {
      if (has_quad() && first_ + i < launch_.vectors.count) {
        quads().store(launch_.gradients(sample_, first_ + i), column_, sums_[i]);
      }
    }
  }

 private:
  __device__ QuadAccess<IsWhole> quads() const { return {launch_.vectors.width}; }
  __device__ bool has_quad() const { return has_team_ && column_ < launch_.vectors.width; }
  __device__ int quad_of(int vector) const { return first_quad_ + vector * launch_.lanes; }
  __device__ const float* incoming() const { return launch_.incoming + sample_ * launch_.columns; }

  /// The gradients of the products of a vector with those of the tile, or zeros where there is no such product.
  __device__ Quad factors_of(Index other) const {
    const InteractionVectors& vectors = launch_.vectors;
    const Index as_first = vectors.column_of(other, first_);
    Index as_second = vectors.column_of(first_, other);
    Quad factors{};
#pragma unroll
    for (int i = 0; i < tile_size; ++i) {
      const Index own = first_ + i;
      if (own != other && own < vectors.count) {
        factors.numbers[i] = __ldg(incoming() + (other < own ? as_first + i : as_second));
      }
      as_second += vectors.count - own - 2;
    }
    return factors;
  }

  const InteractionGradientLaunch& launch_;
  Index sample_;
  Index first_;  // The tile's first vector, in its sample.
  Index column_;
  int lane_;
  int in_panel_;  // That vector, in its panel.
  int first_quad_;
  int first_factors_;
  bool has_team_;
  Quad sums_[tile_size]{};
};

template <bool IsWhole>
__global__ void __launch_bounds__(block_threads, IsWhole ? 3 : 2)
    interaction_gradient_kernel(const __grid_constant__ InteractionGradientLaunch launch) {
  __shared__ typename TileGradient<IsWhole>::Staged staged;
  const InteractionVectors& vectors = launch.vectors;
  TileGradient<IsWhole> tile(launch);
#pragma unroll 1
  for (Index start = 0; start < vectors.count; start += vectors.panel_size()) {
    const auto count = static_cast<int>(within(vectors.count - start, 0, vectors.panel_size()));
    if (start > 0) __syncthreads();
    tile.stage(start, count, staged);
    __syncthreads();
    tile.add(count, staged);
  }
  tile.store();
}

}  // namespace device

inline void kernel(const InteractionGradient& /*op*/, const Cuda& cuda, const KernelCall& call) {
  const TensorRef& incoming = call.operands[2];
  const device::InteractionGradientLaunch work{.vectors = {call.operands[0], call.operands[1]},
                                               .gradients = {call.outputs[0], call.outputs[1]},
                                               .incoming = incoming.data<const float>(),
                                               .columns = incoming.shape[1],
                                               .samples = incoming.shape[0]};
  const bool is_whole = work.vectors.has_whole_quads() && work.gradients.has_whole_quads();
  device::launch(cuda,
                 is_whole ? &device::interaction_gradient_kernel<true> : &device::interaction_gradient_kernel<false>,
                 device::divide_up(work.teams(), work.teams_per_block), work);
}

}  // namespace jagrec::detail
