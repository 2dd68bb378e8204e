#pragma once

#include <algorithm>
#include <limits>
#include <optional>
#include <utility>
#include <vector>

#include "jagrec/ops/attention_op.hpp"
#include "jagrec/ops/linear.hpp"
#include "jagrec/ops/normalize.hpp"
#include "jagrec/passes/serving/editor.hpp"

namespace jagrec::detail {

/// Makes an Attention of each that a model has written out, and takes apart its masks, so that neither the scores nor
/// a mask for each pair in each sample is stored. The weights must have been folded.
class AttentionFinding {
 public:
  explicit AttentionFinding(const Exported<Cpu>& model) : editor_(model) {}

  [[gnu::cold]] Exported<Cpu> run() && {
    return std::move(editor_).apply([&](const OpCall& call) {
      if (const auto* const product = call.as<MatMul>()) find_written_out(call, *product);
      if (const auto* const attention = call.as<Attention>()) simplify_masks(call, *attention);
    });
  }

 private:
  using Function = ElementwiseFunction;
  using Slot = AttentionSlot;

  /// Nothing unless the value is a weight with one float.
  std::optional<float> number_in(ValueId value) const {
    const auto* const weight = editor_.weight(value);
    if (weight == nullptr || weight->tensor.type() != TensorType{DType::float32, {}}) return std::nullopt;
    return *ref_of(weight->tensor).data<const float>();
  }

  /// Whether a value that is read once comes from a product through a few elementwise ops.
  bool is_scores(ValueId value, int most_ops = 4) const {
    const OpCall& call = editor_.producer(value);
    if (!editor_.has_one_reader(value) || call.as<MatMul>() != nullptr) return editor_.has_one_reader(value);
    const auto leads_on = [&](ValueId operand) { return is_scores(operand, most_ops - 1); };
    return most_ops > 0 && call.function() && std::ranges::any_of(call.operands, leads_on);
  }

  /// `softmax(mask(q @ kᵀ · scale)) @ v`, as in MultiheadAttention when it is asked for its weights.
  [[gnu::cold]] void find_written_out(const OpCall& call, const MatMul& product) {
    const OpCall& softmax = editor_.producer(call.operands[0]);
    const int rank = editor_.rank(call.operands[0]);
    if (product.transpose_left || product.transpose_right || softmax.as<SoftmaxOp<false>>() == nullptr) return;
    // One query would leave most of the kernel's lanes idle.
    if (!editor_.has_one_reader(call.operands[0]) || editor_.shape(call.operands[0]).end()[-2] == 1) return;
    if (axis_from_front({}, softmax.as<SoftmaxOp<false>>()->axis, rank) != rank - 1) return;

    std::vector<ValueId> masks;
    ValueId scores = softmax.operands[0];
    float scale = 1;
    bool is_scaled = false;
    for (; is_scores(scores) && editor_.producer(scores).function();) {
      const OpCall& step = editor_.producer(scores);
      const Index own =
          std::ranges::find_if(step.operands, [&](ValueId x) { return is_scores(x); }) - step.operands.begin();
      const ValueId other =
          step.operands[step.operands.size() == 3 ? std::min<Index>(3 - own, 2) : step.operands.size() - 1 - own];
      const std::optional<float> number = number_in(other);
      if (number && (step.function() == Function::multiply || (step.function() == Function::divide && own == 0))) {
        scale *= step.function() == Function::multiply ? *number : 1 / *number;
        is_scaled = true;
      } else if (step.function() == Function::add && !is_scaled) {
        masks.push_back(other);
      } else if (step.function() == Function::where && own > 0 && !is_scaled && number &&
                 hides_by_adding(*number, masks)) {
        std::vector<ValueId> operands = step.operands;
        operands[own] = editor_.add(Constant{0}, {});
        masks.push_back(editor_.emit(Function::where, std::move(operands)));
      } else {
        return;
      }
      scores = step.operands[own];
    }
    const OpCall& dots = editor_.producer(scores);
    if (!is_scores(scores) || dots.as<MatMul>()->transpose_left || std::ssize(masks) > Slot::mask_count) return;
    // A mask may not stretch the scores' last two axes.
    for (const int back : {1, 2}) {
      if (editor_.shape(scores).end()[-back] == 1) return;
    }
    std::vector<ValueId> operands{dots.operands[0],
                                  dots.as<MatMul>()->transpose_right ? dots.operands[1] : transposed(dots.operands[1]),
                                  call.operands[1], no_value, no_value};
    operands.insert(operands.end(), masks.begin(), masks.end());
    operands.resize(Slot::count, no_value);
    editor_.replace(call.outputs[0], editor_.emit(Attention{.scale = scale}, std::move(operands)));
  }

