#pragma once

#include <algorithm>
#include <optional>
#include <utility>
#include <vector>

#include "jagrec/ops/concat.hpp"
#include "jagrec/ops/dropout.hpp"
#include "jagrec/ops/gather.hpp"
#include "jagrec/ops/interaction.hpp"
#include "jagrec/ops/linear.hpp"
#include "jagrec/ops/pair_dots.hpp"
#include "jagrec/ops/quantized_linear.hpp"
#include "jagrec/passes/serving/editor.hpp"
#include "jagrec/passes/serving/fold_weights.hpp"

// The ways in which models spell one computation, brought to the one that the later passes know.
namespace jagrec::detail {

/// Makes a linear layer of each product with a matrix of weights. Moves permutations past elementwise ops, so that the
/// two around a batch norm cancel.
class Simplification {
 public:
  explicit Simplification(const Exported<Cpu>& model) : editor_(model), is_fixed_(find_fixed_values(model)) {}

  [[gnu::cold]] Exported<Cpu> run() && {
    return std::move(editor_).apply([&](const OpCall& call) {
      if (changes_nothing(call)) return editor_.replace(call.outputs[0], call.operands[0]);
      if (const auto* const product = call.as<MatMul>()) make_linear(call, *product);
      if (const auto* const permutation = call.as<PermuteAxes>()) join_permutations(call, *permutation);
      if (const auto* const reshape = call.as<Reshape>()) run_layers_unflattened(call, *reshape);
      if (call.function()) move_permutation_past(call);
    });
  }

 private:
  bool is_fixed(ValueId value) const { return !editor_.is_new(value) && is_fixed_[value]; }

  bool changes_nothing(const OpCall& call) const {
    if (call.as<Reshape>() == nullptr && call.as<Expand>() == nullptr) return call.as<DropoutOp>() != nullptr;
    return is_same_size(editor_.sizes(call.outputs[0]), editor_.sizes(call.operands[0]));
  }

  void make_linear(const OpCall& call, const MatMul& product) {
    const ValueId right = call.operands[1];
    if (product.transpose_left || !is_fixed(right) || editor_.rank(right) != 2) return;
    const ValueId weight = product.transpose_right ? right : editor_.emit(PermuteAxes{{1, 0}}, {right});
    editor_.replace(call.outputs[0], editor_.add(LinearOp{}, {call.operands[0], weight, no_value}));
  }

  void join_permutations(const OpCall& call, const PermuteAxes& second) {
    const OpCall& before = editor_.producer(call.operands[0]);
    const auto* const first = before.as<PermuteAxes>();
    if (first == nullptr) return;
    PermuteAxes both = second;
    for (int axis = 0; axis < std::ssize(both.axes); ++axis) both.axes[axis] = first->source_of(second.source_of(axis));
    const ValueId x = before.operands[0];
    editor_.replace(call.outputs[0], std::ranges::is_sorted(both.axes) ? x : editor_.add(both, {x}));
  }

  /// If each operand is permuted alike, or is made of weights, which are then permuted back.
  [[gnu::cold]] void move_permutation_past(const OpCall& call) {
    const int rank = editor_.rank(call.outputs[0]);
    const PermuteAxes* permutation = nullptr;
    for (const ValueId operand : call.operands) {
      if (is_fixed(operand) || editor_.rank(operand) == 0) continue;
      const auto* const own = editor_.producer(operand).as<PermuteAxes>();
      if (own == nullptr || editor_.rank(operand) != rank) return;
      if (permutation != nullptr && permutation->axes != own->axes) return;
      permutation = own;
    }
    if (permutation == nullptr) return;
    PermuteAxes inverse = *permutation;
    for (int axis = 0; axis < rank; ++axis) inverse.axes[permutation->source_of(axis)] = axis;
    std::vector<ValueId> operands = call.operands;
    for (ValueId& operand : operands) {
      if (editor_.rank(operand) == 0) continue;
      if (!is_fixed(operand)) {
        operand = editor_.producer(operand).operands[0];
        continue;
      }
      Dims padded;
      for (int axis = editor_.rank(operand); axis < rank; ++axis) padded.push_back(1);
      for (const Index size : editor_.shape(operand)) padded.push_back(size);
      operand = editor_.add(inverse, {editor_.add(Reshape{padded}, {operand})});
    }
    const ValueId result = editor_.add({call.op, call.attributes, std::move(operands)}).outputs[0];
    editor_.replace(call.outputs[0], editor_.add(*permutation, {result}));
  }

  /// The operand whose rows the op's follow from, if its others are weights for each column. Otherwise nothing.
  std::optional<Index> row_operand(const OpCall& call) const {
    if (call.as<LinearOp>() != nullptr || call.as<QuantizedLinear>() != nullptr) return 0;
    std::optional<Index> found;
    for (Index i = 0; call.function() && i < std::ssize(call.operands); ++i) {
      if (is_fixed(call.operands[i]) && editor_.rank(call.operands[i]) < 2) continue;
      if (found || editor_.rank(call.operands[i]) != 2) return std::nullopt;
      found = i;
    }
    return found;
  }

