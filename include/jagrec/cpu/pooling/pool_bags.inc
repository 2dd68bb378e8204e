// The pooling kernels. See simd/for_each_set.inc.

/// Writes `N` vectors of a pooled row. The last has `last_lanes`, or more if it is whole.
template <int N>
[[gnu::always_inline]] JAGREC_TARGET inline void store_pooled(Lanes::Vector (&sums)[N], const BagKind& kind,
                                                              Index length, Index last_lanes, float* out) {
  if (kind.mean && length > 1) {
    JAGREC_UNROLL for (int v = 0; v < N; ++v) sums[v] /= static_cast<float>(length);
  }
  if (N > 1 && kind.stream) {
    JAGREC_UNROLL for (int v = 0; v < N; ++v) Lanes::stream(out + v * Lanes::count, sums[v]);
  } else {
    JAGREC_UNROLL for (int v = 0; v < N - 1; ++v) Lanes::store(out + v * Lanes::count, sums[v]);
    float* const last = out + (N - 1) * Lanes::count;
    last_lanes >= Lanes::count ? Lanes::store(last, sums[N - 1]) : Lanes::store_first(last, sums[N - 1], last_lanes);
  }
}

template <DataType Format, int N>
[[gnu::always_inline]] JAGREC_TARGET inline void add_row(Lanes::Vector (&sums)[N], std::uintptr_t row) {
  JAGREC_UNROLL for (int v = 0; v < N; ++v) sums[v] +=
      Lanes::load<Format>(bytes_at(row) + v * number_bytes(Format, Lanes::count));
}

/// Whether the even and the odd codes of int4 rows have a vector each, until a bag ends. That saves a shift for each
/// vector.
template <DataType Format, int N, class L>
inline constexpr bool sums_codes_apart = Format == DataType::int4 && N % 2 == 0 && requires { &L::interleave; };

template <DataType Format, int N, class L = Lanes>
[[gnu::always_inline]] JAGREC_TARGET inline void add_scaled_row(Lanes::Vector (&sums)[N], std::uintptr_t row,
                                                                Lanes::Vector factor) {
  constexpr Index vector_bytes = number_bytes(Format, L::count);
  if constexpr (sums_codes_apart<Format, N, L>) {
    JAGREC_UNROLL for (int v = 0; v < N; v += 2) {
      const typename L::Bits bytes = L::load_bytes(bytes_at(row) + v * vector_bytes);
      sums[v] = L::multiply_add(L::to_floats(bytes & 0x0F), factor, sums[v]);
      sums[v + 1] = L::multiply_add(L::to_floats(bytes & 0xF0), factor, sums[v + 1]);
    }
  } else {
    JAGREC_UNROLL for (int v = 0; v < N; ++v) sums[v] =
        L::multiply_add(L::template load<Format>(bytes_at(row) + v * vector_bytes), factor, sums[v]);
  }
}

/// Puts what the function above has summed in the order of the columns.
template <DataType Format, int N, class L = Lanes>
[[gnu::always_inline]] JAGREC_TARGET inline void order_sums([[maybe_unused]] Lanes::Vector (&sums)[N]) {
  if constexpr (sums_codes_apart<Format, N, L>) {
    JAGREC_UNROLL for (int v = 0; v < N; v += 2) L::interleave(sums[v], sums[v + 1] *= 1.0F / 16);
  }
}

