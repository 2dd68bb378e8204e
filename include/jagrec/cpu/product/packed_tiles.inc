// The inner loop of a packed product, for any way to multiply words. See simd/for_each_set.inc.

struct FloatWords {
  JAGREC_TARGET static Floats add(Floats sum, Floats inputs, Floats weights) {
    return Lanes::multiply_add(inputs, weights, sum);
  }
};

/// For a processor without instructions for them.
struct BFloat16Words {
  JAGREC_TARGET static Floats add(Floats sum, Floats inputs, Floats weights) {
    sum = Lanes::multiply_add(from_bits(bits_of(inputs) & ~0xFFFF), from_bits(bits_of(weights) & ~0xFFFF), sum);
    return Lanes::multiply_add(from_bits(bits_of(inputs) << 16), from_bits(bits_of(weights) << 16), sum);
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

/// `Rows` rows by `Vectors` vectors from `column` on, whose sums stay in registers. Beyond the last row it computes
/// that one again.
template <class Words, int Rows, int Vectors>
JAGREC_TARGET void multiply_words(const ProductTile& tile, Index column, float* to) {
  // Where a panel is one tile wide, its width is known here.
  const Index width = tile_vectors * Lanes::count == PackedLayout::panel_columns ? Vectors * Lanes::count : tile.width;
  const Index step = column == 0 ? tile.prefetch_step : 0;
  Floats sums[Rows][Vectors] = {};
  for (const WordRun& run : tile.runs) {
    const WordMatrix& source = tile.sources[run.source];
    const float* left[Rows];
    JAGREC_UNROLL for (int i = 0; i < Rows; ++i) {
      left[i] = source.data + (tile.row + std::min<Index>(i, tile.rows - 1)) * source.row_stride + run.column;
    }
    const float* weights = tile.panel + run.word * width + column;
    auto ahead = reinterpret_cast<std::uintptr_t>(weights) + tile.prefetch_distance;
    ahead += tile.prefetch_turn * step * run.count;
    for (Index k = 0, count = run.count; k < count; ++k, weights += width, ahead += step) {
      prefetch(ahead, /*into_l1=*/false);
      Floats right[Vectors];
      JAGREC_UNROLL for (int v = 0; v < Vectors; ++v) right[v] = Lanes::load(weights + v * Lanes::count);
      JAGREC_UNROLL for (int i = 0; i < Rows; ++i) {
        const Floats inputs = Lanes::broadcast(load_unaligned<float>(reinterpret_cast<const std::byte*>(left[i] + k)));
        JAGREC_UNROLL for (int v = 0; v < Vectors; ++v) sums[i][v] = Words::add(sums[i][v], inputs, right[v]);
      }
    }
  }
  JAGREC_UNROLL for (int i = 0; i < Rows; ++i) {
    JAGREC_UNROLL for (int v = 0; v < Vectors; ++v)
        Lanes::store(to + i * width + column + v * Lanes::count, sums[i][v]);
  }
}

template <class Words, int Rows>
JAGREC_TARGET void multiply_columns(const ProductTile& tile, float* sums) {
  if constexpr (Lanes::count == floats_per_line) {
    if (tile.width == Lanes::count) return multiply_words<Words, Rows, 1>(tile, 0, sums);
    if (tile.width == 2 * Lanes::count) return multiply_words<Words, Rows, 2>(tile, 0, sums);
    if (tile.width == 3 * Lanes::count) return multiply_words<Words, Rows, 3>(tile, 0, sums);
  }
  for (Index column = 0; column < tile.width; column += tile_vectors * Lanes::count) {
    multiply_words<Words, Rows, tile_vectors>(tile, column, sums);
  }
}

/// For PackedKernel.
template <class Words>
JAGREC_TARGET void multiply_packed_tile(const ProductTile& tile, float* sums) {
  if (tile.rows > 4) return multiply_columns<Words, ProductTile::most_rows>(tile, sums);
  if (tile.rows > 1) return multiply_columns<Words, 4>(tile, sums);
  multiply_columns<Words, 1>(tile, sums);
}

/// As a tile of one row of floats, with the same sums. Such a product waits on memory, and after a ReLU this reads half
/// of the weights. `entries` can be read beyond their end.
JAGREC_TARGET inline void multiply_non_zeros(std::span<const NonZero> entries, const float* panel, Index width,
                                             float* to) {
  constexpr Index most_vectors = std::min<Index>(PackedLayout::panel_columns / Lanes::count, Lanes::registers / 2);
  constexpr Index lookahead = 16;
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
      if (column == 0) prefetch<PackedLayout::panel_columns * sizeof(float)>(ahead, /*into_l1=*/true);
      JAGREC_UNROLL for (int v = 0; v < most_vectors; ++v) {
        sums[v] = FloatWords::add(sums[v], Lanes::broadcast(entry.value), Lanes::load(weights + places[v]));
      }
    }
    JAGREC_UNROLL for (int v = 0; v < most_vectors; ++v) Lanes::store(to + places[v], sums[v]);
  }
}
