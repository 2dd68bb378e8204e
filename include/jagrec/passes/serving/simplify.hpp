#pragma once

#include <algorithm>
#include <numeric>
#include <utility>
#include <vector>

#include "jagrec/ops/concat.hpp"
#include "jagrec/ops/gather.hpp"
#include "jagrec/ops/interaction.hpp"
#include "jagrec/ops/linear.hpp"
#include "jagrec/ops/pair_dots.hpp"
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
      if (const auto* const product = call.as<MatMul>()) make_linear(call, *product);
      if (const auto* const permutation = call.as<PermuteAxes>()) join_permutations(call, *permutation);
      if (call.function()) move_permutation_past(call);
    });
  }

 private:
  bool is_fixed(ValueId value) const { return !editor_.is_new(value) && is_fixed_[value]; }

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
      if (std::exchange(permutation, own) != nullptr && !is_like_first(call, *own)) return;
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

  bool is_like_first(const OpCall& call, const PermuteAxes& permutation) const {
    for (const ValueId operand : call.operands) {
      if (is_fixed(operand) || editor_.rank(operand) == 0) continue;
      return editor_.producer(operand).as<PermuteAxes>()->axes == permutation.axes;
    }
    return true;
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
