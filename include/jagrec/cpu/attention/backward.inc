// The backward pass of one panel of queries, which computes its scores again. See panels.hpp, and
// simd/for_each_set.inc.

/// Turns a tile of scores into their weights, and a tile of the weights' gradients into the scores'. `tops`, `factors`
/// and `means` have a number for each lane. Without values, the weights have no gradients of their own.
JAGREC_TARGET inline void differentiate_softmax(float* scores, float* gradients, bool has_values, const float* bias,
                                                Index count, const float* tops, const float* factors,
                                                const float* means) {
  for (Index at = 0; at < count; at += Lanes::count) {
    const Index lane = at & (panel_lanes - 1);
    const Floats score = bias != nullptr ? biased_score(scores + at, bias + at) : Lanes::load(scores + at);
    const Floats weight = exp_of_score(score - Lanes::load(tops + lane)) * Lanes::load(factors + lane);
    Lanes::store(scores + at, weight);
    Lanes::store(gradients + at,
                 weight * ((has_values ? Lanes::load(gradients + at) : Floats{}) - Lanes::load(means + lane)));
  }
}

JAGREC_TARGET inline void differentiate_silu(float* scores, float* gradients, const float* bias, Index count) {
  for (Index at = 0; at < count; at += Lanes::count) {
    const Floats term = bias != nullptr ? Lanes::load(bias + at) : Floats{};
    const Floats score = term == splat(hidden_score) ? Floats{} : Lanes::load(scores + at) + term;
    const Floats gate = sigmoid(score);
    const Floats weight = score * gate;
    const Floats slope = Lanes::multiply_add(gate, score - weight, gate);
    Lanes::store(scores + at, weight);
    Lanes::store(gradients + at, term == splat(hidden_score) ? Floats{} : Lanes::load(gradients + at) * slope);
  }
}

/// Adds to each of `keys` rows of `to` the panel's `rows`, weighted by that key's row of `tile`.
JAGREC_TARGET inline void add_to_keys(const float* tile, Index keys, Index queries, const float* rows, Index columns,
                                      HeadRows to) {
  for (Index column = 0; column < columns; column += panel_lanes) {
    const TileProduct product{{tile, panel_lanes},
                              rows + column,
                              whole_lines(columns),
                              {to.first + column, to.stride},
                              keys,
                              std::min(panel_lanes, columns - column),
                              queries,
                              all_kept};
    (product.columns > Lanes::count ? multiply_in_panel<2> : multiply_in_panel<1>)(product);
  }
}

/// Copies one head of a panel's rows, each padded with zeros to whole cache lines.
JAGREC_TARGET inline void pack_rows(const AttentionRows& rows, const QueryPanel& panel, Index head, float factor,
                                    float* packed) {
  const HeadRows own = rows.of(panel.bag, head);
  for (Index lane = 0; lane < panel.count; ++lane, packed += whole_lines(rows.width)) {
    for (Index i = 0; i < whole_lines(rows.width); i += Lanes::count) {
      const float* const from = own[panel.first + lane] + i;
      Lanes::store(packed + i, i < rows.width ? load_padded(from, rows.width - i, Floats{}) * factor : Floats{});
    }
  }
}

/// Fills a head's `tops`, `means` and, in place of `totals`, its factors.
JAGREC_TARGET inline void load_softmax_terms(const AttentionLayout& layout, const AttentionGradients& gradients,
                                             const QueryPanel& panel, Index head, const SoftmaxTerms* terms,
                                             const PanelMemory& memory) {
  const HeadRows output = layout.output.of(panel.bag, head);
  const HeadRows incoming = gradients.incoming.of(panel.bag, head);
  for (Index lane = 0; lane < panel_lanes; ++lane) {
    const Index query = panel.first + std::min(lane, panel.count - 1);
    Floats products{};
    for (Index i = 0; i < layout.value.width; i += Lanes::count) {
      const Index rest = layout.value.width - i;
      products += load_padded(output[query] + i, rest, Floats{}) * load_padded(incoming[query] + i, rest, Floats{});
    }
    const Index at = head * panel_lanes + lane;
    const SoftmaxTerms own = layout.has_values
                                 ? terms[(panel.bag.queries.begin + query) * layout.heads + head]
                                 : SoftmaxTerms{std::max(*output[query], std::numeric_limits<float>::lowest()), 1};
    memory.tops[at] = lane < panel.count ? own.top : std::numeric_limits<float>::max();
    memory.totals[at] = own.factor;
    memory.means[at] = layout.has_values ? sum_of_lanes(products) : -*incoming[query];
  }
}

