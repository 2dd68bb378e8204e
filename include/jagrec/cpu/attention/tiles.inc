// The matrix products of attention's tiles, over the functions of normalize.inc. See simd/for_each_set.inc.

/// c = a·b + c·keep, where `b` has `depth` rows of `Vectors` vectors, `b_stride` apart. `keep` has a number for each
/// column, and is null if `c` is to be overwritten.
struct TileProduct {
  MatrixView a;
  const float* b;
  Index b_stride;
  HeadRows c;
  Index rows;
  Index columns;
  Index depth;
  const float* keep;
};

/// `Rows` rows from `first` on. Beyond the last row it computes that one again, and does not store it.
template <int Rows, int Vectors>
[[gnu::always_inline]] JAGREC_TARGET inline void multiply_tile_rows(const TileProduct& product, Index first) {
  const float* left[Rows];
  JAGREC_UNROLL for (int i = 0; i < Rows; ++i) left[i] = product.a.at(std::min(first + i, product.rows - 1), 0);
  Floats sums[Rows][Vectors] = {};
  const float* b = product.b;
  const Index b_stride = product.b_stride;
  const Index step = product.a.column_stride;
  for (Index k = 0, end = product.depth * step; k != end; k += step, b += b_stride) {
    Floats right[Vectors];
    JAGREC_UNROLL for (int v = 0; v < Vectors; ++v) right[v] = Lanes::load(b + v * Lanes::count);
    JAGREC_UNROLL for (int i = 0; i < Rows; ++i) {
      const Floats factor = splat(left[i][k]);
      JAGREC_UNROLL for (int v = 0; v < Vectors; ++v) sums[i][v] = Lanes::multiply_add(right[v], factor, sums[i][v]);
    }
  }
  const HeadRows c = product.c;
  const float* const keep = product.keep;
  const Index rows = product.rows - first;
  const Index last_columns = product.columns - (Vectors - 1) * Lanes::count;
  JAGREC_UNROLL for (int i = 0; i < Rows; ++i) {
    if (i >= rows) break;
    JAGREC_UNROLL for (int v = 0; v < Vectors; ++v) {
      float* const to = c[first + i] + v * Lanes::count;
      const Index rest = v + 1 < Vectors ? Lanes::count : last_columns;
      if (keep != nullptr) {
        const Floats old = rest >= Lanes::count ? Lanes::load(to) : Lanes::load_first(to, rest);
        sums[i][v] = Lanes::multiply_add(old, Lanes::load(keep + v * Lanes::count), sums[i][v]);
      }
      store_within(to, rest, sums[i][v]);
    }
  }
}

/// Heads are mostly a power of two wide, which sixes and fours make up exactly.
template <int Vectors>
[[gnu::noinline]] JAGREC_TARGET void multiply_in_panel(const TileProduct& product) {
  Index row = 0;
  for (; product.rows - row > 4 && product.rows - row != 8; row += 6) multiply_tile_rows<6, Vectors>(product, row);
  for (; row < product.rows; row += 4) multiply_tile_rows<4, Vectors>(product, row);
}

/// A tile of the dot products of `count` rows of `depth` with a transposed panel.
template <int Vectors>
JAGREC_TARGET void dot_with_panel(HeadRows rows, Index count, Index depth, const float* panel, float* tile) {
  constexpr Index width = Vectors * Lanes::count;
  multiply_in_panel<Vectors>({{rows.first, rows.stride}, panel, width, {tile, width}, count, width, depth, nullptr});
}

/// Multiplies each lane of the transposed `sums` by its `keep`, and adds `count` rows, weighted by that lane of `tile`.
template <int Vectors>
JAGREC_TARGET void add_weighted_rows(HeadRows rows, Index count, Index columns, const float* tile, const float* keep,
                                     float* sums) {
  constexpr Index width = Vectors * Lanes::count;
  multiply_in_panel<Vectors>({{rows.first, 1, rows.stride}, tile, width, {sums, width}, columns, width, count, keep});
}

/// to[j][i] = from[i][j] · factor, for `rows` by `columns` of `from`.
JAGREC_TARGET inline void transpose_scaled(HeadRows from, Index rows, Index columns, float factor, HeadRows to) {
  for (Index i = 0; i < rows; i += 4) {
    Index j = 0;
    for (; i + 4 <= rows && j + 4 <= columns; j += 4) {
      Quad square[4];
      JAGREC_UNROLL for (int k = 0; k < 4; ++k) square[k] = portable::Lanes::load(from[i + k] + j) * factor;
      transpose(square);
      JAGREC_UNROLL for (int k = 0; k < 4; ++k) portable::Lanes::store(to[j + k] + i, square[k]);
    }
    for (; j < columns; ++j) {
      for (Index k = i; k < std::min(i + 4, rows); ++k) to[j][k] = from[k][j] * factor;
    }
  }
}

/// One head of a panel's rows, transposed. The lanes that have no query get zeros.
JAGREC_TARGET inline void pack_transposed(const AttentionRows& rows, const QueryPanel& panel, Index head, float factor,
                                          Index width, float* packed) {
  const HeadRows own = rows.of(panel.bag, head);
  if (panel.count < width) std::fill_n(packed, rows.width * width, 0.0F);
  transpose_scaled({own[panel.first], own.stride}, panel.count, rows.width, factor, {packed, width});
}

/// A hidden score stays so even if it is NaN.
JAGREC_TARGET inline Floats biased_score(const float* score, const float* bias) {
  const Floats term = Lanes::load(bias);
  return term == splat(hidden_score) ? term : Lanes::load(score) + term;
}

inline constexpr float all_kept[widest_panel] = {1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1,
                                                 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1};
