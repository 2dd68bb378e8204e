#pragma once

#include <map>
#include <utility>
#include <vector>

#include "jagrec/passes/serving/sample_axis.hpp"

namespace jagrec::detail {

/// Where an op reads only the sizes of a computed tensor, gives it an empty stand-in, whose sizes come from the first
/// values that had them. A mask that is reshaped by the queries' sizes then no longer follows from the queries.
class EarlySizes {
 public:
  [[gnu::cold]] explicit EarlySizes(const Exported<Cpu>& model) : editor_(model) {
    for (ValueId value = 0; value < std::ssize(editor_.graph().types); ++value) {
      for (int axis = 0; const Dim& size : editor_.sizes(value)) {
        const DimExpression* const expression = size.known() ? nullptr : &*size.expression();
        if (expression != nullptr && expression->op == DimOperator::none)
          firsts_.try_emplace({expression->symbol.source, expression->symbol.axis}, size_of_value(value, axis));
        ++axis;
      }
    }
  }

  [[gnu::cold]] Exported<Cpu> run() && {
    return std::move(editor_).apply([&](const OpCall& call) {
      Node node = call;
      for (auto i = first_size_operand(call.instance).value_or(std::ssize(node.operands));
           i < std::ssize(node.operands); ++i)
        node.operands[i] = stand_in(node.operands[i]);
      if (node.operands != call.operands) editor_.replace(call.outputs[0], editor_.add(std::move(node)).outputs[0]);
    });
  }

 private:
  /// With one more axis, of size 0. The value itself if it is not worth one, or if its sizes start with it.
  [[gnu::cold]] ValueId stand_in(ValueId value) {
    if (editor_.producer(value).outputs.empty() || editor_.type(value).dtype != DType::float32 ||
        editor_.rank(value) == Shape::rank_limit)
      return value;
    const auto [entry, is_new] = stand_ins_.try_emplace(value, value);
    if (!is_new) return entry->second;
    bool is_found = true;
    const auto first_of = [&](const Symbol& symbol) {
      const auto first = firsts_.find({symbol.source, symbol.axis});
      is_found = is_found && first != firsts_.end() && symbol.source != Symbol::unknown;
      return is_found ? first->second : Dim(0);
    };
    std::vector<ValueId> operands{editor_.add(Constant{0}, {})};
    Dims sizes;
    for (const Dim& size : editor_.sizes(value)) sizes.push_back(bind_size(substitute(size, first_of), operands));
    sizes.push_back(0);
    if (is_found && std::ranges::count(operands, value) == 0)
      entry->second = editor_.add(Expand{sizes}, std::move(operands));
    return entry->second;
  }

  GraphEditor editor_;
  /// For each of the graph's symbols.
  std::map<std::pair<Index, int>, Dim> firsts_;
  std::map<ValueId, ValueId> stand_ins_;
};

}  // namespace jagrec::detail
