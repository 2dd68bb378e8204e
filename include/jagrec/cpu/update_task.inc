// See simd/for_each_set.inc.

/// Sums a block of columns over the first of `uses` and the others of its row. Returns how many those are. Each use
/// prefetches the same columns for later ones, unconditionally: asking whether their row is new costs more.
template <int Vectors, class Rows>
JAGREC_TARGET Index sum_columns(const Rows& rows, std::span<const Occurrence> uses, Index column, float* sum) {
  // In uses. Rows come from memory, and gradients mostly from L3. Twice these distances overflow L1.
  constexpr Index row_lookahead = 16;
  constexpr Index gradient_lookahead = 8;
  const Index last = std::ssize(uses) - 1;
  const Index lanes = std::min(Lanes::count, rows.width() - column);
  Lanes::Vector sums[Vectors] = {};
  Index i = 0;
  do {
    const Index later_row = uses[std::min(i + row_lookahead, last)].row;
    rows.template prefetch_row<Vectors * Lanes::count>(later_row, column);
    if constexpr (Vectors == 1) rows.template prefetch_row<1>(later_row, column + lanes - 1);  // It may straddle lines.
    rows.template prefetch_gradient<Vectors * Lanes::count>(uses[std::min(i + gradient_lookahead, last)], column);

    const float* const terms = uses[i].gradient + column;
    const Lanes::Vector scale = Lanes::broadcast(uses[i].scale);
    JAGREC_UNROLL for (int v = 0; v < Vectors; ++v) {
      const Lanes::Vector term = Vectors > 1 ? Lanes::load(terms + v * Lanes::count) : Lanes::load_first(terms, lanes);
      sums[v] = Lanes::multiply_add(term, scale, sums[v]);
    }
    ++i;
  } while (i <= last && uses[i].row == uses[0].row);
  JAGREC_UNROLL for (int v = 0; v < Vectors; ++v) Lanes::store(sum + column + v * Lanes::count, sums[v]);
  return i;
}

/// The gradient of the first row that `uses` name. Returns how many are of that row.
template <class Rows>
JAGREC_TARGET Index sum_first_row(const Rows& rows, std::span<const Occurrence> uses, float* sum) {
  Index count = 1;
  Index column = 0;
  for (; column + 8 * Lanes::count <= rows.width(); column += 8 * Lanes::count)
    count = sum_columns<8>(rows, uses, column, sum);
  for (; column + 2 * Lanes::count <= rows.width(); column += 2 * Lanes::count)
    count = sum_columns<2>(rows, uses, column, sum);
  for (; column < rows.width(); column += Lanes::count) count = sum_columns<1>(rows, uses, column, sum);
  return count;
}

template <class Rule>
JAGREC_TARGET void run_update_task(const Rule rule, const UpdateTask& task, const RowBuffers buffers) {
  const ParameterRows<Rule> rows(rule, *task.update, buffers.widened);
  for (Index row = task.begin; row < task.end; ++row) {
    step_row(rule, rows.open(row, task.update->dense.data<const float>() + row * rows.width()));
    rows.close(row);
  }
  bool is_unfinished = false;  // Whether the last piece left uses of its row.
  for (std::span<const Occurrence> uses = task.uses; !uses.empty();) {
    const Index row = uses.front().row;
    const Index count = sum_first_row(rows, uses.first(std::min(most_float_terms, std::ssize(uses))), buffers.sum);
    uses = uses.subspan(count);
    if (count == most_float_terms || is_unfinished) [[unlikely]] {
      add_up_pieces(buffers, rows.width(), is_unfinished);
      is_unfinished = !uses.empty() && uses.front().row == row;
      if (is_unfinished) continue;
    }
    step_row(rule, rows.open(row, buffers.sum));
    rows.close(row);
  }
}
