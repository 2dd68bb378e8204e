#pragma once

#include <algorithm>
#include <ranges>
#include <vector>

#include "jagrec/passes/serving/editor.hpp"

namespace jagrec::detail {

/// For each value, whether the model goes on to compare something made of it with itself, as `isnan` and `nan_to_num`
/// do. A pass must not turn such a value's NaN into a number, since that would change results that are finite.
[[gnu::cold]] inline std::vector<bool> find_tested_for_nan(const Exported<Cpu>& model) {
  const GraphData& graph = data_of(model.graph());
  std::vector<bool> is_tested(graph.types.size());
  for (const Node& node : std::views::reverse(graph.nodes)) {
    const bool compares =
        node.op == row_of(ElementwiseFunction::ne).name || node.op == row_of(ElementwiseFunction::eq).name;
    const bool tests = compares && node.operands[0] == node.operands[1];
    if (!tests && std::ranges::none_of(node.outputs, [&](ValueId output) { return is_tested[output]; })) continue;
    for (const ValueId operand : node.operands) {
      if (operand != no_value) is_tested[operand] = true;
    }
  }
  return is_tested;
}

}  // namespace jagrec::detail
