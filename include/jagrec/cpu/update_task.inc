// See simd/for_each_set.inc.

/// Sums a block of columns over the uses [begin, end), and prefetches those columns for later ones.
template <int Vectors>
[[gnu::always_inline]] JAGREC_TARGET inline void sum_columns(const Uses& uses, Index begin, Index end, Index column,
                                                             Index lanes, float* sum) {
  constexpr Index lookahead = 8;
  Lanes::Vector sums[Vectors] = {};
  for (Index i = begin; i < end; ++i) {
    const float* const later = uses.contribution(std::min(i + lookahead, uses.size() - 1)).gradient + column;
    prefetch<Vectors * sizeof(Lanes::Vector)>(reinterpret_cast<std::uintptr_t>(later), /*into_l1=*/true);
    const float* const terms = uses.contribution(i).gradient + column;
    const Lanes::Vector scale = Lanes::broadcast(uses.contribution(i).scale);
    JAGREC_UNROLL for (int v = 0; v < Vectors; ++v) {
      const Lanes::Vector term = Vectors > 1 ? Lanes::load(terms + v * Lanes::count) : Lanes::load_first(terms, lanes);
      sums[v] = Lanes::multiply_add(term, scale, sums[v]);
    }
  }
  JAGREC_UNROLL for (int v = 0; v < Vectors; ++v) Lanes::store(sum + column + v * Lanes::count, sums[v]);
}

JAGREC_TARGET inline void sum_uses(const Uses uses, Index begin, Index end, Index width, float* sum) {
  Index column = 0;
  for (; column + 8 * Lanes::count <= width; column += 8 * Lanes::count)
    sum_columns<8>(uses, begin, end, column, Lanes::count, sum);
  for (; column + 2 * Lanes::count <= width; column += 2 * Lanes::count)
    sum_columns<2>(uses, begin, end, column, Lanes::count, sum);
  for (; column < width; column += Lanes::count)
    sum_columns<1>(uses, begin, end, column, std::min(Lanes::count, width - column), sum);
}

template <class Rule>
JAGREC_TARGET void run_update_task(const Rule rule, const UpdateTask& task, const RowBuffers buffers) {
  const ParameterRows<Rule> rows(rule, *task.update, buffers.widened);
  for (Index row = task.begin; row < task.end; ++row) {
    step_row(rule, rows.open(row, task.update->dense.data<const float>() + row * rows.width()));
    rows.close(row);
  }
  const Uses uses = task.uses;
  if (uses.size() == 0) return;

  // Where each row's uses start, so that a row is prefetched just once, however many it has.
  std::array<Index, UpdateTask::most_rows + 1> starts;
  Index count = 1;
  starts[0] = 0;
  for (Index use = 1; use < uses.size(); ++use) {
    starts[count] = use;
    count += uses.row(use) != uses.row(use - 1) ? 1 : 0;
  }
  starts[count] = uses.size();

  constexpr Index lookahead = 8;
  for (Index i = 0; i < count; ++i) {
    if (i + lookahead < count) rows.prefetch_row(uses.row(starts[i + lookahead]));
    for (Index first = starts[i]; first < starts[i + 1]; first += most_float_terms) {
      sum_uses(uses, first, std::min(first + most_float_terms, starts[i + 1]), rows.width(), buffers.sum);
      if (starts[i + 1] - starts[i] > most_float_terms) add_up_pieces(buffers, rows.width(), first > starts[i]);
    }
    const Index row = uses.row(starts[i]);
    step_row(rule, rows.open(row, buffers.sum));
    rows.close(row);
  }
}
