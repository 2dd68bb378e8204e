#pragma once

#include <algorithm>
#include <cmath>
#include <optional>
#include <utility>
#include <vector>

#include "jagrec/ops/attention_op.hpp"
#include "jagrec/ops/linear.hpp"
#include "jagrec/ops/normalize.hpp"
#include "jagrec/passes/serving/nan_tests.hpp"

namespace jagrec::detail {

/// Makes an Attention of each that a model has written out, so that its scores are not stored. The weights must have
/// been folded.
///
///     softmax(mask(q @ kᵀ · scale)) @ v                 as in MultiheadAttention, when it is asked for its weights
///     (silu(q @ kᵀ · scale + bias) · mask / n) @ v      as in HSTU
class AttentionFinding {
 public:
  explicit AttentionFinding(const Exported<Cpu>& model) : editor_(model), is_tested_(find_tested_for_nan(model)) {}

  [[gnu::cold]] Exported<Cpu> run() && {
    return std::move(editor_).apply([&](const OpCall& call) {
      if (const auto* const product = call.as<MatMul>()) find_written_out(call, *product);
    });
  }

 private:
  using Function = ElementwiseFunction;
  using Slot = AttentionSlot;

  /// How far a search goes back, which keeps the pass linear. Attention as it is usually written takes half as many.
  static constexpr int longest_chain = 8;

  /// What has been found of one attention, from its weights back.
  struct Parts {
    Attention op{.scale = 1};
    ValueId scores = no_value;
    std::vector<ValueId> masks{};
    /// Scalars by which the weights, and so the output, are multiplied or divided.
    std::vector<std::pair<Function, ValueId>> factors{};
  };

  [[gnu::cold]] void find_written_out(const OpCall& call, const MatMul& product) {
    const ValueId weights = call.operands[0];
    // One query would leave most of the kernel's lanes idle.
    if (product.transpose_left || product.transpose_right || editor_.shape(weights).end()[-2] == 1) return;
    // Where every key is hidden, an Attention gives 0 and not NaN.
    if (editor_.is_new(call.outputs[0]) || is_tested_[call.outputs[0]]) return;
    Parts parts;
    if (!take_softmax(weights, parts) && !take_masked_silu(weights, parts)) return;
    if (!take_scale_and_masks(parts)) return;
    const OpCall& dots = editor_.producer(parts.scores);
    if (!is_scores(parts.scores) || dots.as<MatMul>()->transpose_left) return;
    // A product with a weight is faster packed.
    if (editor_.weight(dots.operands[1]) != nullptr || editor_.weight(call.operands[1]) != nullptr) return;
    // A mask may not stretch the scores' last two axes.
    for (const int back : {1, 2}) {
      if (editor_.shape(parts.scores).end()[-back] == 1) return;
    }
    std::vector<ValueId> operands{dots.operands[0],
                                  dots.as<MatMul>()->transpose_right ? dots.operands[1] : transposed(dots.operands[1]),
                                  call.operands[1], no_value, no_value};
    for (const ValueId mask : merged(std::move(parts.masks))) operands.push_back(mask);
    operands.resize(Slot::count, no_value);
    ValueId result = editor_.add(parts.op, std::move(operands));
    for (const auto& [function, factor] : parts.factors) result = editor_.emit(function, {result, factor});
    editor_.replace(call.outputs[0], result);
  }

  bool take_softmax(ValueId weights, Parts& parts) const {
    const OpCall& call = editor_.producer(weights);
    const auto* const softmax = call.as<SoftmaxOp<false>>();
    const int rank = editor_.rank(weights);
    if (softmax == nullptr || !editor_.has_one_reader(weights)) return false;
    if (axis_from_front({}, softmax->axis, rank) != rank - 1) return false;
    parts.scores = call.operands[0];
    return true;
  }

  /// Without a mask it would be an MLP.
  bool take_masked_silu(ValueId weights, Parts& parts) {
    return take_factors(weights, parts) && parts.scores != no_value && !parts.masks.empty();
  }

  /// Whether `value` is a product of scalars, masks of 0 and 1, and at most one SiLU of scores.
  [[gnu::cold]] bool take_factors(ValueId value, Parts& parts, int most_ops = longest_chain) {
    const OpCall& call = editor_.producer(value);
    // Weights that anything else reads would be computed twice.
    const auto take = [&](Index operand) {
      const ValueId before = parts.scores;
      return most_ops > 0 && take_factors(call.operands[operand], parts, most_ops - 1) &&
             (parts.scores == before || editor_.has_one_reader(value));
    };
    if (editor_.rank(value) == 0) {
      parts.factors.emplace_back(Function::multiply, value);
    } else if (is_zero_or_one(value)) {
      parts.masks.push_back(nonzeros(value));
    } else if (const std::optional<float> level = level_of(value)) {
      parts.masks.push_back(nonzeros(value));
      parts.factors.emplace_back(Function::multiply, editor_.add(Constant{*level}, {}));
    } else if (call.function() == Function::silu && parts.scores == no_value && editor_.has_one_reader(value)) {
      parts.op.weights = AttentionWeights::silu;
      parts.scores = call.operands[0];
    } else if (call.function() == Function::divide && editor_.rank(call.operands[1]) == 0) {
      parts.factors.emplace_back(Function::divide, call.operands[1]);
      return take(0);
    } else if (call.function() == Function::where && editor_.number(call.operands[2]) == 0) {
      parts.masks.push_back(call.operands[0]);
      return take(1);
    } else if (call.function() == Function::where && editor_.number(call.operands[1]) == 0) {
      parts.masks.push_back(editor_.emit(Function::eq, {call.operands[0], nonzeros(call.operands[1])}));
      return take(2);
    } else {
      return call.function() == Function::multiply && take(0) && take(1);
    }
    return true;
  }

