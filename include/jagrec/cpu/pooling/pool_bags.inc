// The pooling kernel, written once and included in a namespace for each instruction set. That namespace supplies
// `Lanes`, its vector type and operations, and JAGREC_TARGET, its function attribute, which a template parameter cannot
// carry.

#define JAGREC_UNROLL _Pragma("GCC unroll 16")

/// Asks for `N` vectors of a row that start `skipped` bytes in, and for what else pooling them will read.
template <DataType Format, int N>
[[gnu::always_inline]] inline void prefetch_columns(const TableRows& table, Index id, Index skipped) {
  constexpr Index bytes = number_bytes(Format, N * Lanes::count);
  const std::uintptr_t row = row_address(table, id);
  JAGREC_UNROLL for (Index at = 0; at < bytes; at += cache_line_bytes) prefetch_line(row + skipped + at);
  if (table.row_bytes % cache_line_bytes != 0) prefetch_line(row + std::min(skipped + bytes, table.row_bytes) - 1);
  if constexpr (is_quantized(Format)) prefetch_line(row + table.row_bytes - 1);
}

/// Pools `N` vectors' worth of columns, from `column` on, of the bag of ids [begin, end), in registers.
template <DataType Format, bool Weighted, int N>
[[gnu::always_inline]] JAGREC_TARGET inline bool pool_columns(const BagRun& run, Index begin, Index end,
                                                              Index prefetch_stop, Index column, float* out) {
  constexpr Index vector_bytes = number_bytes(Format, Lanes::count);
  const TableRows& table = run.table;
  const Index skipped = static_cast<Index>(static_cast<std::size_t>(column) / Lanes::count) * vector_bytes;
  Lanes::Vector sums[N] = {};
  float biases = 0;

  for (Index i = begin; i < end; ++i) {
    const Index id = run.ids[i];
    const std::byte* row = nullptr;
    if (is_row(id, table.rows_in_place)) [[likely]] {
      row = table.first + id * table.row_bytes;
    } else {
      if (!is_row(id, table.rows)) return false;
      row = table.padded_rest + (id - table.rows_in_place) * table.row_bytes;
    }
    if (i < prefetch_stop) prefetch_columns<Format, N>(table, run.ids[i + run.lookahead], skipped);

    const std::byte* const numbers = row + skipped;
    if constexpr (Weighted) {
      float factor = run.weights[i * run.weight_stride];
      if constexpr (is_quantized(Format)) {
        const std::byte* const row_end = row + table.row_bytes;
        const auto [scale, bias] = Format == DataType::int8 && table.format == DataType::int8_fp32_scale
                                       ? load_scale_and_bias<float>(row_end - 2 * sizeof(float))
                                       : Lanes::load_half_scale_and_bias(row_end - 2 * sizeof(Float16));
        biases += factor * bias;
        factor *= scale;
      }
      JAGREC_UNROLL for (int v = 0; v < N; ++v) {
        sums[v] = Lanes::multiply_add(Lanes::load<Format>(numbers + v * vector_bytes), factor, sums[v]);
      }
    } else {
      JAGREC_UNROLL for (int v = 0; v < N; ++v) sums[v] += Lanes::load<Format>(numbers + v * vector_bytes);
    }
  }

  if constexpr (is_quantized(Format)) {
    JAGREC_UNROLL for (int v = 0; v < N; ++v) sums[v] += biases;
  }
  if (run.mean && end - begin > 1) {
    JAGREC_UNROLL for (int v = 0; v < N; ++v) sums[v] /= static_cast<float>(end - begin);
  }
  out += column;
  if (N > 1 && run.stream) {
    JAGREC_UNROLL for (int v = 0; v < N; ++v) Lanes::stream(out + v * Lanes::count, sums[v]);
    return true;
  }
  JAGREC_UNROLL for (int v = 0; v < N - 1; ++v) Lanes::store(out + v * Lanes::count, sums[v]);
  float* const last = out + (N - 1) * Lanes::count;
  const Index left = table.width - column - (N - 1) * Lanes::count;
  left >= Lanes::count ? Lanes::store(last, sums[N - 1]) : Lanes::store_first(last, sums[N - 1], left);
  return true;
}

/// Pools a bag's columns from `column` on, in blocks of `N` vectors and then in ever smaller ones.
template <DataType Format, bool Weighted, int N>
[[gnu::always_inline]] JAGREC_TARGET inline bool pool_bag(const BagRun& run, Index begin, Index end,
                                                          Index prefetch_stop, Index column, float* out) {
  while (run.table.width - column > (N - 1) * Lanes::count) {
    if (!pool_columns<Format, Weighted, N>(run, begin, end, prefetch_stop, column, out)) return false;
    column += N * Lanes::count;
    if (column >= run.table.width) return true;
  }
  if constexpr (N > 1) {
    return pool_bag<Format, Weighted, N / Lanes::block_ratio>(run, begin, end, prefetch_stop, column, out);
  }
  return true;
}

/// DataType::int8 stands for both of the 8-bit formats.
template <DataType Format, bool Weighted = true>
JAGREC_TARGET bool pool_bags(const BagRun& given) {
  constexpr int block = Weighted ? Lanes::widest_block : Lanes::widest_unweighted_block;
  const BagRun run = given;  // A copy cannot alias the output, so it stays in registers.
  const Index stop = run.offsets[run.bags];
  const Index prefetch_stop = run.lookahead > 0 ? stop - run.lookahead : 0;

  float* out = run.out;
  for (const Index* bag = run.offsets; bag != run.offsets + run.bags; ++bag, out += run.out_stride) {
    const Index begin = bag[0];
    const Index end = bag[1];
    if (end < begin || end > stop) return false;
    if (!pool_bag<Format, Weighted, block>(run, begin, end, prefetch_stop, 0, out)) return false;
  }
  if (run.stream) Lanes::finish_streaming();
  return true;
}

inline PoolKernel kernel_for(DataType format, bool weighted) {
  // A loop without weights is shorter, and keeps more rows in flight: 8% on mlperf.
  if (format == DataType::fp32) return weighted ? pool_bags<DataType::fp32> : pool_bags<DataType::fp32, false>;
  if (format == DataType::fp16) return pool_bags<DataType::fp16>;
  if (format == DataType::bf16) return pool_bags<DataType::bf16>;
  return format == DataType::int4 ? pool_bags<DataType::int4> : pool_bags<DataType::int8>;
}

#undef JAGREC_UNROLL