  /// `layers(x.view(-1, width)).view(a, b, -1)`, as in MultiheadAttention, becomes `layers(x.view(a, b, width))`, which
  /// keeps the samples' axis.
  [[gnu::cold]] void run_layers_unflattened(const OpCall& call, const Reshape& last) {
    ValueId x = call.operands[0];
    const Shape result = editor_.shape(call.outputs[0]);
    const Index columns = editor_.rank(x) == 2 ? editor_.shape(x)[1] : dynamic;
    const bool keeps_columns = result.rank() > 2 && result.end()[-1] == columns;
    if (columns < 1 || result.rank() < 2 || result.rank() == Shape::rank_limit || (!keeps_columns && columns != 1))
      return;
    std::vector<const OpCall*> chain;
    while (editor_.has_one_reader(x) && row_operand(editor_.producer(x))) {
      chain.push_back(&editor_.producer(x));
      x = chain.back()->operands[*row_operand(*chain.back())];
    }
    const OpCall& first = editor_.producer(x);
    if (chain.empty() || first.as<Reshape>() == nullptr || editor_.rank(first.operands[0]) < 3 ||
        editor_.shape(x)[1] < 1)
      return;

    // Its sizes may be read from anything but the flattened rows.
    std::vector<ValueId> operands{first.operands[0]};
    Dims sizes;
    bool reads_flattened = false;
    for (int axis = 0; axis < result.rank() - (keeps_columns ? 1 : 0); ++axis) {
      const auto to_value = [&](const Symbol& symbol) {
        reads_flattened = reads_flattened || call.operands[symbol.source] == call.operands[0];
        return size_of_value(call.operands[symbol.source], symbol.axis);
      };
      sizes.push_back(bind_size(substitute(last.shape[axis], to_value), operands));
    }
    if (reads_flattened) return;
    sizes.push_back(editor_.shape(x)[1]);
    const Dims wanted =
        spliced(editor_.sizes(call.outputs[0]), sizes.rank() - 1, keeps_columns ? 1 : 0, {sizes.end()[-1]});
    x = operands[0];
    if (!is_same_size(spliced(editor_.sizes(x), 0, 1, {}), spliced(wanted, 0, 1, {})))
      x = editor_.add(Reshape{sizes}, operands);
    for (auto link = chain.rbegin(); link != chain.rend(); ++link) {
      Node node = **link;
      node.operands[*row_operand(**link)] = x;
      x = editor_.add(std::move(node)).outputs[0];
    }
    operands = call.operands;
    operands[0] = x;
    editor_.replace(call.outputs[0], keeps_columns ? x : editor_.add(last, std::move(operands)));
  }

  GraphEditor editor_;
  std::vector<bool> is_fixed_;
};

/// Makes a PairDots of each dot interaction. The weights must have been folded.
class InteractionFinding {
 public:
  explicit InteractionFinding(const Exported<Cpu>& model) : editor_(model) {}

  [[gnu::cold]] Exported<Cpu> run() && {
    return std::move(editor_).apply([&](const OpCall& call) {
      if (call.as<Interaction>() != nullptr) split_interaction(call);
      if (const auto* const gather = call.as<Gather<true>>()) find_picked_products(call, gather->axis);
    });
  }

 private:
  [[gnu::cold]] void split_interaction(const OpCall& call) {
    constexpr Index most_vectors = 512;  // Since their pairs are listed.
    const Index width = editor_.shape(call.operands[0])[1];
    const Index count = 1 + editor_.shape(call.operands[1])[1] / width;
    if (count < 2 || count > most_vectors) return;
    const auto place = [&](Index i) { return i == 0 ? VectorPlace{} : VectorPlace{1, (i - 1) * width}; };
    PairDots::Attributes dots{width};
    for (Index i = 0; i < count; ++i) {
      for (Index j = i + 1; j < count; ++j) dots.pairs.push_back({place(i), place(j)});
    }
    const Concat both({{width, std::ssize(dots.pairs)}});
    const ValueId products = editor_.add(PairDots(std::move(dots)), call.operands);
    editor_.replace(call.outputs[0], editor_.add(both, {call.operands[0], products}));
  }

  /// `bmm(x, x.transpose(1, 2))[:, rows, columns]`, which is a gather from the flattened products.
  [[gnu::cold]] void find_picked_products(const OpCall& call, int axis) {
    const OpCall& flatten = editor_.producer(call.operands[0]);
    const auto* const picks = editor_.weight(call.operands[1]);
    if (flatten.as<Reshape>() == nullptr || picks == nullptr || picks->tensor.rank() != 1) return;
    const OpCall& product = editor_.producer(flatten.operands[0]);
    const auto* const matmul = product.as<MatMul>();
    if (matmul == nullptr || matmul->transpose_left || matmul->transpose_right) return;
    const ValueId x = product.operands[0];
    const OpCall& transpose = editor_.producer(product.operands[1]);
    const Shape shape = editor_.shape(x);
    if (transpose.as<PermuteAxes>() == nullptr || !transpose.as<PermuteAxes>()->is_transpose()) return;
    if (transpose.operands[0] != x || shape.rank() != 3) return;
    const Index count = shape[1];
    const Index width = shape[2];
    const Shape flat = editor_.shape(call.operands[0]);
    if (count < 1 || width < 1 || flat.rank() != 2 || flat[1] != checked_mul(count, count) || axis % 2 == 0) return;

    PairDots::Attributes dots{width};
    for (Index i = 0; i < picks->tensor.size(0); ++i) {
      const Index pick = load_integer(ref_of(picks->tensor).address, i, picks->tensor.dtype());
      if (!is_row(pick, flat[1])) return;
      dots.pairs.push_back({{0, pick / count * width}, {0, pick % count * width}});
    }
    if (dots.pairs.empty()) return;
    const ValueId rows = editor_.add(Reshape{{size_of_value(0, 0), count * width}}, {x});
    editor_.replace(call.outputs[0], editor_.add(PairDots(std::move(dots)), {rows}));
  }

  GraphEditor editor_;
};

}  // namespace jagrec::detail
