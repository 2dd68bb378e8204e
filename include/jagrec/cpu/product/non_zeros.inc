// A product whose left operand is half zeros or more, as after a ReLU and in its gradient. Each row's other numbers are
// listed, and only those are multiplied. Every multiplication then takes a load, so a panel is read a part at a time,
// which stays in L1. Each element is summed in the order of panels.inc, so it has the same bits. See
// simd/for_each_set.inc.

inline constexpr int listed_vectors = 8;  // Enough sums to hide the latency of adding to them.
inline constexpr Index listed_columns = listed_vectors * Lanes::count;
inline constexpr Index listed_depth = Lanes::count == 16 ? 32 : 64;  // 16 KiB at most.

/// Copies a block of `a`, and marks its numbers that are not 0.
JAGREC_TARGET inline void list_block(const Product& block, ListedRows& listed) {
  for (Index part = 0, k = 0; k < block.depth; ++part, k += listed_depth) {
    float* const numbers = listed.numbers.data() + k * ListedRows::most_rows;
    pack_panel(block.a.from(0, k), block.rows, std::min(listed_depth, block.depth - k), listed_depth, numbers);
    for (Index row = 0; row < block.rows; ++row) {
      std::uint64_t marks = 0;
      JAGREC_UNROLL for (Index i = 0; i < listed_depth; i += Lanes::count) marks |=
          std::uint64_t{Lanes::non_zero_lanes(Lanes::load(numbers + row * listed_depth + i))} << i;
      listed.marks[part][row] = marks;
    }
  }
}

/// All of a block's rows, times one part of one panel. The sums so far are in `listed`, and the last part writes to
/// `c`.
template <bool IsLast>
JAGREC_TARGET void multiply_listed(const Product& block, Index part, const float* panel, ListedRows& listed) {
  const float* numbers = listed.numbers.data() + part * listed_depth * ListedRows::most_rows;
  const Index part_floats = std::min(listed_depth, block.depth - part * listed_depth) * listed_columns;
  auto ahead = reinterpret_cast<std::uintptr_t>(panel + part_floats);
  constexpr Index bytes_ahead = in_whole_lines(listed_depth * listed_columns * sizeof(float) / ListedRows::most_rows);
  for (Index row = 0; row < block.rows; ++row, numbers += listed_depth, ahead += bytes_ahead) {
    prefetch<bytes_ahead>(ahead, /*into_l1=*/false);
    if constexpr (IsLast) prefetch_outputs<listed_columns>(block, row);
    float* const partial = listed.sums.data() + row * listed_columns;
    Lanes::Vector sums[listed_vectors] = {};
    if (part > 0) {
      JAGREC_UNROLL for (int v = 0; v < listed_vectors; ++v) sums[v] = Lanes::load(partial + v * Lanes::count);
    }
    for (std::uint64_t marks = listed.marks[part][row]; marks != 0; marks &= marks - 1) {
      const auto k = static_cast<unsigned>(std::countr_zero(marks));
      const Lanes::Vector factor = Lanes::broadcast(numbers[k]);
      const float* right = panel + k * listed_columns;
      asm("" : "+r"(right));  // An indexed address would take a second operation for each load on Intel's processors.
      JAGREC_UNROLL for (int v = 0; v < listed_vectors; ++v) sums[v] =
          Lanes::multiply_add(Lanes::load(right + v * Lanes::count), factor, sums[v]);
    }
    if constexpr (IsLast) {
      store_row(sums, block, row);
    } else {
      JAGREC_UNROLL for (int v = 0; v < listed_vectors; ++v) Lanes::store(partial + v * Lanes::count, sums[v]);
    }
  }
}

/// Packs a block of `b` for the function below. Returns whether it is all finite, and so gives 0 for each 0 of `a`.
JAGREC_TARGET inline bool pack_for_lists(const Product& block, float* packed) {
  Lanes::Vector zeros{};
  for (Index column = 0; column < block.columns; column += listed_columns) {
    float* const panel = packed + column * block.depth;
    pack_panel(block.b.from(0, column), block.depth, std::min(listed_columns, block.columns - column), listed_columns,
               panel);
    for (Index i = 0; i < block.depth * listed_columns; i += listed_columns) {
      Lanes::Vector sum{};
      JAGREC_UNROLL for (int v = 0; v < listed_vectors; ++v) sum += Lanes::load(panel + i + v * Lanes::count);
      zeros += sum * 0;
    }
  }
  const Quad all = Lanes::fold(zeros);
  return all[0] + all[1] + all[2] + all[3] == 0;
}

/// At most `ListedRows::most_rows` rows. `b` is in `packed`.
JAGREC_TARGET inline void multiply_by_lists(const Product& product, const PackedBlocks& packed, ListedRows& listed) {
  for (Index k = 0; k < product.depth; k += Product::block_depth) {
    const Product block = product.depths(k, Product::block_depth);
    list_block(block, listed);
    for (Index column = 0; column < product.columns; column += listed_columns) {
      const Product own = block.part(0, column, block.rows, listed_columns);
      const float* panel = packed.at(k, column);
      Index part = 0;
      for (; (part + 1) * listed_depth < block.depth; ++part, panel += listed_depth * listed_columns)
        multiply_listed<false>(own, part, panel, listed);
      multiply_listed<true>(own, part, panel, listed);
    }
  }
}