/// Adds a panel's part to each gradient, and to `bias_sums`. No other thread may have its queries or its keys.
JAGREC_TARGET inline void attend_backward(const AttentionLayout& layout, const AttentionGradients& gradients,
                                          const BiasTiles& biases, const QueryPanel& panel, const PanelMemory& memory,
                                          const SoftmaxTerms* terms, double* bias_sums) {
  constexpr Index width = panel_lanes;
  KeyBlock block = panel.block_from(layout, 0);
  if (block.count == 0) return;
  const Index depth = layout.query.width;
  const Index columns = layout.value.width;
  const Index room = whole_lines(std::max(depth, columns)) * width;  // Of a head.
  for (Index head = 0; head < layout.heads; ++head) {
    pack_transposed(layout.query, panel, head, layout.scale, width, memory.queries + head * room);
    pack_rows(layout.query, panel, head, layout.scale, memory.query_rows + head * room);
    if (layout.is_softmax) load_softmax_terms(layout, gradients, panel, head, terms, memory);
    if (!layout.has_values) continue;
    pack_transposed(gradients.incoming, panel, head, layout.output_scale, width, memory.incoming + head * room);
    pack_rows(gradients.incoming, panel, head, layout.output_scale, memory.incoming_rows + head * room);
  }
  std::fill_n(memory.sums, layout.heads * room, 0.0F);

  float* const tile = memory.score_gradients;
  for (; block.count > 0; block = panel.block_from(layout, block.first + block.count)) {
    const Index count = block.count * width;
    BiasTiles::Tile kind{};
    for (Index head = 0; head < layout.heads; ++head) {
      if (head == 0 || layout.has_bias_by_head()) kind = biases.fill(panel, block, head, width, memory.bias);
      if (kind == BiasTiles::Tile::all_hidden) continue;
      const float* const bias = kind == BiasTiles::Tile::written ? memory.bias : nullptr;
      const auto in_block = [&](const AttentionRows& rows) {
        const HeadRows all = rows.of(panel.bag, head);
        return HeadRows{all[block.first], all.stride};
      };
      dot_with_panel<2>(in_block(layout.key), block.count, depth, memory.queries + head * room, memory.scores);
      if (layout.has_values)
        dot_with_panel<2>(in_block(layout.value), block.count, columns, memory.incoming + head * room, tile);
      if (layout.is_softmax) {
        differentiate_softmax(memory.scores, tile, layout.has_values, bias, count, memory.tops + head * width,
                              memory.totals + head * width, memory.means + head * width);
      } else {
        differentiate_silu(memory.scores, tile, bias, count);
      }
      if (layout.has_values) {
        add_to_keys(memory.scores, block.count, panel.count, memory.incoming_rows + head * room, columns,
                    in_block(gradients.value));
      }
      add_to_keys(tile, block.count, panel.count, memory.query_rows + head * room, depth, in_block(gradients.key));
      add_weighted_rows<2>(in_block(layout.key), block.count, depth, tile, all_kept, memory.sums + head * room);

      if (gradients.scores != nullptr) {
        const Index keys = panel.bag.keys.size();
        float* const first = gradients.scores + (panel.bag.queries.begin + panel.first) * keys + block.first;
        transpose_scaled({tile, width}, block.count, panel.count, 1, {first, keys});
      }
      if (bias_sums == nullptr) continue;
      // Heads that share a bias add up their tiles first.
      const bool adds_earlier = head > 0 && !layout.has_bias_by_head();
      for (Index at = 0; at < count; at += Lanes::count) {
        float* const sum = memory.bias_gradients + at;
        Lanes::store(sum, Lanes::load(tile + at) + (adds_earlier ? Lanes::load(sum) : Floats{}));
      }
      if (head + 1 == layout.heads || layout.has_bias_by_head())
        biases.add_gradient(panel, block, head, width, memory.bias_gradients, bias_sums);
    }
  }

  for (Index head = 0; head < layout.heads; ++head) {
    const HeadRows rows{memory.query_rows, whole_lines(depth)};
    transpose_scaled({memory.sums + head * room, width}, depth, panel.count, layout.scale, rows);
    const HeadRows totals = gradients.query.of(panel.bag, head);
    for (Index lane = 0; lane < panel.count; ++lane) {
      for (Index i = 0; i < depth; i += Lanes::count) {
        float* const to = totals[panel.first + lane] + i;
        store_within(to, depth - i,
                     load_padded(to, depth - i, Floats{}) + load_padded(rows[lane] + i, depth - i, Floats{}));
      }
    }
  }
}
