// The pooling kernel. See simd/for_each_set.inc.

/// `pool_bags` for unweighted fp32 bags of one id, and rows of whole vectors. So short a loop keeps more rows in
/// flight: 1.7 times as fast at width 16.
template <int N>
JAGREC_TARGET Index copy_rows(const BagRun run, Index column) {
  const Index stride = run.table.row_bytes;
  const std::byte* const table = run.table.first + column * sizeof(float);
  float* out = run.out;
  for (Index i = run.offsets[0], stop = i + run.bags; i < stop; ++i, out += run.out_stride) {
    if (i < run.prefetch_stop) {
      prefetch<N * sizeof(Lanes::Vector)>(row_address(table, stride, run.ids[i + run.lookahead]), run.prefetch_into_l1);
    }
    const Index id = run.ids[i];
    if (!is_row(id, run.table.rows)) return i - run.offsets[0];
    const auto* const row = reinterpret_cast<const float*>(table + id * stride);
    Lanes::Vector sums[N] = {};  // -0 becomes 0, as in any sum.
    JAGREC_UNROLL for (int v = 0; v < N; ++v) sums[v] += Lanes::load(row + v * Lanes::count);
    if (N > 1 && run.stream) {
      JAGREC_UNROLL for (int v = 0; v < N; ++v) Lanes::stream(out + v * Lanes::count, sums[v]);
    } else {
      JAGREC_UNROLL for (int v = 0; v < N; ++v) Lanes::store(out + v * Lanes::count, sums[v]);
    }
  }
  return run.bags;
}

/// Pools `N` vectors' worth of columns, from `column` on, with each bag's sums in registers. DataType::int8 stands for
/// both of the 8-bit formats.
template <DataType Format, bool Weighted, int N>
JAGREC_TARGET Index pool_bags(const BagRun& given, Index column) {
  if constexpr (!Weighted) {
    if (given.is_one_hot && given.table.width % Lanes::count == 0) return copy_rows<N>(given, column);
  }
  constexpr Index vector_bytes = number_bytes(Format, Lanes::count);
  const BagRun run = given;  // A copy cannot alias the output, so it stays in registers.
  const Index stride = run.table.row_bytes;
  const Index skipped = number_bytes(Format, column);
  const std::byte* const table = run.table.first + skipped;
  const Index row_end = stride - skipped;
  // Rows that do not start on a cache line reach into one more.
  const Index last_byte = stride % cache_line_bytes == 0 ? 0 : std::min(N * vector_bytes, row_end) - 1;
  const Index last_lanes = run.table.width - column - (N - 1) * Lanes::count;
  const Index stop = run.offsets[run.bags];

  float* out = run.out;
  for (const Index* bag = run.offsets; bag != run.offsets + run.bags; ++bag, out += run.out_stride) {
    const Index begin = bag[0];
    const Index end = bag[1];
    const auto length = static_cast<std::uint64_t>(end) - static_cast<std::uint64_t>(begin);  // Huge if they fall.
    if (length > longest_short_bag(Format) || end > stop) return bag - given.offsets;
    Lanes::Vector sums[N] = {};
    float biases = 0;

    for (Index i = begin; i < end; ++i) {
      // The processor's own prefetching loses the ids among the rows: 20% on a table that is in cache.
      prefetch(reinterpret_cast<std::uintptr_t>(run.ids + i) + 1024, true);
      if (i < run.prefetch_stop) {
        const std::uintptr_t ahead = row_address(table, stride, run.ids[i + run.lookahead]);
        prefetch<N * vector_bytes>(ahead, run.prefetch_into_l1);
        if (last_byte != 0) prefetch(ahead + last_byte, run.prefetch_into_l1);
        if constexpr (is_quantized(Format)) prefetch(ahead + row_end - 1, run.prefetch_into_l1);
      }
      const Index id = run.ids[i];
      const std::byte* row = nullptr;
      if (is_row(id, run.table.rows_in_place)) [[likely]] {
        row = table + id * stride;
      } else {
        if (!is_row(id, given.table.rows)) return bag - given.offsets;
        row = given.table.padded_rest + (id - run.table.rows_in_place) * stride + skipped;
      }

      if constexpr (Weighted) {
        float factor = run.weights[i * run.weight_stride];
        if constexpr (is_quantized(Format)) {
          const auto [scale, bias] = Format == DataType::int8 && run.table.format == DataType::int8_fp32_scale
                                         ? load_scale_and_bias<float>(row + row_end - 2 * sizeof(float))
                                         : Lanes::load_half_scale_and_bias(row + row_end - 2 * sizeof(Float16));
          biases += factor * bias;
          factor *= scale;
        }
        JAGREC_UNROLL for (int v = 0; v < N; ++v) sums[v] =
            Lanes::multiply_add(Lanes::load<Format>(row + v * vector_bytes), Lanes::broadcast(factor), sums[v]);
      } else {
        JAGREC_UNROLL for (int v = 0; v < N; ++v) sums[v] += Lanes::load<Format>(row + v * vector_bytes);
      }
    }

    if constexpr (is_quantized(Format)) {
      JAGREC_UNROLL for (int v = 0; v < N; ++v) sums[v] += biases;
    }
    if (run.mean && end - begin > 1) {
      JAGREC_UNROLL for (int v = 0; v < N; ++v) sums[v] /= static_cast<float>(end - begin);
    }
    if (N > 1 && run.stream) {
      JAGREC_UNROLL for (int v = 0; v < N; ++v) Lanes::stream(out + v * Lanes::count, sums[v]);
    } else {
      JAGREC_UNROLL for (int v = 0; v < N - 1; ++v) Lanes::store(out + v * Lanes::count, sums[v]);
      float* const last = out + (N - 1) * Lanes::count;
      last_lanes >= Lanes::count ? Lanes::store(last, sums[N - 1]) : Lanes::store_first(last, sums[N - 1], last_lanes);
    }
  }
  return run.bags;
}

template <DataType Format, bool Weighted, int... Sizes>
PoolKernels kernels_of(std::integer_sequence<int, Sizes...> /*sizes*/) {
  static_assert(std::max({Sizes...}) * Lanes::count <= BlockKernel::most_columns);
  static constexpr std::array blocks{BlockKernel{pool_bags<Format, Weighted, Sizes>, Sizes * Lanes::count}...};
  return {blocks.data(), Lanes::count};
}

inline PoolKernels kernels_for(DataType format, bool weighted) {
  // A loop without weights is shorter, and keeps more rows in flight: 8% on mlperf.
  if (format == DataType::fp32 && !weighted) return kernels_of<DataType::fp32, false>(Lanes::UnweightedBlocks{});
  if (format == DataType::fp32) return kernels_of<DataType::fp32, true>(Lanes::Blocks{});
  if (format == DataType::fp16) return kernels_of<DataType::fp16, true>(Lanes::Blocks{});
  if (format == DataType::bf16) return kernels_of<DataType::bf16, true>(Lanes::Blocks{});
  if (format == DataType::int4) return kernels_of<DataType::int4, true>(Lanes::Blocks{});
  return kernels_of<DataType::int8, true>(Lanes::Blocks{});
}
