// See simd/for_each_set.inc.

/// Writes the sum of `count` rows of `width` floats, which lie at `places` from `first`.
JAGREC_TARGET inline void add_rows(const float* first, const Index* places, Index count, Index width, float* sums) {
  constexpr Index vectors = 4;
  Index column = 0;
  for (; column + vectors * Lanes::count <= width; column += vectors * Lanes::count) {
    Lanes::Vector totals[vectors]{};
    for (Index row = 0; row < count; ++row) {
#pragma GCC unroll 4
      for (Index i = 0; i < vectors; ++i) totals[i] += Lanes::load(first + places[row] + column + i * Lanes::count);
    }
#pragma GCC unroll 4
    for (Index i = 0; i < vectors; ++i) Lanes::store(sums + column + i * Lanes::count, totals[i]);
  }
  for (; column + Lanes::count <= width; column += Lanes::count) {
    Lanes::Vector total{};
    for (Index row = 0; row < count; ++row) total += Lanes::load(first + places[row] + column);
    Lanes::store(sums + column, total);
  }
  if (column == width) return;
  Lanes::Vector total{};
  for (Index row = 0; row < count; ++row) total += Lanes::load_first(first + places[row] + column, width - column);
  Lanes::store_first(sums + column, total, width - column);
}