  /// Whether adding `number` to a score gives that number, as filling it in does. Of two masks that hide one score,
  /// finite numbers would add up.
  static bool hides_by_adding(float number, const std::vector<ValueId>& later_masks) {
    return number == -std::numeric_limits<float>::infinity() || (number <= -1e9F && later_masks.empty());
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

  [[gnu::cold]] void simplify_masks(const OpCall& call, Attention op) {
    if (editor_.type(call.operands[Slot::query_offsets]).present()) return;
    std::vector<ValueId> masks;
    for (Index i = Slot::first_mask; i < Slot::first_mask + Slot::mask_count; ++i) {
      if (editor_.type(call.operands[i]).present()) masks.push_back(call.operands[i]);
    }
    if (masks.size() == 1) masks = terms_of(masks.front());
    for (auto mask = masks.begin(); mask != masks.end();) {
      const bool is_causal = is_causal_mask(*mask, call, /*is_alone=*/masks.size() == 1 && !op.is_causal);
      op.is_causal = op.is_causal || is_causal;
      mask = is_causal ? masks.erase(mask) : mask + 1;
    }
    masks.resize(Slot::mask_count, no_value);
    std::vector<ValueId> operands = call.operands;
    std::ranges::copy(masks, operands.begin() + Slot::first_mask);
    if (operands == call.operands) return;
    // Only the mask may have had all of the leading axes.
    const ValueId result = editor_.add(op, std::move(operands));
    if (editor_.shape(result) == editor_.shape(call.outputs[0])) editor_.replace(call.outputs[0], result);
  }

  bool is_one_matrix(ValueId value) const {
    const Shape shape = editor_.shape(value);
    return std::all_of(shape.begin(), shape.begin() + std::max(shape.rank() - 2, 0),
                       [](Index size) { return size == 1; });
  }

  /// One or two masks that together are `mask`, and are no larger.
  [[gnu::cold]] std::vector<ValueId> terms_of(ValueId mask) {
    const OpCall& call = editor_.producer(mask);
    const bool is_boolean = editor_.type(mask).dtype == DType::boolean;
    if (call.function() == (is_boolean ? Function::bitwise_and : Function::add)) return call.operands;
    if (call.as<Expand>() != nullptr) return terms_of(call.operands[0]);
    if (call.function() == Function::where && !is_boolean) return terms_of_choice(mask, call);
    if (call.as<Reshape>() == nullptr) return {mask};

    // MultiheadAttention adds a mask of [1, L, S] to one of [B · heads, 1, S], and then splits the first axis.
    const Shape from = editor_.shape(call.operands[0]);
    const Shape to = editor_.shape(mask);
    const OpCall& sum = editor_.producer(call.operands[0]);
    if (sum.function() != Function::add || from.rank() != 3 || to.rank() != 4) return {mask};
    if (from[1] != to[2] || from[2] != to[3] || to[1] == dynamic) return {mask};
    const Index shared = is_one_matrix(sum.operands[0]) ? 0 : 1;
    const ValueId own = sum.operands[1 - shared];
    if (!is_one_matrix(sum.operands[shared]) || editor_.rank(own) != 3 || to[1] == 0) return {mask};
    const Reshape by_head{{size_of_value(0, 0) / to[1], to[1], size_of_value(0, 1), size_of_value(0, 2)}};
    return {sum.operands[shared], editor_.add(by_head, {own})};
  }

  /// `where(a | b, −∞, 0)` and `where(a & b, 0, −∞)`.
  std::vector<ValueId> terms_of_choice(ValueId mask, const OpCall& call) {
    const OpCall& condition = editor_.producer(call.operands[0]);
    const bool is_either = condition.function() == Function::bitwise_or;
    if (!is_either && condition.function() != Function::bitwise_and) return {mask};
    if (number_in(call.operands[is_either ? 1 : 2]) != -std::numeric_limits<float>::infinity()) return {mask};
    const OpCall& other = editor_.producer(call.operands[is_either ? 2 : 1]);
    if (other.as<Constant>() == nullptr || other.as<Constant>()->value != 0) return {mask};
    std::vector<ValueId> terms = condition.operands;
    for (ValueId& term : terms) term = editor_.emit(Function::where, {term, call.operands[1], call.operands[2]});
    return terms;
  }

  /// Whether it is a weight that hides just the later keys. A finite number does so only if every query sees some key.
  [[gnu::cold]] bool is_causal_mask(ValueId mask, const OpCall& call, bool is_alone) const {
    const auto* const weight = editor_.weight(mask);
    if (weight == nullptr || editor_.rank(mask) < 2 || !is_one_matrix(mask)) return false;
    const TensorRef elements = ref_of(weight->tensor);
    const Index keys = elements.shape.end()[-1];
    if (keys != editor_.shape(call.operands[Slot::key]).end()[-2] ||
        elements.shape.end()[-2] != editor_.shape(call.operands[Slot::query]).end()[-2])
      return false;
    const float hiding = is_alone ? -9000 : -std::numeric_limits<float>::infinity();
    for (Index i = 0; i < elements.shape.numel(); ++i) {
      const float number = load_float(elements.address, i, elements.dtype);
      const bool is_seen = i % keys <= i / keys;
      if (elements.dtype == DType::boolean ? (number != 0) != is_seen : is_seen ? number != 0 : !(number <= hiding))
        return false;
    }
    return true;
  }

  GraphEditor editor_;
};

}  // namespace jagrec::detail
