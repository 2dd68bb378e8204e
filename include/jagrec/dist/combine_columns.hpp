#pragma once

#include <string_view>
#include <utility>
#include <vector>

#include "jagrec/ops/columns.hpp"
#include "jagrec/ops/strided.hpp"

namespace jagrec::detail {

/// The gradient of CombineColumns.
class SplitColumns : public GatherColumns {
 public:
  static constexpr std::string_view name = "split_columns";
  using Attributes = ColumnPlan;

  explicit SplitColumns(ColumnPlan plan) { plan_ = std::move(plan); }
  const ColumnPlan& attributes() const { return plan_; }
};

/// Puts the columns that came from the owners, and those of replicated tables, into their places.
struct CombineColumns : ScatterColumns {
  static constexpr std::string_view name = "combine_columns";

  template <class B>
  void gradient(Backward<B>& step) const {
    std::vector<AnyTensor<Traced<B>>> incoming = step.output_gradients();
    for (Index i = 0; i < std::ssize(incoming); ++i) {
      if (incoming[i].type().present()) continue;
      incoming[i] = full(step.output(i).shape(), 0.0F, step.backend());
    }
    const auto gradients = call(SplitColumns(plan), incoming);
    for (Index i = 0; i < std::ssize(gradients); ++i) step.add(i, gradients[i]);
  }
};

}  // namespace jagrec::detail
