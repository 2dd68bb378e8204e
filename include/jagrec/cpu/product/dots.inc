// A product as dot products, of the rows of `a` and the columns of `b`, which must both be contiguous. It packs
// nothing, and so suits a few rows. See simd/for_each_set.inc.

/// Writes the dot product of each of `left` with each of `right`, a row at a time. Each is summed in the same order,
/// whatever the counts.
template <int Rows, int Columns, class L = Lanes>
[[gnu::always_inline]] JAGREC_TARGET inline void dot_all(const float* const* left, const float* const* right,
                                                         Index depth, float* to) {
  typename L::Vector sums[Rows * Columns] = {};
  typename L::Vector rights[Columns];
  Index k = 0;
  for (; k + L::count <= depth; k += L::count) {
    JAGREC_UNROLL for (int j = 0; j < Columns; ++j) rights[j] = L::load(right[j] + k);
    JAGREC_UNROLL for (int i = 0; i < Rows; ++i) {
      const auto factor = L::load(left[i] + k);
      JAGREC_UNROLL for (int j = 0; j < Columns; ++j) {
        sums[i * Columns + j] = L::multiply_add(factor, rights[j], sums[i * Columns + j]);
      }
    }
  }
  if (const Index rest = depth - k; rest > 0) {
    JAGREC_UNROLL for (int j = 0; j < Columns; ++j) rights[j] = L::load_first(right[j] + k, rest);
    JAGREC_UNROLL for (int i = 0; i < Rows; ++i) {
      const auto factor = L::load_first(left[i] + k, rest);
      JAGREC_UNROLL for (int j = 0; j < Columns; ++j) {
        sums[i * Columns + j] = L::multiply_add(factor, rights[j], sums[i * Columns + j]);
      }
    }
  }
  if constexpr (Rows * Columns == 16 && L::count == 16) {
    L::store(to, L::sum_each(sums));
  } else {
    JAGREC_UNROLL for (int i = 0; i < Rows * Columns; i += 4) {
      Quad parts[4];
      JAGREC_UNROLL for (int j = 0; j < 4; ++j) parts[j] = L::fold(sums[i + j]);
      transpose(parts);
      portable::Lanes::store(to + i, (parts[0] + parts[1]) + (parts[2] + parts[3]));
    }
  }
}

/// Four columns of `Rows` rows. Beyond the last column it computes that one again, and does not store it.
template <int Rows>
JAGREC_TARGET void dot_tile(const Product& product, Index row, Index column) {
  const Index columns = std::min<Index>(4, product.columns - column);
  const float* left[Rows];
  const float* right[4];
  JAGREC_UNROLL for (int i = 0; i < Rows; ++i) left[i] = product.a.at(row + i, 0);
  JAGREC_UNROLL for (int j = 0; j < 4; ++j) right[j] = product.b.at(0, column + std::min<Index>(j, columns - 1));
  float sums[Rows * 4];
  dot_all<Rows, 4>(left, right, product.depth, sums);

  using Four = portable::Lanes;
  const Quad bias = product.bias != nullptr ? Four::load_first(product.bias + column, columns) : Quad{};
  JAGREC_UNROLL for (int i = 0; i < Rows; ++i) {
    Four::store_first(product.c + (row + i) * product.c_stride + column, Four::load(sums + 4 * i) + bias, columns);
  }
}

/// As many rows of a product with one column as fill whole tiles. It returns their number.
JAGREC_TARGET inline Index multiply_one_column(const Product& product) {
  constexpr int tile_rows = 8;
  const float bias = product.bias != nullptr ? *product.bias : 0;
  Index row = 0;
  for (; row + tile_rows <= product.rows; row += tile_rows) {
    const float* left[tile_rows];
    JAGREC_UNROLL for (int i = 0; i < tile_rows; ++i) left[i] = product.a.at(row + i, 0);
    float sums[tile_rows];
    dot_all<tile_rows, 1>(left, &product.b.data, product.depth, sums);
    JAGREC_UNROLL for (int i = 0; i < tile_rows; ++i) product.c[(row + i) * product.c_stride] = sums[i] + bias;
  }
  return row;
}

JAGREC_TARGET inline void multiply_by_dots(const Product& product) {
  constexpr int tile_rows = Lanes::registers >= 32 ? 4 : 3;
  for (Index column = 0; column < product.columns; column += 4) {
    Index row = product.columns == 1 ? multiply_one_column(product) : 0;
    for (; row + tile_rows <= product.rows; row += tile_rows) dot_tile<tile_rows>(product, row, column);
    for (; row < product.rows; ++row) dot_tile<1>(product, row, column);
  }
}

/// For each block, the sixteen products of four of the `vectors` with four others. A block gives the first of each.
JAGREC_TARGET inline void dot_blocks(const float* const* vectors, std::span<const std::array<Index, 2>> blocks,
                                     Index width, float* products) {
  constexpr int rows = Lanes::registers >= 32 ? 4 : 2;
  for (const auto& [left, right] : blocks) {
    for (int i = 0; i < 4; i += rows, products += 4 * rows)
      dot_all<rows, 4>(vectors + left + i, vectors + right, width, products);
  }
}
