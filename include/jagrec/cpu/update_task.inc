// See simd/for_each_set.inc.

/// Sums a block of columns over at least one contribution, and prefetches those columns for later ones. It reads past
/// the span for that, so `contributions` must be in a UseList, which is padded.
template <int Vectors>
[[gnu::always_inline]] JAGREC_TARGET inline void sum_columns(std::span<const Contribution> contributions, Index column,
                                                             Index lanes, float* sum) {
  Lanes::Vector sums[Vectors] = {};
  for (const Contribution& contribution : contributions) {
    const float* const later = (&contribution)[UseList::lookahead].gradient + column;
    prefetch<Vectors * sizeof(Lanes::Vector)>(reinterpret_cast<std::uintptr_t>(later), /*into_l1=*/true);
    const float* terms = contribution.gradient + column;
    asm("" : "+r"(terms));  // Or g++ keeps each vector's offset in a register of its own.
    const Lanes::Vector scale = Lanes::broadcast(contribution.scale);
    JAGREC_UNROLL for (int v = 0; v < Vectors; ++v) {
      const Lanes::Vector term = Vectors > 1 ? Lanes::load(terms + v * Lanes::count) : Lanes::load_first(terms, lanes);
      sums[v] = Lanes::multiply_add(term, scale, sums[v]);
    }
  }
  JAGREC_UNROLL for (int v = 0; v < Vectors; ++v) Lanes::store(sum + column + v * Lanes::count, sums[v]);
}

JAGREC_TARGET inline void sum_any_width(std::span<const Contribution> contributions, Index width, float* sum) {
  Index column = 0;
  for (; column + 8 * Lanes::count <= width; column += 8 * Lanes::count)
    sum_columns<8>(contributions, column, Lanes::count, sum);
  for (; column + 2 * Lanes::count <= width; column += 2 * Lanes::count)
    sum_columns<2>(contributions, column, Lanes::count, sum);
  for (; column < width; column += Lanes::count)
    sum_columns<1>(contributions, column, std::min(Lanes::count, width - column), sum);
}

/// Where `Width` is not `dynamic`, a row's gradient stays in registers.
template <Index Width, class Rule>
JAGREC_TARGET void step_listed_rows(const Rule rule, const ParameterUpdate& update, const RowBuffers buffers) {
  const ParameterRows<Rule, Width> rows(rule, update, buffers.widened);
  const UseList& list = *buffers.list;
  for (Index i = 0; i < UseList::lookahead && i < list.row_count; ++i) rows.prefetch_row(list.rows[i]);
  for (Index i = 0, begin = 0; i < list.row_count; begin = list.ends[i++]) {
    rows.prefetch_row(list.rows[i + UseList::lookahead]);
    const std::span contributions(&list.contributions[begin], list.ends[i] - begin);
    if constexpr (Width == dynamic) {
      sum_any_width(contributions, rows.width(), buffers.sum);
      step_row(rule, rows.open(list.rows[i], buffers.sum));
      rows.close(list.rows[i]);
    } else {
      constexpr int vectors = std::min<Index>(Width / Lanes::count, 8);
      alignas(Lanes::Vector) float sum[Width];
      JAGREC_UNROLL for (Index column = 0; column < Width; column += vectors * Lanes::count)
          sum_columns<vectors>(contributions, column, Lanes::count, sum);
      step_row(rule, rows.open(list.rows[i], sum));
    }
  }
}

/// The usual rules and widths of tables have kernels of their own.
template <class Rule>
auto listed_rows_kernel([[maybe_unused]] const TensorRef& weight) {
  if constexpr (Lanes::count > 4 && (std::same_as<Rule, Sgd> || std::same_as<Rule, RowWiseAdagrad>)) {
    const Index width = weight.dtype == DType::float32 ? weight.shape.numel(1) : dynamic;
    if (width == 16) return &step_listed_rows<16, Rule>;
    if (width == 32) return &step_listed_rows<32, Rule>;
    if (width == 64) return &step_listed_rows<64, Rule>;
    if (width == 128) return &step_listed_rows<128, Rule>;
  }
  return &step_listed_rows<dynamic, Rule>;
}

/// Sums any number of uses of one row, in pieces.
JAGREC_TARGET inline void sum_long_row(const Uses& uses, Index width, const RowBuffers& buffers) {
  for (Index first = 0; first < uses.size(); first += most_float_terms) {
    const Index count = std::min(most_float_terms, uses.size() - first);
    buffers.list->list_contributions(uses.part(first, count));
    sum_any_width(std::span(buffers.list->contributions).first(count), width, buffers.sum);
    add_up_pieces(buffers, width, first > 0);
  }
}

template <class Rule>
JAGREC_TARGET void run_update_task(const Rule rule, const UpdateTask& task, const RowBuffers buffers) {
  const ParameterRows<Rule> rows(rule, *task.update, buffers.widened);
  for (Index row = task.begin; row < task.end; ++row) {
    step_row(rule, rows.open(row, task.update->dense.data<const float>() + row * rows.width()));
    rows.close(row);
  }
  if (task.uses.size() == 0) return;

  const Index listed = buffers.list->fill(task.uses);
  listed_rows_kernel<Rule>(task.update->weight)(rule, *task.update, buffers);
  if (listed == task.uses.size()) return;

  const Index row = task.uses.row(listed);
  sum_long_row(task.uses.part(listed, task.uses.size() - listed), rows.width(), buffers);
  step_row(rule, rows.open(row, buffers.sum));
  rows.close(row);
}