/// `pool_bags` for unweighted fp32 bags of one row, of whole cache lines. So short a loop keeps more rows in
/// flight: 1.7 times as fast at width 16.
template <Index Columns, bool IntoL1, bool Streams>
JAGREC_TARGET void copy_rows(const ListedBags& bags, Index column) {
  const Index skipped = column * sizeof(float);
  const Index lookahead = bags.kind.prefetching.lookahead;
  const std::uintptr_t* row = bags.rows;
  for (const PooledRows out : bags.outputs) {
    for (Index bag = 0; bag < out.count; ++bag, ++row) {
      float* const to = out.first + column + bag * out.stride;
      prefetch<Columns * sizeof(float)>(row[lookahead] + skipped, IntoL1);
      if constexpr (Columns >= 64 && !Streams)  // An output that is not in cache must be read before it is written.
        prefetch<Columns * sizeof(float)>(reinterpret_cast<std::uintptr_t>(to) + 8 * out.stride * sizeof(float), true);
      const auto* const from = reinterpret_cast<const float*>(bytes_at(*row + skipped));
      JAGREC_UNROLL for (Index i = 0; i < Columns; i += Lanes::count) {
        const Lanes::Vector sum = Lanes::load(from + i) + Lanes::Vector{};  // -0 becomes 0, as in any sum.
        Streams ? Lanes::stream(to + i, sum) : Lanes::store(to + i, sum);
      }
    }
  }
}

template <Index Columns>
void copy_block(const ListedBags& bags, Index column) {
  const bool into_l1 = bags.kind.prefetching.into_l1;
  if (bags.kind.stream)
    return (into_l1 ? copy_rows<Columns, true, true> : copy_rows<Columns, false, true>)(bags, column);
  (into_l1 ? copy_rows<Columns, true, false> : copy_rows<Columns, false, false>)(bags, column);
}

/// Pools `N` vectors' worth of columns, from `column` on, with each bag's sums in registers. DataType::int8 stands for
/// both of the 8-bit formats.
template <DataType Format, bool Weighted, int N>
JAGREC_TARGET void pool_bags(const ListedBags& bags, Index column) {
  constexpr Index vector_bytes = number_bytes(Format, Lanes::count);
  const BagKind kind = bags.kind;  // A copy cannot alias the output, so it stays in registers.
  const Index skipped = number_bytes(Format, column);
  const Index row_end = kind.row_bytes - skipped;
  // Rows that do not start on a cache line reach into one more, and a quantized row ends with its scale.
  const Index last_byte = (is_quantized(Format) ? row_end : std::min(N * vector_bytes, row_end)) - 1;
  const Index last_lanes = kind.width - column - (N - 1) * Lanes::count;
  const std::uintptr_t* const rows = bags.rows;
  const std::uintptr_t* const later_rows = rows + kind.prefetching.lookahead;
  const float* const weights = bags.weights != nullptr ? bags.weights : unit_weights.data();
  const Index* ends = bags.ends;

  Index i = 0;
  for (const PooledRows out : bags.outputs) {
    for (Index bag = 0; bag < out.count; ++bag) {
      const Index end = *ends++;
      const Index length = end - i;
      Lanes::Vector sums[N] = {};
      Quad totals{};  // Of the scales, and of the biases.
      for (; i < end; ++i) {
        if constexpr (is_quantized(Format)) {
          prefetch<N * vector_bytes>(later_rows[i] + skipped, kind.prefetching.into_l1, last_byte);
        } else {
          prefetch<N * vector_bytes>(later_rows[i] + skipped, kind.prefetching.into_l1);
          if (kind.row_bytes % cache_line_bytes != 0) [[unlikely]]
            prefetch(later_rows[i] + skipped + last_byte, kind.prefetching.into_l1);
        }
        const std::uintptr_t row = rows[i] + skipped;
        if constexpr (Weighted) {
          float factor = weights[i];
          if constexpr (is_quantized(Format)) {
            const Quad terms = factor * (Format == DataType::int8 && kind.format == DataType::int8_fp32_scale
                                             ? load_pair(bytes_at(row + row_end - 2 * sizeof(float)))
                                             : Lanes::load_half_pair(bytes_at(row + row_end - 2 * sizeof(Float16))));
            totals += terms;
            factor = terms[0];
          }
          add_scaled_row<Format>(sums, row, Lanes::broadcast(factor));
        } else {
          add_row<Format>(sums, row);
        }
      }
      if constexpr (is_quantized(Format)) {
        order_sums<Format>(sums);
        JAGREC_UNROLL for (int v = 0; v < N; ++v) sums[v] += totals[1];
      }
      store_pooled(sums, kind, length, last_lanes, out.first + bag * out.stride + column);
    }
  }
}

