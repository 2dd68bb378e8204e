#pragma once

#include <cstddef>
#include <map>
#include <memory>
#include <set>
#include <utility>
#include <vector>

#include "jagrec/ops/map_ids.hpp"
#include "jagrec/passes/serving/pack.hpp"

namespace jagrec::detail {

/// Gives a model dense weights of its own, so that none follows the training of the model that it came from. The packed
/// ones go in one block, in the order of their use, where small layers get huge pages too. What a lookup or an id map
/// reads stays shared, and so does any other weight as large as a table.
[[gnu::cold]] inline Exported<Cpu> own_dense_weights(const Exported<Cpu>& model) {
  std::vector<AnyTensor<Cpu>> weights = model.parameters().values();
  std::map<ValueId, Index> offsets;
  std::set<ValueId> looked_up;
  Index bytes = 0;
  for (const Node& node : model.graph().nodes()) {
    if (as_lookup(node) || node.op == MapIdsOp::name) looked_up.insert(node.operands.begin(), node.operands.end());
    if (node.op != PackedLinear::name || !offsets.emplace(node.operands[0], bytes).second) continue;
    bytes += weights[node.operands[0]].type().bytes();
  }
  for (ValueId value = 0; value < std::ssize(weights); ++value) {
    const bool is_dense = !looked_up.contains(value) && weights[value].type().bytes() <= most_copied_table_bytes;
    if (is_dense && !offsets.contains(value)) weights[value] = weights[value].clone();
  }
  const auto page = static_cast<Index>(huge_page_bytes);
  const std::shared_ptr<void> block = Cpu().allocate(bytes < page / 2 ? bytes : (bytes + page - 1) / page * page);
  for (const auto& [value, offset] : offsets) {
    void* const address = static_cast<std::byte*>(block.get()) + offset;
    weights[value].copy_to(address);
    weights[value] = {{weights[value].type(), address, block}, Cpu()};
  }
  return {Recording{data_of(model.graph()), ops_of(model.ops())}, std::move(weights)};
}

}  // namespace jagrec::detail