  /// Moves `parts.scores` back to the dot products, unless another op lies between.
  [[gnu::cold]] bool take_scale_and_masks(Parts& parts) {
    std::vector<ValueId> added;
    bool is_scaled = false;
    while (is_scores(parts.scores) && editor_.producer(parts.scores).function()) {
      const OpCall& step = editor_.producer(parts.scores);
      const Index own =
          std::ranges::find_if(step.operands, [&](ValueId x) { return is_scores(x); }) - step.operands.begin();
      const ValueId other =
          step.operands[step.operands.size() == 3 ? std::min<Index>(3 - own, 2) : step.operands.size() - 1 - own];
      const std::optional<float> number = editor_.number(other);
      if (number && (step.function() == Function::multiply || (step.function() == Function::divide && own == 0))) {
        *parts.op.scale *= step.function() == Function::multiply ? *number : 1 / *number;
        is_scaled = true;
      } else if (step.function() == Function::add && !is_scaled) {
        added.push_back(other);
      } else if (step.function() == Function::where && own > 0 && !is_scaled && number &&
                 (*number == hidden_score || (*number < faint_score && added.empty()))) {
        // Adding a number this large leaves nothing of the score, as filling in does. Two of them would add up.
        std::vector<ValueId> operands = step.operands;
        operands[own] = editor_.add(Constant{0}, {});
        operands[3 - own] = editor_.add(Constant{std::min(*number, -1e30F)}, {});
        added.push_back(editor_.emit(Function::where, std::move(operands)));
      } else {
        return false;
      }
      parts.scores = step.operands[own];
    }
    parts.masks.insert(parts.masks.end(), added.begin(), added.end());
    return true;
  }

  /// Whether a value comes from a product through a few elementwise ops, each of which is read once.
  bool is_scores(ValueId value, int most_ops = longest_chain) const {
    const OpCall& call = editor_.producer(value);
    if (!editor_.has_one_reader(value) || call.as<MatMul>() != nullptr) return editor_.has_one_reader(value);
    const auto leads_on = [&](ValueId operand) { return is_scores(operand, most_ops - 1); };
    return most_ops > 0 && call.function() && std::ranges::any_of(call.operands, leads_on);
  }

  /// The one finite number beside 0 that a weight holds.
  [[gnu::cold]] std::optional<float> level_of(ValueId value) const {
    const auto* const weight = editor_.weight(value);
    if (weight == nullptr) return std::nullopt;
    const TensorRef elements = ref_of(weight->tensor);
    std::optional<float> level;
    for (Index i = 0; i < elements.shape.numel(); ++i) {
      const float number = load_float(elements.address, i, elements.dtype);
      if (number == 0) continue;
      if (!std::isfinite(number) || level.value_or(number) != number) return std::nullopt;
      level = number;
    }
    return level.value_or(1);
  }

  [[gnu::cold]] bool is_zero_or_one(ValueId value, int most_ops = longest_chain) const {
    if (editor_.type(value).dtype == DType::boolean || level_of(value) == 1) return true;
    const OpCall& call = editor_.producer(value);
    const auto is = [&](Index operand) { return most_ops > 0 && is_zero_or_one(call.operands[operand], most_ops - 1); };
    if (call.as<Cast>() || call.as<Reshape>() || call.as<PermuteAxes>() || call.as<Expand>() || call.as<SliceAxis>())
      return is(0);
    if (call.function() == Function::subtract) return editor_.number(call.operands[0]) == 1 && is(1);
    if (call.function() == Function::where) return is(1) && is(2);
    return call.function() == Function::multiply && is(0) && is(1);
  }

  ValueId nonzeros(ValueId mask) { return editor_.add(Cast{DType::boolean}, {mask}); }

  /// No more than an Attention takes. The boolean ones come first.
  std::vector<ValueId> merged(std::vector<ValueId> masks) {
    while (std::ssize(masks) > Slot::mask_count) {
      const bool are_boolean = editor_.type(masks[1]).dtype == DType::boolean;
      const auto first = masks.begin() + (are_boolean ? 0 : 1);
      *first = editor_.emit(are_boolean ? Function::bitwise_and : Function::add, {first[0], first[1]});
      masks.erase(first + 1);
    }
    return masks;
  }

  ValueId transposed(ValueId value) {
    const OpCall& before = editor_.producer(value);
    const bool is_permuted = before.as<PermuteAxes>() != nullptr;
    PermuteAxes op;
    for (int axis = 0; axis < editor_.rank(value); ++axis)
      op.axes.push_back(is_permuted ? before.as<PermuteAxes>()->source_of(axis) : axis);
    std::swap(op.axes.end()[-1], op.axes.end()[-2]);
    const ValueId x = is_permuted ? before.operands[0] : value;
    return std::ranges::is_sorted(op.axes) ? x : editor_.add(op, {x});
  }

  GraphEditor editor_;
  std::vector<bool> is_tested_;
};

}  // namespace jagrec::detail
