// The pooling kernel, written once and included in a namespace for each instruction set. JAGREC_TARGET is that set's
// function attribute, which a template parameter cannot carry. `Lanes` supplies the vector type and its operations.

/// Pools each bag into `N` vector registers. A row wider than that is pooled a block at a time. Where the width is
/// not a whole number of vectors or blocks, the last one is moved left to overlap its neighbour: the columns they
/// share get the same value twice, and nothing is masked or read past the row.
template <class Lanes, int N>
JAGREC_TARGET bool pool_bags(const BagRun& given) {
  const BagRun run = given;  // A copy cannot alias the output, so it stays in registers.
  const auto rows = static_cast<std::uint64_t>(run.rows);
  const Index block_width = std::min<Index>(N * Lanes::count, run.width);
  const Index last_vector = block_width - Lanes::count;
  const Index stop = run.offsets[run.bags];

  for (Index bag = 0, begin = run.offsets[0]; bag < run.bags; ++bag) {
    const Index end = run.offsets[bag + 1];
    if (end < begin || end > stop) return false;

    for (Index block = 0; block < run.width; block += block_width) {
      const Index column = std::min(block, run.width - block_width);
      const float* const table = run.table + column;
      typename Lanes::Vector sums[N] = {};

      for (Index i = begin; i < end; ++i) {
        const auto id = static_cast<std::uint64_t>(run.ids[i]);
        if (id >= rows) return false;
        if (run.lookahead > 0 && i + run.lookahead < stop) {
          const float* const ahead = table + std::min<std::uint64_t>(run.ids[i + run.lookahead], rows - 1) * run.width;
          JAGREC_UNROLL for (int at = 0; at < (N - 1) * Lanes::count + 1; at += 16) __builtin_prefetch(ahead + at);
          __builtin_prefetch(ahead + block_width - 1);
        }
        const float* const row = table + id * run.width;
        const float weight = run.weights[i * run.weight_stride];
        JAGREC_UNROLL for (int v = 0; v < N; ++v) {
          sums[v] = Lanes::multiply_add(Lanes::load(row + (v == N - 1 ? last_vector : v * Lanes::count)), weight, sums[v]);
        }
      }

      if (run.mean && end - begin > 1) {
        JAGREC_UNROLL for (int v = 0; v < N; ++v) sums[v] = sums[v] / static_cast<float>(end - begin);
      }
      float* const out = run.out + bag * run.out_stride + column;
      JAGREC_UNROLL for (int v = 0; v < N; ++v) {
        float* const to = out + (v == N - 1 ? last_vector : v * Lanes::count);
        run.stream ? Lanes::stream(to, sums[v]) : Lanes::store(to, sums[v]);
      }
    }
    begin = end;
  }
  if (run.stream) Lanes::finish_streaming();
  return true;
}

/// The kernel for rows of `width`, which is at least one vector.
template <class Lanes>
PoolKernel kernel_for(Index width) {
  static constexpr auto kernels = []<int... N>(std::integer_sequence<int, N...>) {
    return std::array<PoolKernel, sizeof...(N)>{&pool_bags<Lanes, N + 1>...};
  }(std::make_integer_sequence<int, Lanes::most_per_block>{});
  const Index vectors = (width + Lanes::count - 1) / Lanes::count;
  if (vectors <= Lanes::most_per_block) return kernels[vectors - 1];
  const Index blocks = (vectors + Lanes::most_per_block - 1) / Lanes::most_per_block;
  return kernels[(vectors + blocks - 1) / blocks - 1];
}
