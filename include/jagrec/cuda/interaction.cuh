#pragma once

#include <algorithm>

#include "jagrec/cuda/quads.cuh"
#include "jagrec/cuda/threads.cuh"
#include "jagrec/ops/interaction.hpp"

// A block stages the vectors of a few samples in shared memory, some columns at a time. A thread works on tiles of four
// vectors, so that each number that it reads there is used four times. A sample of more than 32 vectors is cut into
// equal panels, which are staged two at a time for the products and one at a time for the gradient.
namespace jagrec::detail {
namespace device {

inline constexpr int tile_size = 4;
/// Shared memory serves a quad to each of 8 neighbouring threads at once, unless two differ by a multiple of 8 quads.
inline constexpr int bank_quads = 8;

/// Each sample's vectors: the dense one, and then the sparse ones.
struct InteractionVectors {
  float* dense;
  float* sparse;
  Index width;
  Index count;
  Index panels = divide_up(count, bank_quads* tile_size);
  int tiles = static_cast<int>(divide_up(count, panels* tile_size));  // In a panel.

  InteractionVectors(const TensorRef& dense_features, const TensorRef& sparse_features)
      : dense(dense_features.data<float>()),
        sparse(sparse_features.data<float>()),
        width(dense_features.shape[1]),
        count(1 + sparse_features.shape[1] / width) {}

  __device__ float* operator()(Index sample, Index vector) const {
    return vector == 0 ? dense + sample * width : sparse + (sample * (count - 1) + vector - 1) * width;
  }

  /// The output's column for vectors i < j.
  __device__ Index column_of(Index i, Index j) const { return width + i * (2 * count - i - 1) / 2 + j - i - 1; }

  constexpr int panel_size() const { return tiles * tile_size; }
  bool has_whole_quads() const { return width % quad_size == 0 && is_aligned(dense) && is_aligned(sparse); }
};

__device__ inline Quad shared_quad(const float* from) {
  const float4 whole = *reinterpret_cast<const float4*>(from);
  return {{whole.x, whole.y, whole.z, whole.w}};
}

__device__ inline void set_shared_quad(float* to, const Quad& quad) {
  *reinterpret_cast<float4*>(to) = float4{quad.numbers[0], quad.numbers[1], quad.numbers[2], quad.numbers[3]};
}

/// Two of some things, of which the second is not before the first.
template <class Number>
struct Pair {
  Number first;
  Number second;

  /// The pairs are numbered 00, 01, 11, 02, 12, 22 and so on.
  __device__ static Pair numbered(Number number) {
    Pair pair{number, 0};
    while (pair.first > pair.second) pair.first -= ++pair.second;
    return pair;
  }
};

constexpr Index pair_count(Index things) { return things * (things + 1) / 2; }

/// A team of threads multiplies a pair of a sample's panels, with a thread for each pair of their tiles.
struct ProductLaunch {
  InteractionVectors vectors;
  float* out;
  Index columns;
  Index teams;

  /// Where a team's second panel begins among its staged vectors. A sample's only panel is staged once.
  constexpr int second_panel() const { return vectors.panels > 1 ? vectors.panel_size() : 0; }
  constexpr int staged_vectors() const { return second_panel() + vectors.panel_size(); }
  constexpr int tile_pairs() const {
    return vectors.panels > 1 ? vectors.tiles * vectors.tiles : static_cast<int>(pair_count(vectors.tiles));
  }

  /// Threads that read shared memory at once are of one team, and each staged vector has a thread.
  constexpr int team_threads() const {
    return static_cast<int>(divide_up(std::max(tile_pairs(), staged_vectors()), bank_quads)) * bank_quads;
  }
};

/// A row for each thread of a block: first some columns of a vector, and in the end its products with a panel.
struct StagedVectors {
  static constexpr int columns = bank_quads * quad_size;

  /// The products [begin, end) of a row go to the output, side by side from `first` on.
  struct Target {
    float* first;
    int begin;
    int end;
  };

  alignas(vector_bytes) float rows[block_threads][columns + quad_size];  // So that 8 rows in turn share no bank.
  const float* sources[block_threads];                                   // Null for a row of zeros.
  Target targets[block_threads];

  /// Stages the columns from `start` on. All the block's threads must call it.
  template <bool IsWhole>
  __device__ void fill(QuadAccess<IsWhole> quads, Index start) {
    constexpr int rows_at_once = block_threads / bank_quads;
    const int row = static_cast<int>(threadIdx.x) / bank_quads;
    const int column = static_cast<int>(threadIdx.x) % bank_quads * quad_size;
    Quad loaded[bank_quads];
#pragma unroll
    for (int i = 0; i < bank_quads; ++i) {
      const float* const source = sources[row + i * rows_at_once];
      loaded[i] = source != nullptr && start + column < quads.width ? quads.load(source, start + column) : Quad{};
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < bank_quads; ++i) set_shared_quad(&rows[row + i * rows_at_once][column], loaded[i]);
    __syncthreads();
  }

  /// Adds the products of two tiles, over `count` columns. A tile's rows are `step` apart, so that neighbouring tiles
  /// have neighbouring rows.
  __device__ void multiply(Pair<int> first_rows, int step, int count, float (&sums)[tile_size][tile_size]) const {
#pragma unroll 1
    for (int column = 0; column < count; column += quad_size) {
      Quad a[tile_size];
      Quad b[tile_size];
#pragma unroll
      for (int i = 0; i < tile_size; ++i) {
        a[i] = shared_quad(&rows[first_rows.first + i * step][column]);
        b[i] = shared_quad(&rows[first_rows.second + i * step][column]);
      }
#pragma unroll
      for (int n = 0; n < tile_size * tile_size * quad_size; ++n) {
        const int i = n % tile_size;
        const int j = n / tile_size % tile_size;
        const int k = n / tile_size / tile_size;
        sums[i][j] += a[i].numbers[k] * b[j].numbers[k];
      }
    }
  }

