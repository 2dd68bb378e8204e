// See simd/for_each_set.inc.

template <int Vectors>
JAGREC_TARGET void sum_columns(std::span<const Occurrence> uses, Index column, Index last_lanes, float* sum) {
  Lanes::Vector sums[Vectors] = {};
  for (const Occurrence& use : uses) {
    const float* const terms = use.gradient + column;
    const Lanes::Vector scale = Lanes::broadcast(use.scale);
    JAGREC_UNROLL for (int v = 0; v < Vectors; ++v) {
      const Lanes::Vector term =
          Vectors > 1 ? Lanes::load(terms + v * Lanes::count) : Lanes::load_first(terms, last_lanes);
      sums[v] = Lanes::multiply_add(term, scale, sums[v]);
    }
  }
  JAGREC_UNROLL for (int v = 0; v < Vectors; ++v) Lanes::store(sum + column + v * Lanes::count, sums[v]);
}

/// The gradient of the one row that `uses` are of. `sum` has room for whole cache lines.
JAGREC_TARGET inline void sum_uses(std::span<const Occurrence> uses, Index width, float* sum) {
  Index column = 0;
  for (; column + 8 * Lanes::count <= width; column += 8 * Lanes::count) sum_columns<8>(uses, column, 0, sum);
  for (; column + 2 * Lanes::count <= width; column += 2 * Lanes::count) sum_columns<2>(uses, column, 0, sum);
  for (; column < width; column += Lanes::count)
    sum_columns<1>(uses, column, std::min(Lanes::count, width - column), sum);
}
