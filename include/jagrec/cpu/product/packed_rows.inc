// What a packed product does before and after its inner loop. See simd/for_each_set.inc.

JAGREC_TARGET inline float greatest_lane(Floats x) {
  Quad quads[Lanes::count / 4];
  std::memcpy(quads, &x, sizeof x);
  JAGREC_UNROLL for (int i = 1; i < Lanes::count / 4; ++i) quads[0] = quads[i] > quads[0] ? quads[i] : quads[0];
  const Quad swapped{quads[0][2], quads[0][3], quads[0][0], quads[0][1]};
  const Quad pairs = swapped > quads[0] ? swapped : quads[0];
  return std::max(pairs[0], pairs[1]);
}

/// Masks cost nothing with AVX-512, and a branch costs less with the other sets.
JAGREC_TARGET inline Floats load_up_to(const float* from, Index lanes) {
  return Lanes::count < floats_per_line && lanes == Lanes::count ? Lanes::load(from) : Lanes::load_first(from, lanes);
}

JAGREC_TARGET inline void store_up_to(float* to, Floats x, Index lanes) {
  if (Lanes::count < floats_per_line && lanes == Lanes::count) return Lanes::store(to, x);
  Lanes::store_first(to, x, lanes);
}

template <int Vectors>
[[gnu::always_inline]] JAGREC_TARGET inline void load_row(const float* from, Index last_lanes, Floats (&row)[Vectors]) {
  JAGREC_UNROLL for (int v = 0; v + 1 < Vectors; ++v) row[v] = Lanes::load(from + v * Lanes::count);
  row[Vectors - 1] = load_up_to(from + (Vectors - 1) * Lanes::count, last_lanes);
}

/// Where a row's last vector starts.
constexpr Index last_vector_of(Index width) { return (width - 1) / Lanes::count * Lanes::count; }

using Halves = std::uint16_t __attribute__((vector_size(2 * Lanes::count)));

JAGREC_TARGET inline void store_codes(std::byte* to, Floats x, Floats factor, Floats offset, int shift) {
  using Bytes = std::uint8_t __attribute__((vector_size(Lanes::count)));
  const Bits codes = Lanes::to_integers(Lanes::multiply_add(x, factor, offset)) - shift;
  // Without an instruction that does it in one step, g++ would narrow one lane at a time.
  const Bytes bytes = Lanes::count == floats_per_line
                          ? __builtin_convertvector(codes, Bytes)
                          : __builtin_convertvector(__builtin_convertvector(codes, Halves), Bytes);
  std::memcpy(to, &bytes, sizeof bytes);
}