  /// A warp writes each row's products.
  __device__ void write_products() const {
    const int lane = static_cast<int>(threadIdx.x) % warp_threads;
#pragma unroll 4
    for (int row = static_cast<int>(threadIdx.x) / warp_threads; row < block_threads;
         row += block_threads / warp_threads) {
      const Target& target = targets[row];
      if (lane >= target.begin && lane < target.end) __stwb(target.first + (lane - target.begin), rows[row][lane]);
    }
  }
};

/// Says where the calling thread's row comes from and goes to, and copies its share of the dense vector.
__device__ inline void assign_row(const ProductLaunch& launch, Index team, int member, StagedVectors& staged) {
  const InteractionVectors& vectors = launch.vectors;
  const Index sample = team / pair_count(vectors.panels);
  const auto panels = Pair<Index>::numbered(team - sample * pair_count(vectors.panels));
  float* const out = launch.out + sample * launch.columns;
  if (panels.second == 0) {
    for (Index k = member; k < vectors.width; k += launch.team_threads()) out[k] = __ldg(vectors(sample, 0) + k);
  }
  const int size = vectors.panel_size();
  const Index second = panels.second * size;
  const Index vector = member < size ? panels.first * size + member : second + member - size;
  if (member >= launch.staged_vectors() || vector >= vectors.count) return;
  staged.sources[threadIdx.x] = vectors(sample, vector);
  const auto begin = static_cast<int>(within(vector + 1 - second, 0, size));
  const auto end = static_cast<int>(within(vectors.count - second, 0, size));
  if (member >= size || begin >= end) return;
  staged.targets[threadIdx.x] = {out + vectors.column_of(vector, second + begin), begin, end};
}

template <bool IsWhole>
__global__ void __launch_bounds__(block_threads, IsWhole ? 3 : 2)
    interaction_kernel(const __grid_constant__ ProductLaunch launch) {
  __shared__ StagedVectors staged;
  const InteractionVectors& vectors = launch.vectors;
  const int teams = block_threads / launch.team_threads();
  const int own_team = static_cast<int>(threadIdx.x) / launch.team_threads();
  const int first_row = own_team * launch.team_threads();
  const int member = static_cast<int>(threadIdx.x) - first_row;
  const Index team = Index{blockIdx.x} * teams + own_team;
  const bool has_team = own_team < teams && team < launch.teams;
  staged.sources[threadIdx.x] = nullptr;
  staged.targets[threadIdx.x] = {nullptr, 0, 0};
  if (has_team) assign_row(launch, team, member, staged);
  __syncthreads();

  const bool multiplies = has_team && member < launch.tile_pairs();
  const bool is_one_panel = vectors.panels == 1;
  const int step = vectors.tiles;
  const Pair<int> tiles = is_one_panel ? Pair<int>::numbered(member) : Pair<int>{member / step, member % step};
  float sums[tile_size][tile_size]{};
#pragma unroll 1
  for (Index start = 0; start < vectors.width; start += StagedVectors::columns) {
    staged.fill(QuadAccess<IsWhole>{vectors.width}, start);
    if (!multiplies) continue;
    staged.multiply({first_row + tiles.first, first_row + launch.second_panel() + tiles.second}, step,
                    static_cast<int>(within(vectors.width - start, 0, StagedVectors::columns)), sums);
  }
  __syncthreads();
#pragma unroll
  for (int n = 0; n < tile_size * tile_size; ++n) {
    const int i = tiles.first + n / tile_size * step;
    const int j = tiles.second + n % tile_size * step;
    // Within one panel, only this thread has the product of j and i.
    const bool swaps = is_one_panel && j < i;
    if (multiplies) staged.rows[first_row + (swaps ? j : i)][swaps ? i : j] = sums[n / tile_size][n % tile_size];
  }
  __syncthreads();
  staged.write_products();
}

}  // namespace device

inline void kernel(const Dot& /*op*/, const Cuda& cuda, const KernelCall& call) {
  const auto* const a = call.operands[0].data<const float>();
  const auto* const b = call.operands[1].data<const float>();
  auto* const dots = call.outputs[0].data<float>();
  const Index width = call.operands[0].shape[1];
  const int lanes = device::lanes_for(width);
  device::for_each(cuda, call.outputs[0].shape[0] * lanes, [=] __device__(Index thread) {
    const Index row = thread / lanes;
    float sum = 0;
    for (Index i = row * width + thread % lanes; i < (row + 1) * width; i += lanes) sum += a[i] * b[i];
    sum = device::group_sum(sum, lanes);
    if (thread % lanes == 0) dots[row] = sum;
  });
}

inline void kernel(const Interaction& /*op*/, const Cuda& cuda, const KernelCall& call) {
  const device::InteractionVectors vectors(call.operands[0], call.operands[1]);
  const TensorRef& out = call.outputs[0];
  const device::ProductLaunch work{vectors, out.data<float>(), out.shape[1],
                                   out.shape[0] * device::pair_count(vectors.panels)};
  device::launch(cuda,
                 vectors.has_whole_quads() ? &device::interaction_kernel<true> : &device::interaction_kernel<false>,
                 device::divide_up(work.teams, device::block_threads / work.team_threads()), work);
}

}  // namespace jagrec::detail
