#pragma once

#include <string_view>
#include <utility>
#include <vector>

#include "jagrec/ops/columns.hpp"
#include "jagrec/ops/strided.hpp"

namespace jagrec::detail {

/// Of a plan that moves each column of its inputs to one place: the plan that moves them back.
inline ColumnPlan inverse_plan(ColumnPlan plan) {
  std::swap(plan.input_widths, plan.output_widths);
  for (ColumnBlock& block : plan.blocks) {
    std::swap(block.input, block.output);
    std::swap(block.input_column, block.output_column);
  }
  return plan;
}

/// Puts the columns that came from the owners, and those of replicated tables, into their places. Each has one place,
/// so the gradient too is a copy.
class CombineColumns : public GatherColumns {
 public:
  static constexpr std::string_view name = "combine_columns";
  using Attributes = ColumnPlan;

  explicit CombineColumns(ColumnPlan plan) { plan_ = std::move(plan); }
  const ColumnPlan& attributes() const { return plan_; }

  template <class B>
  void gradient(Backward<B>& step) const {
    std::vector<AnyTensor<Traced<B>>> incoming = step.output_gradients();
    for (Index i = 0; i < std::ssize(incoming); ++i) {
      if (incoming[i].type().present()) continue;
      incoming[i] = full(step.output(i).shape(), 0.0F, step.backend());
    }
    const auto gradients = call(CombineColumns(inverse_plan(plan_)), incoming);
    for (Index i = 0; i < std::ssize(gradients); ++i) step.add(i, gradients[i]);
  }
};

}  // namespace jagrec::detail
