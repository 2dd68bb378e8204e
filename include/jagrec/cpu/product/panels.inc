// A product as sums of outer products, after Goto and van de Geijn: `b` is packed a block at a time into panels a few
// vectors wide, and a tile of `c` stays in registers while a panel passes. See simd/for_each_set.inc.

inline constexpr int tile_rows = 6;
inline constexpr int tile_vectors = Lanes::registers / 8;  // A tile then takes three quarters of the registers.

/// The columns of the next panel, when so many remain. Those that do not fill a wide one go in narrow ones.
constexpr Index panel_width(Index remaining) {
  return remaining >= tile_vectors * Lanes::count ? tile_vectors * Lanes::count : Lanes::count;
}

[[gnu::always_inline]] JAGREC_TARGET inline Lanes::Vector load_at_most(const float* from, Index lanes) {
  return lanes >= Lanes::count ? Lanes::load(from) : Lanes::load_first(from, lanes);
}

/// Copies `depth` rows and `columns` columns of `b` to a panel of `width`, and pads it with zeros.
JAGREC_TARGET inline void pack_panel(const MatrixView& b, Index depth, Index columns, Index width, float* panel) {
  if (b.column_stride == 1) {
    for (Index k = 0; k < depth; ++k) {
      for (Index j = 0; j < width; j += Lanes::count) {
        Lanes::Vector vector{};
        if (j < columns) vector = load_at_most(b.at(k, j), columns - j);
        Lanes::store(panel + k * width + j, vector);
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

template <Index Columns>
[[gnu::always_inline]] inline void prefetch_outputs(const Product& tile, Index row) {
  prefetch<Columns * sizeof(float)>(reinterpret_cast<std::uintptr_t>(tile.c + row * tile.c_stride), true);
  if (tile.gate != nullptr)
    prefetch<Columns * sizeof(float)>(reinterpret_cast<std::uintptr_t>(tile.gate + row * tile.c_stride), true);
}

/// Adds the bias, or the earlier sums, to those of one row of a tile, and finishes and stores them.
template <int Vectors>
[[gnu::always_inline]] JAGREC_TARGET inline void store_row(const Lanes::Vector (&sums)[Vectors], const Product& tile,
                                                           Index row) {
  float* const to = tile.c + row * tile.c_stride;
  const float* const addend = tile.adds_to_c ? to : tile.bias;
  const float* const gate = tile.gate != nullptr ? tile.gate + row * tile.c_stride : nullptr;
  const bool applies_relu = tile.applies_relu;
  const Index columns = tile.columns;
  JAGREC_UNROLL for (int v = 0; v < Vectors; ++v) {
    const Index first = v * Lanes::count;
    if (first >= columns) break;
    const Lanes::Vector zero{};
    Lanes::Vector sum = sums[v];
    if (addend != nullptr) sum += load_at_most(addend + first, columns - first);
    if (applies_relu) sum = Lanes::at_least(sum, zero);
    if (gate != nullptr) sum = load_at_most(gate + first, columns - first) > zero ? sum : zero;
    columns - first >= Lanes::count ? Lanes::store(to + first, sum)
                                    : Lanes::store_first(to + first, sum, columns - first);
  }
}

/// Applies the ReLU or the gate to `c`, for the kernels that leave those out.
JAGREC_TARGET inline void finish_product(const Product product) {
  if (!product.applies_relu && product.gate == nullptr) return;
  for (Index row = 0; row < product.rows; ++row) {
    for (Index i = row * product.c_stride, left = product.columns; left > 0; i += Lanes::count, left -= Lanes::count) {
      const Lanes::Vector zero{};
      Lanes::Vector sum = load_at_most(product.c + i, left);
      if (product.applies_relu) sum = Lanes::at_least(sum, zero);
      if (product.gate != nullptr) sum = load_at_most(product.gate + i, left) > zero ? sum : zero;
      left >= Lanes::count ? Lanes::store(product.c + i, sum) : Lanes::store_first(product.c + i, sum, left);
    }
  }
}

/// Multiplies `tile.a` by a panel. Beyond the last row it computes that one again, and does not store it.
template <int Vectors>
JAGREC_TARGET void multiply_tile(const Product& tile, const float* panel) {
  const float* left[tile_rows];
  JAGREC_UNROLL for (int i = 0; i < tile_rows; ++i) {
    const Index row = std::min<Index>(i, tile.rows - 1);
    left[i] = tile.a.at(row, 0);
    prefetch_outputs<Vectors * Lanes::count>(tile, row);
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

  JAGREC_UNROLL for (int i = 0; i < tile_rows; ++i) {
    if (i < tile.rows) store_row(sums[i], tile, i);
  }
}

/// Some rows of a block, whose `b` is in `panels`.
JAGREC_TARGET inline void multiply_rows(const Product& block, const float* panels) {
  for (Index row = 0; row < block.rows; row += tile_rows) {
    for (Index column = 0, width = 0; column < block.columns; column += width) {
      width = panel_width(block.columns - column);
      const Product tile = block.part(row, column, tile_rows, width);
      const float* const panel = panels + column * block.depth;
      if (width > Lanes::count) {
        multiply_tile<tile_vectors>(tile, panel);
      } else {
        multiply_tile<1>(tile, panel);
      }
    }
  }
}

JAGREC_TARGET inline void pack_block(const Product& block, float* packed) {
  for (Index column = 0, width = 0; column < block.columns; column += width) {
    width = panel_width(block.columns - column);
    pack_panel(block.b.from(0, column), block.depth, std::min(width, block.columns - column), width,
               packed + column * block.depth);
  }
}

/// `packed_a` has room for `block_rows` rows.
JAGREC_TARGET inline void multiply_block(const Product& block, const float* panels, float* packed_a) {
  if (block.a.column_stride == 1) return multiply_rows(block, panels);

  // The columns of a transposed `a` lie far apart, and would share a few sets of the cache.
  for (Index row = 0; row < block.rows; row += Product::block_rows) {
    Product rows = block.part(row, 0, Product::block_rows, block.columns);
    pack_panel(rows.a.transposed(), rows.depth, rows.rows, Product::block_rows, packed_a);
    rows.a = MatrixView{packed_a, 1, Product::block_rows};
    multiply_rows(rows, panels);
  }
}

/// The depth must not be 0. `scratch` has room for `product.packed_floats()`. It packs `b` there a block at a time,
/// unless that is in `packed`.
JAGREC_TARGET inline void multiply_by_panels(const Product& product, float* scratch, const PackedBlocks* packed) {
  for (Index column = 0; column < product.columns; column += Product::block_columns) {
    for (Index k = 0; k < product.depth; k += Product::block_depth) {
      const Product block =
          product.part(0, column, product.rows, Product::block_columns).depths(k, Product::block_depth);
      if (packed == nullptr) pack_block(block, scratch);
      multiply_block(block, packed != nullptr ? packed->at(k, column) : scratch,
                     scratch + whole_lines(block.columns) * block.depth);
    }
  }
}
