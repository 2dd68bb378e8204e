// A product as sums of outer products, after Goto and van de Geijn: `b` is packed a block at a time into panels a few
// vectors wide, and a tile of `c` stays in registers while a panel passes. See simd/for_each_set.inc.

inline constexpr int tile_rows = 6;
inline constexpr int tile_vectors = Lanes::registers / 8;  // A tile then takes three quarters of the registers.

/// The columns of the next panel, when so many remain. Those that do not fill a wide one go in narrow ones.
constexpr Index panel_width(Index remaining) {
  return remaining >= tile_vectors * Lanes::count ? tile_vectors * Lanes::count : Lanes::count;
}

/// Copies `depth` rows and `columns` columns of `b` to a panel of `width`, and pads it with zeros.
JAGREC_TARGET inline void pack_panel(const MatrixView& b, Index depth, Index columns, Index width, float* panel) {
  if (b.column_stride == 1) {
    for (Index k = 0; k < depth; ++k) {
      for (Index j = 0; j < width; j += Lanes::count) {
        const float* const from = b.at(k, j);
        Lanes::store(panel + k * width + j, columns == width ? Lanes::load(from) : Lanes::load_first(from, columns));
      }
    }
    return;
  }
  if (columns < width) std::fill_n(panel, depth * width, 0.0F);
  for (Index j = 0; j < columns; j += 4) {
    Index k = 0;
    for (; j + 4 <= columns && k + 4 <= depth; k += 4) {
      Quad square[4];
      JAGREC_UNROLL for (int i = 0; i < 4; ++i) square[i] = portable::Lanes::load(b.at(0, j + i) + k);
      transpose(square);
      JAGREC_UNROLL for (int i = 0; i < 4; ++i) portable::Lanes::store(panel + (k + i) * width + j, square[i]);
    }
    for (; k < depth; ++k) {
      for (Index i = j; i < std::min(j + 4, columns); ++i) panel[k * width + i] = *b.at(k, i);
    }
  }
}

/// `tile.c` becomes `tile.a` times a panel, plus `addend` unless its data is null. Beyond the last row it computes that
/// one again, and does not store it.
template <int Vectors>
JAGREC_TARGET void multiply_tile(const Product& tile, const float* panel, const MatrixView& addend) {
  const float* left[tile_rows];
  JAGREC_UNROLL for (int i = 0; i < tile_rows; ++i) {
    const Index row = std::min<Index>(i, tile.rows - 1);
    left[i] = tile.a.at(row, 0);
    JAGREC_UNROLL for (int v = 0; v < Vectors; ++v) __builtin_prefetch(tile.c + row * tile.c_stride + v * Lanes::count);
  }

  Lanes::Vector sums[tile_rows][Vectors] = {};
  const Index step = tile.a.column_stride;
  for (Index k = 0, end = tile.depth * step; k != end; k += step, panel += Vectors * Lanes::count) {
    Lanes::Vector right[Vectors];
    JAGREC_UNROLL for (int v = 0; v < Vectors; ++v) right[v] = Lanes::load(panel + v * Lanes::count);
    JAGREC_UNROLL for (int i = 0; i < tile_rows; ++i) {
      const Lanes::Vector factor = Lanes::broadcast(left[i][k]);
      JAGREC_UNROLL for (int v = 0; v < Vectors; ++v) sums[i][v] = Lanes::multiply_add(right[v], factor, sums[i][v]);
    }
  }

  const bool is_whole = Vectors > 1 || tile.columns == Lanes::count;
  JAGREC_UNROLL for (int i = 0; i < tile_rows; ++i) {
    if (i >= tile.rows) break;
    JAGREC_UNROLL for (int v = 0; v < Vectors; ++v) {
      if (addend.data != nullptr) {
        const float* const from = addend.at(i, 0) + v * Lanes::count;
        sums[i][v] += is_whole ? Lanes::load(from) : Lanes::load_first(from, tile.columns);
      }
      float* const to = tile.c + i * tile.c_stride + v * Lanes::count;
      if (is_whole) {
        Lanes::store(to, sums[i][v]);
      } else {
        Lanes::store_first(to, sums[i][v], tile.columns);
      }
    }
  }
}

/// Some rows of a block, whose `b` is in `panels`. It adds to `c` unless the block is the first of its columns.
JAGREC_TARGET inline void multiply_rows(const Product& block, const float* panels, bool is_first) {
  for (Index row = 0; row < block.rows; row += tile_rows) {
    for (Index column = 0, width = 0; column < block.columns; column += width) {
      width = panel_width(block.columns - column);
      const Product tile = block.part(row, column, tile_rows, width);
      const MatrixView addend = is_first ? MatrixView{tile.bias, 0} : MatrixView{tile.c, tile.c_stride};
      const float* const panel = panels + column * block.depth;
      if (width > Lanes::count) {
        multiply_tile<tile_vectors>(tile, panel, addend);
      } else {
        multiply_tile<1>(tile, panel, addend);
      }
    }
  }
}

JAGREC_TARGET inline void multiply_block(const Product& block, float* packed, bool is_first) {
  for (Index column = 0, width = 0; column < block.columns; column += width) {
    width = panel_width(block.columns - column);
    pack_panel(block.b.from(0, column), block.depth, std::min(width, block.columns - column), width,
               packed + column * block.depth);
  }
  if (block.a.column_stride == 1) return multiply_rows(block, packed, is_first);

  // The columns of a transposed `a` lie far apart, and would share a few sets of the cache.
  float* const packed_a = packed + whole_lines(block.columns) * block.depth;
  for (Index row = 0; row < block.rows; row += Product::block_rows) {
    Product rows = block.part(row, 0, Product::block_rows, block.columns);
    for (Index k = 0; k < rows.depth; ++k) std::copy_n(rows.a.at(0, k), rows.rows, packed_a + k * Product::block_rows);
    rows.a = MatrixView{packed_a, 1, Product::block_rows};
    multiply_rows(rows, packed, is_first);
  }
}

/// The depth must not be 0. `packed` has room for `product.packed_floats()`.
JAGREC_TARGET inline void multiply_by_panels(const Product& product, float* packed) {
  for (Index column = 0; column < product.columns; column += Product::block_columns) {
    for (Index k = 0; k < product.depth; k += Product::block_depth) {
      Product block = product.part(0, column, product.rows, Product::block_columns);
      block.a = block.a.from(0, k);
      block.b = block.b.from(k, 0);
      block.depth = std::min(Product::block_depth, product.depth - k);
      multiply_block(block, packed, k == 0);
    }
  }
}
