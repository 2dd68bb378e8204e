// What a packed product does before and after its inner loop. See simd/for_each_set.inc.

JAGREC_TARGET inline float greatest_lane(Floats x) {
  Quad quads[Lanes::count / 4];
  std::memcpy(quads, &x, sizeof x);
  JAGREC_UNROLL for (int i = 1; i < Lanes::count / 4; ++i) quads[0] = quads[i] > quads[0] ? quads[i] : quads[0];
  const Quad swapped{quads[0][2], quads[0][3], quads[0][0], quads[0][1]};
  const Quad pairs = swapped > quads[0] ? swapped : quads[0];
  return std::max(pairs[0], pairs[1]);
}

JAGREC_TARGET inline Floats load_up_to(const float* from, Index lanes) {
  return lanes >= Lanes::count ? Lanes::load(from) : lanes > 0 ? Lanes::load_first(from, lanes) : Floats{};
}

JAGREC_TARGET inline void store_up_to(float* to, Floats x, Index lanes) {
  if (lanes >= Lanes::count) return Lanes::store(to, x);
  if (lanes > 0) Lanes::store_first(to, x, lanes);
}

/// Writes the codes of a few rows, less `shift`, and pads each to whole vectors. Each loop goes over all of the rows,
/// so that one row need not wait for the last.
JAGREC_TARGET inline void round_to_bytes(const RowsToRound rows, int shift, RowCoding* codings) {
  using Bytes = std::uint8_t __attribute__((vector_size(Lanes::count)));
  float ends[RowsToRound::most][2];
  for (Index row = 0; row < rows.count; ++row) {
    const float* const numbers = rows.from.data + row * rows.from.row_stride;
    Floats least{};
    Floats greatest{};
    Bits spoilt{};  // A NaN's bits, once a number is not finite.
    for (Index i = 0; i < rows.width; i += Lanes::count) {
      const Floats x = load_up_to(numbers + i, rows.width - i);
      least = x < least ? x : least;
      greatest = x > greatest ? x : greatest;
      spoilt |= bits_of(x * 0.0F);
    }
    const Floats infinite_if_spoilt = from_bits(spoilt & 0x7F80'0000);
    ends[row][0] = -greatest_lane(-least);
    ends[row][1] = greatest_lane(infinite_if_spoilt > greatest ? infinite_if_spoilt : greatest);
  }
  for (Index row = 0; row < rows.count; ++row) {
    codings[row] = RowCoding::of(ends[row][0], ends[row][1], ends[row][1] <= std::numeric_limits<float>::max());
  }
  for (Index row = 0; row < rows.count; ++row) {
    const float* const numbers = rows.from.data + row * rows.from.row_stride;
    auto* const codes = reinterpret_cast<std::byte*>(rows.to + row * rows.to_stride);
    const Floats factor = splat(codings[row].inverse_step);
    const Floats offset = splat(codings[row].offset());
    const Index finite = codings[row].inverse_step != 0 ? rows.width : 0;
    codings[row].zero -= shift;
    for (Index i = 0; i < rows.width; i += Lanes::count) {
      const Bits code = Lanes::to_integers(Lanes::multiply_add(load_up_to(numbers + i, finite - i), factor, offset));
      const Bytes bytes = __builtin_convertvector(code - shift, Bytes);
      std::memcpy(codes + i, &bytes, sizeof bytes);
    }
  }
}

/// As BFloat16's constructor. It pads each row to whole vectors.
JAGREC_TARGET inline void round_to_bfloat16(const RowsToRound rows) {
  using Halves = std::uint16_t __attribute__((vector_size(2 * Lanes::count)));
  using Unsigned = std::uint32_t __attribute__((vector_size(4 * Lanes::count)));
  for (Index row = 0; row < rows.count; ++row) {
    for (Index i = 0; i < rows.width; i += Lanes::count) {
      const Floats x = load_up_to(rows.from.data + row * rows.from.row_stride + i, rows.width - i);
      const auto all = __builtin_bit_cast(Unsigned, x);
      const Unsigned rounded =
          (all & 0x7FFF'FFFFU) > 0x7F80'0000U ? all | 0x40'0000U : all + 0x7FFFU + ((all >> 16U) & 1U);
      const Halves halves = __builtin_convertvector(rounded >> 16U, Halves);
      std::memcpy(rows.to + row * rows.to_stride + i / 2, &halves, sizeof halves);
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
/// sums so far. If there is an activation they go back to where they were, for that.
template <int Vectors>
JAGREC_TARGET void finish_columns(const PackedProduct& product, const TileSums tile, Index first) {
  const Index stride = product.layout.columns;
  const Index padded = product.layout.padded_columns();
  const Index column = tile.column + first;
  const Index rest = stride - column;
  const std::span<const ExtraRows> extras = product.extras;
  const RowCoding* const codings = product.codings;
  const bool stays = tile.is_last_block && product.activation;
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
  float* own = tile.data + first;
  float* to = product.output + tile.row * stride + column;
  for (Index row = tile.row; row < tile.row + tile.rows; ++row, own += tile.width, to += stride) {
    Floats sums[Vectors];
    JAGREC_UNROLL for (int v = 0; v < Vectors; ++v) sums[v] = Lanes::load(own + v * Lanes::count);
    if (!tile.is_first_block) {
      JAGREC_UNROLL for (int v = 0; v < Vectors; ++v) sums[v] +=
          load_up_to(to + v * Lanes::count, rest - v * Lanes::count);
    }
    if (codings != nullptr) {
      const RowCoding coding = codings[row];
      JAGREC_UNROLL for (int v = 0; v < Vectors; ++v) {
        sums[v] = Lanes::to_floats(bits_of(sums[v]) - weight_sums[v] * coding.zero) * coding.step;
      }
    }
    if (tile.is_last_block) {
      JAGREC_UNROLL for (int v = 0; v < Vectors; ++v) sums[v] = Lanes::multiply_add(sums[v], scales[v], biases[v]);
      for (const ExtraRows& extra : extras) {
        const float* const from = extra.data + (extra.row_of != nullptr ? extra.row_of[row] : row) * stride + column;
        Floats others[Vectors];
        JAGREC_UNROLL for (int v = 0; v < Vectors; ++v) others[v] =
            load_up_to(from + v * Lanes::count, rest - v * Lanes::count);
        if (extra.multiplies) {
          JAGREC_UNROLL for (int v = 0; v < Vectors; ++v) sums[v] *= others[v];
        } else {
          JAGREC_UNROLL for (int v = 0; v < Vectors; ++v) sums[v] += others[v];
        }
      }
      JAGREC_UNROLL for (int v = 0; v < Vectors; ++v) sums[v] = floors[v] > sums[v] ? floors[v] : sums[v];
    }
    if (stays) {
      JAGREC_UNROLL for (int v = 0; v < Vectors; ++v) Lanes::store(own + v * Lanes::count, sums[v]);
    } else {
      JAGREC_UNROLL for (int v = 0; v < Vectors; ++v)
          store_up_to(to + v * Lanes::count, sums[v], rest - v * Lanes::count);
    }
  }
}

JAGREC_TARGET inline void finish_tile(const PackedProduct& product, const TileSums& tile) {
  Index first = 0;
  for (; first + tile_vectors * Lanes::count <= tile.width; first += tile_vectors * Lanes::count) {
    finish_columns<tile_vectors>(product, tile, first);
  }
  for (; first < tile.width; first += Lanes::count) finish_columns<1>(product, tile, first);
  if (!tile.is_last_block || !product.activation) return;
  apply_to_floats(*product.activation, tile.data, tile.data, tile.data, tile.data, tile.rows * tile.width);
  const Index stride = product.layout.columns;
  const Index columns = std::min(tile.width, stride - tile.column);
  const float* from = tile.data;
  float* to = product.output + tile.row * stride + tile.column;
  for (Index rows = tile.rows; rows > 0; --rows, from += tile.width, to += stride) {
    for (Index j = 0; j < columns; j += Lanes::count) store_up_to(to + j, Lanes::load(from + j), columns - j);
  }
}

/// The rows [first_row, end_row) of the panels that start in [first_column, end_column). No sum depends on those.
JAGREC_TARGET inline void multiply_packed_part(const PackedProduct& product, const PackedKernel& kernel,
                                               Index first_row, Index end_row, Index first_column, Index end_column) {
  constexpr Index most_rows = ProductTile::most_rows;
  constexpr Index panel_row_bytes = PackedLayout::panel_columns * PackedLayout::word_bytes;
  alignas(cache_line_bytes) float sums[4 * most_rows * PackedLayout::panel_columns];
  // Finishing several tiles at once saves overhead. With long rows it would only bunch up the waits for memory.
  const Index rows_to_finish = product.runs.size() == 1 && product.runs[0].count <= 128 ? 3 * most_rows + 1 : 1;
  const Index words = product.layout.words();
  const Index tiles = (end_row - first_row + most_rows - 1) / most_rows;
  const Index prefetch_step = std::min(cache_line_bytes, (panel_row_bytes + tiles - 1) / tiles);
  const Index blocks = std::ssize(product.block_ends);
  for (Index block = 0, first_run = 0; block < blocks; first_run = product.block_ends[block++]) {
    const std::span<const WordRun> runs = product.runs.subspan(first_run, product.block_ends[block] - first_run);
    for (Index column = first_column; column < end_column; column += PackedLayout::panel_columns) {
      const Index width = product.layout.panel_width(column);
      TileSums done{sums, first_row, 0, column, width, block == 0, block + 1 == blocks};
      ProductTile tile{product.sources, runs, first_row, 0, product.weights + column * words, width, 0, 0, 0};
      if (column + PackedLayout::panel_columns < end_column) {
        tile.prefetch_distance = words * panel_row_bytes;
      } else if (block + 1 < blocks) {
        const Index further = product.runs[product.block_ends[block]].word - runs.front().word;
        tile.prefetch_distance = (further * width - (column - first_column) * words) * PackedLayout::word_bytes;
      }
      for (; tile.row < end_row; tile.row += tile.rows, ++tile.prefetch_turn) {
        const Index rest = end_row - tile.row;
        tile.rows = rest == most_rows + 2 ? 4 : std::min(most_rows, rest);
        const bool prefetches = tile.prefetch_distance != 0 && tile.prefetch_turn * prefetch_step < panel_row_bytes;
        tile.prefetch_step = prefetches ? prefetch_step : 0;
        if (product.non_zeros != nullptr) {
          const Index* const starts = product.non_zero_starts + block;
          multiply_non_zeros({product.non_zeros + starts[0], product.non_zeros + starts[1]}, tile.panel, width, sums);
        } else {
          kernel.multiply_tile(tile, sums + done.rows * width);
        }
        done.rows += tile.rows;
        if (done.rows < rows_to_finish && tile.rows < rest) continue;
        finish_tile(product, done);
        done.row += std::exchange(done.rows, 0);
      }
    }
  }
}
