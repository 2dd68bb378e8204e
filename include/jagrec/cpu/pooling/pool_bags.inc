// The pooling kernel, written once and included in a namespace for each instruction set. JAGREC_TARGET is that set's
// function attribute, which a template parameter cannot carry. `Lanes` supplies the vector type and its operations.

/// Pools each bag into `N` vector registers. Where the width is not a whole number of vectors or blocks, the last one
/// is moved left to overlap its neighbour: the columns they share get the same value twice, and nothing is masked or
/// read past the row.
template <class Lanes, int N, RowKind Kind>
JAGREC_TARGET bool pool_bags(const BagRun& given) {
  const BagRun run = given;  // A copy cannot alias the output, so it stays in registers.
  const Index width = Kind == RowKind::plain ? N * Lanes::count : run.width;
  const Index block_width = Kind == RowKind::wide ? N * Lanes::count : width;
  const auto vector_at = [=](int v) { return v == N - 1 ? block_width - Lanes::count : v * Lanes::count; };
  const Index stop = run.offsets[run.bags];
  const Index prefetch_stop = run.lookahead > 0 ? stop - run.lookahead : 0;

  float* out = run.out;
  for (const Index* bag = run.offsets; bag != run.offsets + run.bags; ++bag, out += run.out_stride) {
    const Index begin = bag[0];
    const Index end = bag[1];
    if (end < begin || end > stop) return false;

    Index block = 0;
    do {
      const Index column = std::min(block, width - block_width);
      const float* const table = run.table + column;
      typename Lanes::Vector sums[N] = {};

      for (Index i = begin; i < end; ++i) {
        const Index id = run.ids[i];
        if (static_cast<std::uint64_t>(id) >= static_cast<std::uint64_t>(run.rows)) return false;
        if (i < prefetch_stop) prefetch_row<N * Lanes::count>(table, run.ids[i + run.lookahead], width);
        const float* const row = table + id * width;
        if constexpr (Kind == RowKind::plain) {
          JAGREC_UNROLL for (int v = 0; v < N; ++v) sums[v] += Lanes::load(row + vector_at(v));
        } else {
          const float weight = run.weights[i * run.weight_stride];
          JAGREC_UNROLL for (int v = 0; v < N; ++v) sums[v] =
              Lanes::multiply_add(Lanes::load(row + vector_at(v)), weight, sums[v]);
        }
      }

      if (run.mean && end - begin > 1) {
        JAGREC_UNROLL for (int v = 0; v < N; ++v) sums[v] /= static_cast<float>(end - begin);
      }
      if (run.stream) {
        JAGREC_UNROLL for (int v = 0; v < N; ++v) Lanes::stream(out + column + vector_at(v), sums[v]);
      } else {
        JAGREC_UNROLL for (int v = 0; v < N; ++v) Lanes::store(out + column + vector_at(v), sums[v]);
      }
      block += block_width;
    } while (Kind == RowKind::wide && block < width);
  }
  if (run.stream) Lanes::finish_streaming();
  return true;
}

/// The kernel for a number of vectors from `Least` to `Most`.
template <class Lanes, RowKind Kind, int Least, int Most>
PoolKernel kernel_of_size(Index vectors) {
  static constexpr auto kernels = []<int... I>(std::integer_sequence<int, I...>) {
    return std::array<PoolKernel, sizeof...(I)>{&pool_bags<Lanes, Least + I, Kind>...};
  }(std::make_integer_sequence<int, Most - Least + 1>{});
  return kernels[vectors - Least];
}

/// The kernel for a run whose rows are at least one vector wide.
template <class Lanes>
PoolKernel kernel_for(const BagRun& run) {
  constexpr int most = 8;  // Half of AVX2's registers; enough to keep its adders busy.
  const Index vectors = (run.width + Lanes::count - 1) / Lanes::count;
  if (vectors > most) {
    // Blocks of equal size overlap least, and each then has more than half of the most vectors.
    const Index blocks = (vectors + most - 1) / most;
    return kernel_of_size<Lanes, RowKind::wide, most / 2 + 1, most>((vectors + blocks - 1) / blocks);
  }
  if constexpr (Lanes::has_plain_kernels) {
    if (run.weight_stride == 0 && run.width % Lanes::count == 0)
      return kernel_of_size<Lanes, RowKind::plain, 1, most>(vectors);
  }
  return kernel_of_size<Lanes, RowKind::general, 1, most>(vectors);
}
