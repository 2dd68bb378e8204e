// The inner loop of a packed product, for any way to multiply words. See simd/for_each_set.inc.

struct FloatWords {
  JAGREC_TARGET static Floats add(Floats sum, Floats inputs, Floats weights) {
    return Lanes::multiply_add(inputs, weights, sum);
  }
};

/// For a processor without instructions for them.
struct BFloat16Words : FloatWords {
  JAGREC_TARGET static Floats widen(Floats weights, int part) {
    return from_bits(part == 0 ? bits_of(weights) << 16 : bits_of(weights) & ~0xFFFF);
  }
};

/// Likewise, for signed bytes.
struct ByteWords {
  JAGREC_TARGET static Floats add(Floats sum, Floats inputs, Floats weights) {
    Bits total = bits_of(sum);
    for (int shift = 0; shift < 32; shift += 8) {
      total += ((bits_of(inputs) << shift) >> 24) * ((bits_of(weights) << shift) >> 24);
    }
    return from_bits(total);
  }
};

/// Adds the products of one word of each of `Rows` rows, and one word of each column.
template <class Words, int Rows, int Vectors>
[[gnu::always_inline]] JAGREC_TARGET inline void add_words(Floats (&sums)[Rows][Vectors], const float* left,
                                                           Index stride, const float* weights) {
  JAGREC_UNROLL for (int part = 0; part < parts_of<Words>; ++part) {
    Floats right[Vectors];
    JAGREC_UNROLL for (int v = 0; v < Vectors; ++v) {
      right[v] = Lanes::load(weights + v * Lanes::count);
      if constexpr (parts_of<Words> > 1) right[v] = Words::widen(right[v], part);
    }
    JAGREC_UNROLL for (int i = 0; i < Rows; ++i) {
      const auto* const word = reinterpret_cast<const std::byte*>(left + i * stride + part);
      const Floats inputs = Lanes::broadcast(load_unaligned<float>(word));
      JAGREC_UNROLL for (int v = 0; v < Vectors; ++v) sums[i][v] = Words::add(sums[i][v], inputs, right[v]);
    }
  }
}

/// Tiles of `Rows` rows by `Vectors` vectors from `column` on, whose sums stay in registers.
template <class Words, int Rows, int Vectors>
JAGREC_TARGET void multiply_words(const ProductTiles& given, Index column, float* to) {
  const ProductTiles tiles = given;  // A copy cannot alias the sums.
  constexpr bool spans_panel = std::max(Vectors, tile_vectors) * Lanes::count == PackedLayout::panel_columns;
  const Index width = spans_panel ? Vectors * Lanes::count : tiles.width;
  for (Index tile = 0; tile < tiles.count; ++tile, to += Rows * width) {
    const Index prefetched = (tiles.prefetch_turn + tile) * tiles.prefetch_step;
    const Index step = column == 0 && prefetched < PackedLayout::panel_row_bytes ? tiles.prefetch_step : 0;
    Floats sums[Rows][Vectors] = {};
    for (const WordRun& run : tiles.runs) {
      const Index stride = tiles.sources[run.source].row_stride;
      const float* const left =
          tiles.sources[run.source].data + (tiles.row + tile * Rows) * stride + run.column * parts_of<Words>;
      const float* weights = tiles.panel + run.word * width + column;
      auto ahead = reinterpret_cast<std::uintptr_t>(weights);
      if (step > 0) ahead += tiles.prefetch_distance + prefetched * run.count;
      for (Index k = 0, count = run.count; k < count; ++k, weights += width, ahead += step) {
        prefetch(ahead, /*into_l1=*/false);
        // A tile that is narrower than its panel skips lines, which the processor does not foresee in time.
        if constexpr (!spans_panel) {
          constexpr Index lookahead = 8 * PackedLayout::panel_row_bytes;
          prefetch<sizeof sums[0]>(reinterpret_cast<std::uintptr_t>(weights) + lookahead, /*into_l1=*/true);
        }
        add_words<Words>(sums, left + k * parts_of<Words>, stride, weights);
      }
    }
    JAGREC_UNROLL for (int i = 0; i < Rows; ++i) {
      JAGREC_UNROLL for (int v = 0; v < Vectors; ++v)
          Lanes::store(to + i * width + column + v * Lanes::count, sums[i][v]);
    }
  }
}