/// For unweighted fp32 rows of `N` vectors. Where they are in cache, listing them would take a fifth of the time.
template <int N, class Id>
JAGREC_TARGET Index pool_ids(const BagKind kind, const FeatureBags bags, const Id* ids) {
  constexpr Index row_bytes = N * sizeof(Lanes::Vector);
  const Index lookahead = kind.prefetching.lookahead;
  Index i = bags.begin;
  for (Index bag = 0; bag < bags.out.count; ++bag) {
    const Index end = bags.end_of(bag);
    if (end < i || end > bags.end || end - i > longest_short_bag(DataType::fp32)) return bag;
    const Index length = end - i;
    for (Index j = i; j < end; j += cache_line_bytes / sizeof(Id)) prefetch_far_after(ids + j);
    Lanes::Vector sums[N] = {};
    for (const Index stop = lookahead > 0 ? std::min(end, bags.end - lookahead) : i; i < stop; ++i) {
      prefetch<row_bytes>(bags.table + static_cast<std::uintptr_t>(ids[i + lookahead]) * row_bytes, true);
      const Index id = ids[i];
      if (!is_row(id, bags.rows)) return bag;
      add_row<DataType::fp32>(sums, bags.table + id * row_bytes);
    }
    for (; i < end; ++i) {
      const Index id = ids[i];
      if (!is_row(id, bags.rows)) return bag;
      add_row<DataType::fp32>(sums, bags.table + id * row_bytes);
    }
    store_pooled(sums, kind, length, Lanes::count, bags.out.first + bag * bags.out.stride);
  }
  return bags.out.count;
}

template <Index Width>
Index pool_in_place(const BagKind& kind, const FeatureBags& bags) {
  return bags.ids.visit([&](const auto* ids) { return pool_ids<Width / Lanes::count>(kind, bags, ids); });
}

template <DataType Format, bool Weighted, int... Sizes>
PoolKernels kernels_of(std::integer_sequence<int, Sizes...> /*sizes*/) {
  static constexpr std::array blocks{BlockKernel{pool_bags<Format, Weighted, Sizes>, Sizes * Lanes::count}...};
  return {blocks.data(), Lanes::count, nullptr, nullptr};
}

template <class = void>
PoolKernels unweighted_kernels(Index width) {
  PoolKernels kernels = kernels_of<DataType::fp32, false>(Lanes::UnweightedBlocks{});
  static constexpr std::array copies{BlockKernel{copy_block<128>, 128}, BlockKernel{copy_block<64>, 64},
                                     BlockKernel{copy_block<32>, 32}, BlockKernel{copy_block<16>, 16}};
  if (width % floats_per_line == 0) kernels.one_hot_blocks = copies.data();
  if constexpr (Lanes::count > 4) {
    if (width == 16) kernels.pool_in_place = pool_in_place<16>;
    if (width == 32) kernels.pool_in_place = pool_in_place<32>;
    if (width == 64) kernels.pool_in_place = pool_in_place<64>;
    if (width == 128) kernels.pool_in_place = pool_in_place<128>;
  }
  return kernels;
}

inline PoolKernels kernels_for(DataType format, Index width, bool weighted) {
  // A loop without weights is shorter, and keeps more rows in flight: 8% on mlperf.
  if (format == DataType::fp32 && !weighted) return unweighted_kernels(width);
  if (format == DataType::fp32) return kernels_of<DataType::fp32, true>(Lanes::Blocks{});
  if (format == DataType::fp16) return kernels_of<DataType::fp16, true>(Lanes::Blocks{});
  if (format == DataType::bf16) return kernels_of<DataType::bf16, true>(Lanes::Blocks{});
  if (format == DataType::int4) return kernels_of<DataType::int4, true>(Lanes::Blocks{});
  return kernels_of<DataType::int8, true>(Lanes::Blocks{});
}
