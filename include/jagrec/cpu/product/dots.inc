// A product as dot products, of the rows of `a` and the columns of `b`, which must both be contiguous. It packs
// nothing, and so suits a few rows. See simd/for_each_set.inc.

/// Four columns of `Rows` rows. Beyond the last column it computes that one again, and does not store it.
template <int Rows>
JAGREC_TARGET void dot_tile(const Product& product, Index row, Index column) {
  const Index columns = std::min<Index>(4, product.columns - column);
  const float* left[Rows];
  const float* right[4];
  JAGREC_UNROLL for (int i = 0; i < Rows; ++i) left[i] = product.a.at(row + i, 0);
  JAGREC_UNROLL for (int j = 0; j < 4; ++j) right[j] = product.b.at(0, column + std::min<Index>(j, columns - 1));

  Lanes::Vector sums[Rows][4] = {};
  Lanes::Vector lefts[Rows];
  Index k = 0;
  for (; k + Lanes::count <= product.depth; k += Lanes::count) {
    JAGREC_UNROLL for (int i = 0; i < Rows; ++i) lefts[i] = Lanes::load(left[i] + k);
    JAGREC_UNROLL for (int j = 0; j < 4; ++j) {
      const Lanes::Vector factor = Lanes::load(right[j] + k);
      JAGREC_UNROLL for (int i = 0; i < Rows; ++i) sums[i][j] = Lanes::multiply_add(lefts[i], factor, sums[i][j]);
    }
  }
  if (const Index rest = product.depth - k; rest > 0) {
    JAGREC_UNROLL for (int i = 0; i < Rows; ++i) lefts[i] = Lanes::load_first(left[i] + k, rest);
    JAGREC_UNROLL for (int j = 0; j < 4; ++j) {
      const Lanes::Vector factor = Lanes::load_first(right[j] + k, rest);
      JAGREC_UNROLL for (int i = 0; i < Rows; ++i) sums[i][j] = Lanes::multiply_add(lefts[i], factor, sums[i][j]);
    }
  }

  using Four = portable::Lanes;
  const Quad bias = product.bias != nullptr ? Four::load_first(product.bias + column, columns) : Quad{};
  JAGREC_UNROLL for (int i = 0; i < Rows; ++i) {
    Quad parts[4];
    JAGREC_UNROLL for (int j = 0; j < 4; ++j) parts[j] = Lanes::fold(sums[i][j]);
    transpose(parts);
    Four::store_first(product.c + (row + i) * product.c_stride + column,
                      (parts[0] + parts[1]) + (parts[2] + parts[3]) + bias, columns);
  }
}

JAGREC_TARGET inline void multiply_by_dots(const Product& product) {
  constexpr int tile_rows = Lanes::registers >= 32 ? 4 : 3;
  for (Index column = 0; column < product.columns; column += 4) {
    Index row = 0;
    for (; row + tile_rows <= product.rows; row += tile_rows) dot_tile<tile_rows>(product, row, column);
    for (; row < product.rows; ++row) dot_tile<1>(product, row, column);
  }
}
