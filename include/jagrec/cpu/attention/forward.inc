// The forward pass of one panel of queries. See panels.hpp, and simd/for_each_set.inc.

inline constexpr Index panel_lanes = 2 * Lanes::count;

/// Turns a tile of scores into exp(score − top), and brings `tops` and `totals` up to date. `keep` gets what the sums
/// of earlier tiles must be multiplied by. `bias` may be null.
template <int Vectors>
JAGREC_TARGET void weigh_by_softmax(float* tile, const float* bias, Index keys, float* tops, float* totals,
                                    float* keep) {
  constexpr Index width = Vectors * Lanes::count;
  Floats top[Vectors];
  JAGREC_UNROLL for (int v = 0; v < Vectors; ++v) top[v] = Lanes::load(tops + v * Lanes::count);
  for (Index row = 0; row < keys * width; row += width) {
    JAGREC_UNROLL for (int v = 0; v < Vectors; ++v) {
      const Index at = row + v * Lanes::count;
      if (bias != nullptr) Lanes::store(tile + at, biased_score(tile + at, bias + at));
      top[v] = Lanes::at_least(top[v], Lanes::load(tile + at));
    }
  }
  Floats sums[Vectors] = {};
  for (Index row = 0; row < keys * width; row += width) {
    JAGREC_UNROLL for (int v = 0; v < Vectors; ++v) {
      const Floats weight = exp_of_score(Lanes::load(tile + row + v * Lanes::count) - top[v]);
      Lanes::store(tile + row + v * Lanes::count, weight);
      sums[v] += weight;
    }
  }
  JAGREC_UNROLL for (int v = 0; v < Vectors; ++v) {
    const Index at = v * Lanes::count;
    const Floats kept = exp_of_score(Lanes::load(tops + at) - top[v]);
    Lanes::store(keep + at, kept);
    Lanes::store(tops + at, top[v]);
    Lanes::store(totals + at, Lanes::multiply_add(Lanes::load(totals + at), kept, sums[v]));
  }
}

JAGREC_TARGET inline void weigh_by_silu(float* tile, const float* bias, Index count) {
  for (Index at = 0; at < count; at += Lanes::count) {
    Floats score = Lanes::load(tile + at);
    if (bias != nullptr)
      score = Lanes::load(bias + at) == splat(hidden_score) ? Floats{} : score + Lanes::load(bias + at);
    Lanes::store(tile + at, score * sigmoid(score));
  }
}

/// Asks for one head of the rows that the next panel will be the first to touch, in self-attention. Their few pages at
/// a time are too little for the processor to see a stream in.
[[gnu::always_inline]] inline void prefetch_next_panel(const AttentionLayout& layout, const QueryPanel& panel,
                                                       Index head) {
  for (const AttentionRows* const rows : {&layout.query, &layout.key, &layout.value, &layout.output}) {
    const HeadRows own = rows->of(panel.bag, head);
    for (Index row = panel.first + panel.count, end = row + panel_lanes; row < end; ++row) {
      const auto first = reinterpret_cast<std::uintptr_t>(own.first) + row * own.stride * sizeof(float);
      for (Index at = 0; at < rows->width; at += floats_per_line)
        prefetch(first + at * sizeof(float), /*into_l1=*/false);
    }
  }
}

/// Leaves each head's `tops` and `totals` in `memory`, and if it `sums_values`, its `sums`.
template <int Vectors>
JAGREC_TARGET void scan_keys(const AttentionLayout& layout, const BiasTiles& biases, const QueryPanel& panel,
                             const PanelMemory& memory, bool sums_values) {
  constexpr Index width = Vectors * Lanes::count;
  const Index depth = layout.query.width;
  const Index columns = layout.value.width;
  for (Index head = 0; head < layout.heads; ++head)
    pack_transposed(layout.query, panel, head, layout.scale, width, memory.queries + head * depth * width);
  // Not −∞, which a hidden score less it would make NaN.
  std::fill_n(memory.tops, layout.heads * width, std::numeric_limits<float>::lowest());
  std::fill_n(memory.totals, layout.heads * width, 0.0F);
  std::fill_n(memory.sums, sums_values ? layout.heads * columns * width : 0, 0.0F);

  KeyBlock block = panel.block_from(layout, 0);
  for (const Index first_key = block.first; block.count > 0;
       block = panel.block_from(layout, block.first + block.count)) {
    BiasTiles::Tile tile{};
    for (Index head = 0; head < layout.heads; ++head) {
      if (head == 0 || layout.has_bias_by_head()) tile = biases.fill(panel, block, head, width, memory.bias);
      if (tile == BiasTiles::Tile::all_hidden) continue;
      const float* const bias = tile == BiasTiles::Tile::written ? memory.bias : nullptr;
      const HeadRows keys = layout.key.of(panel.bag, head);
      dot_with_panel<Vectors>({keys[block.first], keys.stride}, block.count, depth,
                              memory.queries + head * depth * width, memory.scores);
      float keep[width];
      if (layout.is_softmax) {
        weigh_by_softmax<Vectors>(memory.scores, bias, block.count, memory.tops + head * width,
                                  memory.totals + head * width, keep);
      } else {
        weigh_by_silu(memory.scores, bias, block.count * width);
      }
      if (!sums_values) continue;
      if (block.first == first_key) prefetch_next_panel(layout, panel, head);
      const HeadRows values = layout.value.of(panel.bag, head);
      add_weighted_rows<Vectors>({values[block.first], values.stride}, block.count, columns, memory.scores,
                                 layout.is_softmax ? keep : all_kept, memory.sums + head * columns * width);
    }
  }
}

/// Writes a panel's output. Or if `terms` is not null, it writes only those, which have a row for each query.
JAGREC_TARGET inline void attend(const AttentionLayout& layout, const BiasTiles& biases, const QueryPanel& panel,
                                 const PanelMemory& memory, SoftmaxTerms* terms) {
  const bool sums_values = layout.has_values && terms == nullptr;
  const Index width = panel.count <= Lanes::count ? Lanes::count : panel_lanes;
  (width == panel_lanes ? scan_keys<2> : scan_keys<1>)(layout, biases, panel, memory, sums_values);

  for (Index head = 0; head < layout.heads; ++head) {
    const HeadRows output = layout.output.of(panel.bag, head);
    const float* const totals = memory.totals + head * width;
    for (Index lane = 0; !sums_values && lane < panel.count; ++lane) {
      const float top = memory.tops[head * width + lane];
      const Index query = panel.first + lane;
      if (terms == nullptr) {
        *output[query] = top + std::log(totals[lane]);
      } else {
        terms[(panel.bag.queries.begin + query) * layout.heads + head] = {top,
                                                                          totals[lane] == 0 ? 0 : 1 / totals[lane]};
      }
    }
    if (!sums_values) continue;
    float* const sums = memory.sums + head * layout.value.width * width;
    for (Index lane = 0; layout.is_softmax && lane < width; lane += Lanes::count) {
      const Floats total = Lanes::load(totals + lane);
      const Floats factor = total == Floats{} ? Floats{} : 1.0F / total;
      for (Index at = lane; at < layout.value.width * width; at += width)
        Lanes::store(sums + at, Lanes::load(sums + at) * factor);
    }
    transpose_scaled({sums, width}, layout.value.width, panel.count, layout.output_scale,
                     {output[panel.first], output.stride});
  }
}