/// Writes the codes of a few rows, less `shift`, and pads each to whole vectors. Each loop goes over all of the rows,
/// so that one row need not wait for the last.
JAGREC_TARGET inline void round_to_bytes(const RowsToRound rows, int shift, RowCoding* codings) {
  const Index last = last_vector_of(rows.width);
  float ends[RowsToRound::most][2];
  for (Index row = 0; row < rows.count; ++row) {
    const float* const numbers = rows.from.data + row * rows.from.row_stride;
    Floats least = load_up_to(numbers + last, rows.width - last);
    Floats greatest = least;
    Bits spoilt = bits_of(least * 0.0F);  // A NaN's bits, once a number is not finite.
    for (Index i = 0; i < last; i += Lanes::count) {
      const Floats x = Lanes::load(numbers + i);
      least = Lanes::at_most(least, x);
      greatest = Lanes::at_least(greatest, x);
      spoilt |= bits_of(x * 0.0F);
    }
    const Floats zero_or_infinite = from_bits(spoilt & 0x7F80'0000);
    ends[row][0] = -greatest_lane(Lanes::at_least(Floats{}, -least));
    ends[row][1] = greatest_lane(Lanes::at_least(zero_or_infinite, greatest));
  }
  for (Index row = 0; row < rows.count; ++row) {
    codings[row] = RowCoding::of(ends[row][0], ends[row][1], ends[row][1] <= std::numeric_limits<float>::max());
  }
  for (Index row = 0; row < rows.count; ++row) {
    const float* const numbers = rows.from.data + row * rows.from.row_stride;
    auto* const codes = reinterpret_cast<std::byte*>(rows.to + row * rows.to_stride);
    const RowCoding coding = codings[row];
    codings[row].zero -= shift;
    if (coding.inverse_step == 0) [[unlikely]] {
      std::memset(codes, 0, last + Lanes::count);
      continue;
    }
    const Floats factor = splat(coding.inverse_step);
    const Floats offset = splat(coding.offset());
    for (Index i = 0; i < last; i += Lanes::count)
      store_codes(codes + i, Lanes::load(numbers + i), factor, offset, shift);
    store_codes(codes + last, load_up_to(numbers + last, rows.width - last), factor, offset, shift);
  }
}

/// As BFloat16's constructor, but with two `parts` it writes floats. It pads each row to whole vectors.
JAGREC_TARGET inline void round_to_bfloat16(const RowsToRound rows, int parts) {
  using Unsigned = std::uint32_t __attribute__((vector_size(4 * Lanes::count)));
  for (Index row = 0; row < rows.count; ++row) {
    for (Index i = 0; i < rows.width; i += Lanes::count) {
      const Floats x =
          load_up_to(rows.from.data + row * rows.from.row_stride + i, std::min(rows.width - i, Lanes::count));
      const auto all = __builtin_bit_cast(Unsigned, x);
      const Unsigned rounded =
          (all & 0x7FFF'FFFFU) > 0x7F80'0000U ? all | 0x40'0000U : all + 0x7FFFU + ((all >> 16U) & 1U);
      float* const to = rows.to + row * rows.to_stride;
      if (parts == 2) {
        Lanes::store(to + i, __builtin_bit_cast(Floats, rounded & 0xFFFF'0000U));
      } else {
        const Halves halves = __builtin_convertvector(rounded >> 16U, Halves);
        std::memcpy(to + i / 2, &halves, sizeof halves);
      }
    }
  }
}

/// The sums of some rows in one block of one panel, and where they belong in the output.
struct TileSums {
  float* data;
  Index row;
  Index rows;
  Index column;
  Index width;
  bool is_first_block;
  bool is_last_block;
};

/// Takes `Vectors` vectors of each row of sums, from `first` on, to the output. Until the last block, that holds the
/// sums so far. Only the last vector may reach beyond the output's columns.
template <int Vectors>
JAGREC_TARGET void finish_columns(const PackedProduct& product, const TileSums tile, Index first) {
  const Index stride = product.layout.columns;
  const Index padded = product.layout.padded_columns();
  const Index column = tile.column + first;
  const Index last_lanes = std::min(stride - column - (Vectors - 1) * Lanes::count, Lanes::count);
  const std::span<const ExtraRows> extras = product.extras;
  const RowCoding* const codings = product.codings;
  Floats scales[Vectors];
  Floats biases[Vectors];
  Floats floors[Vectors];
  Bits weight_sums[Vectors] = {};
  JAGREC_UNROLL for (int v = 0; v < Vectors; ++v) {
    const Index at = column + v * Lanes::count;
    scales[v] = Lanes::load(product.terms + at);
    biases[v] = Lanes::load(product.terms + padded + at);
    floors[v] = Lanes::load(product.terms + 2 * padded + at);
    if (codings != nullptr) std::memcpy(&weight_sums[v], product.weight_sums + at, sizeof(Bits));
  }
  const float* own = tile.data + first;
  float* to = product.output + tile.row * stride + column;
  for (Index row = tile.row; row < tile.row + tile.rows; ++row, own += tile.width, to += stride) {
    Floats sums[Vectors];
    Floats others[Vectors];
    load_row(own, Lanes::count, sums);
    if (codings != nullptr) {
      const RowCoding coding = codings[row];
      JAGREC_UNROLL for (int v = 0; v < Vectors; ++v) {
        sums[v] = Lanes::to_floats(bits_of(sums[v]) - weight_sums[v] * coding.zero) * coding.step;
      }
    } else if (!tile.is_first_block) {
      load_row(to, last_lanes, others);
      JAGREC_UNROLL for (int v = 0; v < Vectors; ++v) sums[v] += others[v];
    }
    if (tile.is_last_block) [[likely]] {
      JAGREC_UNROLL for (int v = 0; v < Vectors; ++v) sums[v] = Lanes::multiply_add(sums[v], scales[v], biases[v]);
      for (const ExtraRows& extra : extras) {
        load_row(extra.data + extra.row_of[row] * stride + column, last_lanes, others);
        if (extra.multiplies) [[unlikely]] {
          JAGREC_UNROLL for (int v = 0; v < Vectors; ++v) sums[v] *= others[v];
        } else {
          JAGREC_UNROLL for (int v = 0; v < Vectors; ++v) sums[v] += others[v];
        }
      }
      JAGREC_UNROLL for (int v = 0; v < Vectors; ++v) sums[v] = Lanes::at_least(sums[v], floors[v]);
    }
    JAGREC_UNROLL for (int v = 0; v + 1 < Vectors; ++v) Lanes::store(to + v * Lanes::count, sums[v]);
    store_up_to(to + (Vectors - 1) * Lanes::count, sums[Vectors - 1], last_lanes);
  }
}

JAGREC_TARGET inline void finish_tile(const PackedProduct& product, const TileSums& tile) {
  const Index columns = std::min(tile.width, product.layout.columns - tile.column);
  Index first = 0;
  for (; columns - first > 3 * Lanes::count; first += 4 * Lanes::count) finish_columns<4>(product, tile, first);
  if (columns - first > 2 * Lanes::count) return finish_columns<3>(product, tile, first);
  for (; first < columns; first += Lanes::count) finish_columns<1>(product, tile, first);
}

JAGREC_TARGET inline void activate(ElementwiseFunction function, float* numbers, Index count) {
  const Index whole = count / Lanes::count * Lanes::count;
  apply_to_floats(function, numbers, numbers, numbers, numbers, whole);
  if (whole == count) return;
  float rest[Lanes::count];
  Lanes::store(rest, Lanes::load_first(numbers + whole, count - whole));
  apply_to_floats(function, rest, rest, rest, rest, Lanes::count);
  std::copy_n(rest, count - whole, numbers + whole);
}

/// Asks for the extras that `finish_tile` will read, to arrive while the sums are made.
[[gnu::always_inline]] inline void prefetch_extras(const PackedProduct& product, const TileSums& tile) {
  for (const ExtraRows& extra : product.extras) {
    for (Index row = tile.row; row < tile.row + tile.rows; ++row) {
      const float* const first = extra.data + extra.row_of[row] * product.layout.columns + tile.column;
      prefetch<PackedLayout::panel_row_bytes>(reinterpret_cast<std::uintptr_t>(first), /*into_l1=*/false);
    }
  }
}

/// The rows [first_row, end_row) of one block of the panel at `column`.
JAGREC_TARGET inline void multiply_panel(const PackedProduct& product, const PackedKernel& kernel, ProductTiles tiles,
                                         Index end_row, Index column, Index block) {
  constexpr Index most_rows = ProductTiles::most_rows;
  constexpr Index most_tiles = 8;
  alignas(cache_line_bytes) float sums[most_tiles * most_rows * PackedLayout::panel_columns];
  // Several tiles at once save overhead. With long rows they would only bunch up the waits for memory.
  const Index at_once = product.layout.words() <= 64 ? most_tiles : 1;
  for (; tiles.row < end_row; tiles.row += tiles.height * tiles.count, tiles.prefetch_turn += tiles.count) {
    // Single rows are slow, so the last 8 are two tiles of 4.
    const Index rest = end_row - tiles.row;
    const Index tall = rest / most_rows - (rest % most_rows == 2 || rest % most_rows == 3 ? 1 : 0);
    tiles.height = tall > 0 ? most_rows : rest >= 4 ? 4 : 1;
    tiles.count = tall > 0 ? std::min(tall, at_once) : rest / tiles.height;
    const bool is_last = block + 1 == std::ssize(product.block_ends);
    const TileSums place{sums, tiles.row, tiles.height * tiles.count, column, tiles.width, block == 0, is_last};
    if (is_last && at_once == 1) prefetch_extras(product, place);
    if (product.non_zeros != nullptr) {
      const Index* const starts = product.non_zero_starts + block;
      multiply_non_zeros({product.non_zeros + starts[0], product.non_zeros + starts[1]}, tiles.panel, tiles.width,
                         sums);
    } else {
      kernel.multiply_tiles(tiles, sums);
    }
    finish_tile(product, place);
  }
}

/// The rows [first_row, end_row) of the panels that start in [first_column, end_column). No sum depends on those.
JAGREC_TARGET inline void multiply_packed_part(const PackedProduct& product, const PackedKernel& kernel,
                                               Index first_row, Index end_row, Index first_column, Index end_column) {
  const Index words = product.layout.words();
  const Index turns = (end_row - first_row + ProductTiles::most_rows - 1) / ProductTiles::most_rows;
  const Index prefetch_step = std::min(cache_line_bytes, (PackedLayout::panel_row_bytes + turns - 1) / turns);
  const Index blocks = std::ssize(product.block_ends);
  for (Index block = 0, first_run = 0; block < blocks; first_run = product.block_ends[block++]) {
    const std::span<const WordRun> runs = product.runs.subspan(first_run, product.block_ends[block] - first_run);
    for (Index column = first_column; column < end_column; column += PackedLayout::panel_columns) {
      const Index width = product.layout.panel_width(column);
      Index distance = 0;
      if (column + PackedLayout::panel_columns < end_column) {
        distance = words * PackedLayout::panel_row_bytes;
      } else if (block + 1 < blocks) {
        const Index further = product.runs[product.block_ends[block]].word - runs.front().word;
        distance = (further * width - (column - first_column) * words) * PackedLayout::word_bytes;
      }
      const float* const panel = product.weights + column * words;
      const Index step = distance != 0 ? prefetch_step : 0;
      multiply_panel(product, kernel, {product.sources, runs, first_row, 0, 0, panel, width, distance, step, 0},
                     end_row, column, block);
    }
  }
  if (!product.activation) return;
  const Index stride = product.layout.columns;
  const Index columns = std::min(end_column, stride) - first_column;
  const Index rows = columns == stride ? end_row - first_row : 1;
  for (Index row = first_row; row < end_row; row += rows) {
    activate(*product.activation, product.output + row * stride + first_column, rows * columns);
  }
}
