#pragma once

#include <algorithm>
#include <utility>
#include <vector>

#include "jagrec/ops/attention_op.hpp"
#include "jagrec/passes/serving/editor.hpp"

namespace jagrec::detail {

/// Takes apart each Attention's masks, so that none is stored for each pair in each sample, and a causal one is not
/// read at all. The weights must have been folded.
class MaskSimplification {
 public:
  explicit MaskSimplification(const Exported<Cpu>& model) : editor_(model) {}

  [[gnu::cold]] Exported<Cpu> run() && {
    return std::move(editor_).apply([&](const OpCall& call) {
      if (const auto* const attention = call.as<Attention>()) simplify_masks(call, *attention);
    });
  }

 private:
  using Function = ElementwiseFunction;
  using Slot = AttentionSlot;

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
    if (editor_.number(call.operands[is_either ? 1 : 2]) != hidden_score) return {mask};
    if (editor_.number(call.operands[is_either ? 2 : 1]) != 0) return {mask};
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
    const float hiding = is_alone ? faint_score : hidden_score;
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
