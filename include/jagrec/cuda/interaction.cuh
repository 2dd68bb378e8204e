#pragma once

#include "jagrec/cuda/quads.cuh"
#include "jagrec/cuda/threads.cuh"
#include "jagrec/ops/interaction.hpp"

// An interaction's threads take tiles of four vectors, so that each number that they load is used four times.
namespace jagrec::detail {
namespace device {

inline constexpr int tile_size = 4;

/// Each sample's vectors: the dense one, and then the sparse ones.
struct InteractionVectors {
  float* dense;
  float* sparse;
  Index width;
  Index count;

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

  constexpr Index tiles() const { return divide_up(count, tile_size); }
  bool has_whole_quads() const { return width % quad_size == 0 && is_aligned(dense) && is_aligned(sparse); }
};

/// A group of threads multiplies two tiles of a sample, the second of which is not before the first.
template <bool IsWhole>
struct TileProducts {
  static constexpr int lanes = tile_size;

  InteractionVectors vectors;
  float* out;
  Index columns;

  constexpr Index pairs() const { return vectors.tiles() * (vectors.tiles() + 1) / 2; }

  __device__ void operator()(Index thread) const {
    const int lane = static_cast<int>(thread % lanes);
    const Index sample = thread / lanes / pairs();
    const Index pair = thread / lanes - sample * pairs();
    float* const row = out + sample * columns;
    for (Index k = pair * lanes + lane; k < vectors.width; k += pairs() * lanes) row[k] = vectors(sample, 0)[k];

    const auto pairs_before = [](Index tile) { return tile * (tile + 1) / 2; };
    const Index second = last_starting_by(pair, vectors.tiles(), pairs_before);
    const Index first_i = (pair - pairs_before(second)) * tile_size;
    const Index first_j = second * tile_size;
    float sums[tile_size][tile_size]{};
    multiply(sample, first_i, first_j, lane, sums);
#pragma unroll
    for (int i = 0; i < tile_size; ++i) {
      float own = 0;
#pragma unroll
      for (int j = 0; j < tile_size; ++j) {
        const float sum = group_sum(sums[i][j], lanes);
        if (j == lane) own = sum;
      }
      const Index j = first_j + lane;
      if (first_i + i < j && j < vectors.count) row[vectors.column_of(first_i + i, j)] = own;
    }
  }

  /// A lane's share of the products. The last vector stands for those past it.
  __device__ void multiply(Index sample, Index first_i, Index first_j, int lane,
                           float (&sums)[tile_size][tile_size]) const {
    const QuadAccess<IsWhole> quads{vectors.width};
    const float* left[tile_size];
    const float* right[tile_size];
#pragma unroll
    for (int i = 0; i < tile_size; ++i) {
      left[i] = vectors(sample, within(first_i + i, 0, vectors.count - 1));
      right[i] = vectors(sample, within(first_j + i, 0, vectors.count - 1));
    }
#pragma unroll 1
    for (Index column = lane * quad_size; column < vectors.width; column += lanes * quad_size) {
      Quad a[tile_size];
      Quad b[tile_size];
#pragma unroll
      for (int i = 0; i < tile_size; ++i) {
        a[i] = quads.load(left[i], column);
        b[i] = quads.load(right[i], column);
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
};

/// A thread sums one quad of the gradient of each vector of a tile.
template <bool IsWhole>
struct TileGradients {
  InteractionVectors vectors;
  InteractionVectors gradients;
  const float* incoming;
  Index columns;

  constexpr Index quads_in_row() const { return divide_up(vectors.width, quad_size); }

  __device__ void operator()(Index thread) const {
    const QuadAccess<IsWhole> quads{vectors.width};
    const Index column = thread % quads_in_row() * quad_size;
    const Index first = thread / quads_in_row() % vectors.tiles() * tile_size;
    const Index sample = thread / quads_in_row() / vectors.tiles();
    const float* const own = incoming + sample * columns;
    Quad sums[tile_size]{};
    if (first == 0) sums[0] = quads.load_each(own, DType::float32, column);
    const auto term = [&](Index j) { return quads.load(vectors(sample, j), column); };

    // A vector before the tile has its four products side by side, and each of the tile's has those after it so.
#pragma unroll 4
    for (Index j = 0; j < first; ++j) {
      const Quad vector = term(j);
      const float* const products = own + vectors.column_of(j, first);
#pragma unroll
      for (int i = 0; i < tile_size; ++i) sums[i].add(first + i < vectors.count ? __ldg(products + i) : 0, vector);
    }
    const float* later[tile_size];
#pragma unroll
    for (int i = 0; i < tile_size; ++i) later[i] = own + vectors.column_of(within(first + i, 0, vectors.count - 1), 0);
#pragma unroll
    for (int j = 0; j < tile_size; ++j) {
      if (first + j >= vectors.count) break;
      const Quad vector = term(first + j);
#pragma unroll
      for (int i = 0; i < tile_size; ++i) {
        if (i == j || first + i >= vectors.count) continue;
        sums[i].add(__ldg(i < j ? later[i] + first + j : later[j] + first + i), vector);
      }
    }
#pragma unroll 4
    for (Index j = first + tile_size; j < vectors.count; ++j) {
      const Quad vector = term(j);
#pragma unroll
      for (int i = 0; i < tile_size; ++i) sums[i].add(__ldg(later[i] + j), vector);
    }
#pragma unroll
    for (int i = 0; i < tile_size; ++i) {
      if (first + i < vectors.count) quads.store(gradients(sample, first + i), column, sums[i]);
    }
  }
};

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
  const auto run = [&](const auto& work) { device::for_each(cuda, out.shape[0] * work.pairs() * work.lanes, work); };
  if (vectors.has_whole_quads()) {
    run(device::TileProducts<true>{vectors, out.data<float>(), out.shape[1]});
  } else {
    run(device::TileProducts<false>{vectors, out.data<float>(), out.shape[1]});
  }
}

inline void kernel(const InteractionGradient& /*op*/, const Cuda& cuda, const KernelCall& call) {
  const device::InteractionVectors vectors(call.operands[0], call.operands[1]);
  const device::InteractionVectors gradients(call.outputs[0], call.outputs[1]);
  const TensorRef& incoming = call.operands[2];
  const auto run = [&](const auto& work) {
    device::for_each(cuda, incoming.shape[0] * vectors.tiles() * work.quads_in_row(), work);
  };
  if (vectors.has_whole_quads() && gradients.has_whole_quads()) {
    run(device::TileGradients<true>{vectors, gradients, incoming.data<const float>(), incoming.shape[1]});
  } else {
    run(device::TileGradients<false>{vectors, gradients, incoming.data<const float>(), incoming.shape[1]});
  }
}

}  // namespace jagrec::detail
