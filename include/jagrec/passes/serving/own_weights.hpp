#pragma once

#include <cstddef>
#include <memory>
#include <set>
#include <utility>
#include <vector>

#include "jagrec/core/one_block.hpp"
#include "jagrec/ops/map_ids.hpp"
#include "jagrec/passes/serving/pack.hpp"

namespace jagrec::detail {

/// Gives a model dense weights of its own, so that none follows the training of the model that it came from. The packed
/// ones go in one block, in the order of their use, where small layers get huge pages too. What a lookup or an id map
/// reads stays shared, and so does any other weight as large as a table.
[[gnu::cold]] inline Exported<Cpu> own_dense_weights(const Exported<Cpu>& model) {
  std::vector<AnyTensor<Cpu>> weights = model.parameters().values();
  std::set<ValueId> looked_up;
  std::set<ValueId> packed;
  std::vector<AnyTensor<Cpu>*> in_order_of_use;
  for (const Node& node : model.graph().nodes()) {
    if (as_lookup(node) || node.op == MapIdsOp::name) looked_up.insert(node.operands.begin(), node.operands.end());
    if (node.op == PackedLinear::name && packed.insert(node.operands[0]).second)
      in_order_of_use.push_back(&weights[node.operands[0]]);
  }
  for (ValueId value = 0; value < std::ssize(weights); ++value) {
    const bool is_dense = !looked_up.contains(value) && weights[value].type().bytes() <= most_copied_table_bytes;
    if (is_dense && !packed.contains(value)) weights[value] = weights[value].clone();
  }
  move_into_one_block(in_order_of_use);
  return {Recording{data_of(model.graph()), ops_of(model.ops())}, std::move(weights)};
}

}  // namespace jagrec::detail