template <class Words, int Rows>
JAGREC_TARGET void multiply_columns(const ProductTiles& tiles, float* sums) {
  if constexpr (Lanes::count == floats_per_line) {
    if (tiles.width == Lanes::count) return multiply_words<Words, Rows, 1>(tiles, 0, sums);
    if (tiles.width == 2 * Lanes::count) return multiply_words<Words, Rows, 2>(tiles, 0, sums);
    if (tiles.width == 3 * Lanes::count) return multiply_words<Words, Rows, 3>(tiles, 0, sums);
  }
  // One row has too few sums to hide the latency of adding to them, unless its tile is wider.
  if constexpr (Rows == 1 && Lanes::count < floats_per_line) {
    constexpr int vectors = 8;
    if (tiles.width == PackedLayout::panel_columns) {
      for (Index column = 0; column < tiles.width; column += vectors * Lanes::count) {
        multiply_words<Words, Rows, vectors>(tiles, column, sums);
      }
      return;
    }
  }
  for (Index column = 0; column < tiles.width; column += tile_vectors * Lanes::count) {
    multiply_words<Words, Rows, tile_vectors>(tiles, column, sums);
  }
}

template <class Words>
JAGREC_TARGET void multiply_packed_tiles(const ProductTiles& tiles, float* sums) {
  if (tiles.height == ProductTiles::most_rows) return multiply_columns<Words, ProductTiles::most_rows>(tiles, sums);
  if (tiles.height == 4) return multiply_columns<Words, 4>(tiles, sums);
  multiply_columns<Words, 1>(tiles, sums);
}

template <class Words>
PackedKernel kernel_of(InstructionSet set, int code_shift = 0) {
  return {multiply_packed_tiles<Words>, set, code_shift, parts_of<Words>};
}

/// As a tile of one row of floats, with the same sums. Such a product waits on memory, and after a ReLU this reads half
/// of the weights. `entries` can be read beyond their end.
JAGREC_TARGET inline void multiply_non_zeros(std::span<const NonZero> entries, const float* panel, Index width,
                                             float* to) {
  constexpr Index most_vectors = std::min<Index>(PackedLayout::panel_columns / Lanes::count, Lanes::registers / 2);
  constexpr Index lookahead = 16;
  // Where nothing is skipped, a Zen 3 is 7% faster without the prefetches.
  const bool skips = !entries.empty() && entries.back().word - entries.front().word >= std::ssize(entries);
  const bool prefetches = skips || !is_amd_before_zen5();
  for (Index column = 0; column < width; column += most_vectors * Lanes::count) {
    // In a narrow panel it computes the last vector again.
    Index places[most_vectors];
    JAGREC_UNROLL for (int v = 0; v < most_vectors; ++v) {
      places[v] = std::min(column + v * Lanes::count, width - Lanes::count);
    }
    Floats sums[most_vectors] = {};
    for (const NonZero& entry : entries) {
      const float* const weights = panel + entry.word * width;
      const auto ahead = reinterpret_cast<std::uintptr_t>(panel) + (&entry)[lookahead].word * width * sizeof(float);
      if (prefetches && column == 0) prefetch<PackedLayout::panel_row_bytes>(ahead, /*into_l1=*/true);
      JAGREC_UNROLL for (int v = 0; v < most_vectors; ++v) {
        sums[v] = FloatWords::add(sums[v], Lanes::broadcast(entry.value), Lanes::load(weights + places[v]));
      }
    }
    JAGREC_UNROLL for (int v = 0; v < most_vectors; ++v) Lanes::store(to + places[v], sums[v]);
  }
}
